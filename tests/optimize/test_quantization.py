import numpy as np
import pytest

from skytally.optimize.activation_statistics import ActivationRange
from skytally.optimize.quantization import choose_quantization, quantize_weights


def test_activation_quantization_has_headroom_and_records_mean_error():
    samples = np.tile([0.1, 0.2], (64, 1))
    observed = ActivationRange(np.zeros(2), np.array([60.0, 3.0]), samples)
    per_tensor, per_channel = choose_quantization(observed), choose_quantization(observed, per_channel=True)
    for tensor in (per_tensor, per_channel):
        assert tensor.fake_quantize(samples) + tensor.mean_error == pytest.approx(samples)
        assert tensor.fake_quantize(observed.high + 1) == pytest.approx(observed.high + 1, abs=0.13)
    assert per_channel.scale[1] < per_tensor.scale[1] / 3


@pytest.mark.parametrize("channel_count", [3, 16])
def test_weight_pairs_do_not_saturate_and_feedback_reduces_output_error(channel_count):
    rng = np.random.default_rng(0)
    weights = rng.normal(0.2, 1, (8, channel_count, 3, 3))
    inputs = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 9 * channel_count))
    errors = []
    for covariance in (None, inputs.T @ inputs):
        values, scale, _ = quantize_weights(weights, np.zeros(8), np.zeros(1), covariance)
        rows = values.transpose(0, 2, 3, 1).reshape(8, -1).astype(int)
        pair_sums = (rows[:, 1:] + rows[:, :-1])[:, :: 2 - channel_count % 2]
        assert 255 * np.abs(pair_sums).max() < 2**15
        weight_errors = rows * scale[:, None] - weights.transpose(0, 2, 3, 1).reshape(8, -1)
        errors.append((weight_errors @ inputs.T).std())
    assert errors[1] < errors[0] / 2
