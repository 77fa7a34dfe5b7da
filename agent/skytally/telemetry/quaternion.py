"""Attitudes as quaternions (w, x, y, z).

A search camera often points straight down, where Euler angles are in gimbal lock and cannot be interpolated.
"""

import math

from skytally.schema.pose import Attitude

Quaternion = tuple[float, ...]
IDENTITY: Quaternion = (1.0, 0.0, 0.0, 0.0)


def euler_to_quaternion(yaw_rad: float, pitch_rad: float, roll_rad: float) -> Quaternion:
    """Convert Euler angles, applied in the order yaw, pitch, roll, to a unit quaternion."""
    half_angles = (yaw_rad / 2, pitch_rad / 2, roll_rad / 2)
    (cy, cp, cr), (sy, sp, sr) = map(math.cos, half_angles), map(math.sin, half_angles)
    return (
        cy * cp * cr + sy * sp * sr,
        cy * cp * sr - sy * sp * cr,
        cy * sp * cr + sy * cp * sr,
        sy * cp * cr - cy * sp * sr,
    )


def quaternion_to_attitude(quaternion: Quaternion, yaw_offset_deg: float = 0.0) -> Attitude:
    """Convert `quaternion`, of any non-zero norm, to Euler angles, and add `yaw_offset_deg` to the yaw.

    Solves for the sum and the difference of yaw and roll, one of which is well conditioned at any pitch.
    """
    w, x, y, z = quaternion
    up, down = math.hypot(w + y, z - x), math.hypot(w - y, z + x)
    half_sum, half_difference = math.atan2(z + x, w - y), math.atan2(z - x, w + y)
    if up < 1e-3 * down:  # gimbal lock at pitch -90°: attribute the entire rotation to yaw
        half_difference = half_sum
    return Attitude(
        round((math.degrees(half_sum + half_difference) + yaw_offset_deg) % 360, 2) % 360,
        round(math.degrees(2 * math.atan2(up, down)) - 90, 2),
        round(math.remainder(math.degrees(half_sum - half_difference), 360), 2),
    )


def interpolate_quaternions(start: Quaternion, end: Quaternion, fraction: float) -> Quaternion:
    """Interpolate linearly along the shorter arc. The result is not normalized."""
    sign = math.copysign(1, sum(p * q for p, q in zip(start, end, strict=True)))
    return tuple(p + (sign * q - p) * fraction for p, q in zip(start, end, strict=True))


def multiply_quaternions(outer: Quaternion, inner: Quaternion) -> Quaternion:
    """Return the attitude of a body whose attitude is `inner` in a frame whose own attitude is `outer`."""
    (a, b, c, d), (w, x, y, z) = outer, inner
    return (
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    )


def compute_yaw_tilt_deg(start: Quaternion, end: Quaternion) -> tuple[float, float]:
    """Split the rotation from `start` to `end` into angles about a vertical and a horizontal axis."""
    w, x, y, z = multiply_quaternions(end, (start[0], -start[1], -start[2], -start[3]))
    half_yaw, half_tilt = math.atan2(abs(z), abs(w)), math.atan2(math.hypot(x, y), math.hypot(w, z))
    return math.degrees(2 * half_yaw), math.degrees(2 * half_tilt)
