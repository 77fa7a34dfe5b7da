import pytest

from skytally.metrics.requirement import get_validated_rate
from skytally.reports.formatting import format_rate
from support.flights import CALIBRATION


@pytest.mark.parametrize(
    ("rate", "expected"),
    [(None, "n/a"), (0, "0.00"), (0.0005, "0.00050"), (0.0666, "0.067"), (0.5, "0.50"), (12.345, "12.35")],
)
def test_rate_keeps_two_significant_digits(rate, expected):
    assert format_rate(rate) == expected


def test_validated_rate_is_derived_if_the_calibration_does_not_store_it():
    assert get_validated_rate(CALIBRATION, "person").value == pytest.approx(0.25)
