import numpy as np
import pytest

from skytally.tracking.look_scheduler import LookScheduler


@pytest.mark.parametrize("look_count", [1, 2, 3, 5, 10])
def test_every_interval_of_one_view_has_its_looks_with_random_speed_and_blur(look_count):
    rng = np.random.default_rng(look_count)
    changes = np.repeat(rng.uniform(0.002, 0.02, 40), 50)
    positions, scheduler, selected = np.cumsum(changes), LookScheduler(look_count), []
    for index, change in enumerate(changes):
        sharpness, is_key_frame = rng.choice([1, 1, 1, 0.5]), index % 7 == 0
        selected += scheduler.add_candidate(
            index, change, sharpness, is_key_frame=is_key_frame, is_required=False
        )
    selected_positions = positions[selected + scheduler.flush_candidates()]
    assert (np.diff(selected_positions) > 0).all()
    assert (selected_positions[look_count:] - selected_positions[:-look_count]).max() <= 1
    assert len(selected_positions) < 1.35 * look_count * positions[-1]
