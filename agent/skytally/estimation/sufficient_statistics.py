"""Sufficient statistics of a window: sums over its labelled frames and predictions for the others.

All statistics are additive, so a long flight is processed in blocks and old blocks are kept as one row per
class. True positives and false negatives are predicted separately; false positives are the remaining alerts.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from skytally.estimation.kriging import (
    CHECK_SITES,
    GAP_SITES,
    ErrorPrior,
    KrigingResult,
    build_false_negative_prior,
    build_true_positive_prior,
    krige_errors,
)
from skytally.estimation.score_model import (
    BIN_COUNT,
    FRAME_COLUMN,
    PICK_COLUMN,
    THRESHOLD_BIN,
    ScoreModel,
    unpack_count_vectors,
)
from skytally.estimation.spot_check import (
    FP_COLUMNS,
    IOU_COUNT_COLUMN,
    IOU_SUM_COLUMN,
    OUTCOME_WIDTH,
    TP_COLUMNS,
    SpotCheck,
    count_outcomes,
)
from skytally.metrics.boxes import FloatArray, IntArray

_NONRESPONSE_SCALE_PICKS = 5
"""The number of consecutive unanswered checks at which half of a gap's drift counts as unobserved."""


class CountPrediction(NamedTuple):
    """The prediction of one count over the unlabelled frames."""

    total: float
    variance: float
    chi_square: float
    check_count: float
    """The number of labelled frames that are informative about the count."""
    correction: float
    """The Horvitz-Thompson estimate of the prediction's error, from the leave-one-out residuals."""
    correction_variance: float
    empirical_variance: float
    """The variance of `total` estimated from the residuals instead of the prior."""
    nonresponse_variance: float
    """The variance added by long runs of unanswered checks."""


class LabelledSums(NamedTuple):
    """Sums over the labelled frames. A frame's weight is the inverse of its inclusion probability."""

    tp: float
    fp: float
    fn: float
    iou_sum: float
    iou_count: float
    """The number of true positives in `iou_sum`, which omits those with an imprecise label."""
    frames_with_objects: float
    frames_with_iou: float
    frame_iou: float
    frame_iou_squared: float
    weighted_iou: float
    weighted_iou_count: float
    weighted_iou_count_squared: float
    tp_squared: float
    tp_fp_product: float
    fp_squared: float


class UnlabelledSums(NamedTuple):
    """Sums over the unlabelled frames."""

    frame_count: float
    alerts: float
    ignored: float
    """Alerts predicted to fall in ignored regions."""
    vanished: float
    covariance: float
    """The empirical covariance of the errors of the predicted true positives and false negatives."""


class ScoreBin(NamedTuple):
    """Sums over the candidates of one score bin."""

    true_positives: float
    false_positives: float
    labelled: float
    unlabelled: float
    """The number of candidates in labelled and in unlabelled frames."""
    labelled_expected: float
    unlabelled_expected: float


class ClassStatistics(NamedTuple):
    """The sufficient statistics of one class."""

    labelled: LabelledSums
    unlabelled: UnlabelledSums
    true_positives: CountPrediction
    false_negatives: CountPrediction
    bins: list[ScoreBin]

    @classmethod
    def from_row(cls, row: list[float]) -> "ClassStatistics":
        """Parse a row from `compute_statistics`, or a sum of such rows."""
        values = iter(row)
        return cls(
            LabelledSums(*islice(values, len(LabelledSums._fields))),
            UnlabelledSums(*islice(values, len(UnlabelledSums._fields))),
            CountPrediction(*islice(values, len(CountPrediction._fields))),
            CountPrediction(*islice(values, len(CountPrediction._fields))),
            [ScoreBin(*islice(values, len(ScoreBin._fields))) for _ in range(BIN_COUNT)],
        )


def compute_statistics(
    score_model: ScoreModel, start: IntArray, checks: Sequence[SpotCheck], end: IntArray
) -> FloatArray:
    """Return one row of statistics per class for the frames between two cumulative count vectors.

    `checks` are the labelled spot checks between `start` and `end`, in flight order.
    """
    sites = _build_sites(start, checks, end)
    candidates, expected_tp, vanished = unpack_count_vectors(sites)
    class_count = len(candidates)
    outcomes = (
        np.array([check.outcome for check in checks]).reshape(-1, class_count, OUTCOME_WIDTH).swapaxes(0, 1)
    )
    tp, fp, fn = count_outcomes(outcomes)
    alerts = candidates[..., THRESHOLD_BIN:].sum(-1, dtype=float)
    # Inverse-probability weights, scaled up by the inverse of the response rate.
    weights = (end[PICK_COLUMN] - start[PICK_COLUMN]) / np.array(
        [check.inclusion_probability * len(checks) for check in checks]
    )

    frame_counts = np.broadcast_to(sites[:, FRAME_COLUMN], alerts.shape)
    true_positives, tp_columns = _predict_count(
        build_true_positive_prior(frame_counts, alerts, expected_tp), sites, tp, weights
    )
    false_negatives, fn_columns = _predict_count(
        build_false_negative_prior(
            frame_counts, candidates, expected_tp, vanished, score_model.unseen_per_object
        ),
        sites,
        fn,
        weights,
    )
    unlabelled = [
        frame_counts[:, GAP_SITES],
        alerts[:, GAP_SITES],
        true_positives.weights * (alerts[:, CHECK_SITES] - tp - fp),
        vanished[:, GAP_SITES],
        true_positives.weights
        * true_positives.residuals
        * false_negatives.weights
        * false_negatives.residuals,
    ]
    by_bin = [outcomes[..., TP_COLUMNS], outcomes[..., FP_COLUMNS]]
    by_bin += [
        table[:, site_slice] for table in (candidates, expected_tp) for site_slice in (CHECK_SITES, GAP_SITES)
    ]
    return np.column_stack(
        [
            _sum_labelled(outcomes, weights),
            *(column.sum(-1) for column in unlabelled),
            *tp_columns,
            *fn_columns,
            np.stack([table.sum(axis=1) for table in by_bin], axis=-1).reshape(class_count, -1),
        ]
    )


def _build_sites(start: IntArray, checks: Sequence[SpotCheck], end: IntArray) -> IntArray:
    """Return the count vectors of the gaps and the labelled frames, interleaved."""
    sites = np.zeros((2 * len(checks) + 1, len(start)), np.int64)
    sites[GAP_SITES] = np.diff([start, *(check.cumulative_counts for check in checks), end], axis=0)
    if checks:
        sites[CHECK_SITES] = [check.frame_counts for check in checks]
        sites[:-1:2] -= sites[CHECK_SITES]
    return sites


def _predict_count(
    prior: ErrorPrior, sites: IntArray, observed: FloatArray, weights: FloatArray
) -> tuple[KrigingResult, list[FloatArray]]:
    """Krige a count from its `observed` values. Return the result and the columns of a `CountPrediction`."""
    frame_counts, pick_counts = sites[:, FRAME_COLUMN], sites[:, PICK_COLUMN]
    lengths = (
        frame_counts
        * max(1, int(pick_counts.sum()))
        / max(1, int(frame_counts.sum()))
        / prior.correlation_length_picks
    )
    errors = observed - prior.expected[:, CHECK_SITES]
    kriging = krige_errors(np.cumsum(lengths) - lengths / 2, prior.trend, prior.drift, prior.noise, errors)
    weighted_residuals = kriging.residuals * (weights - 1)
    nonresponse = pick_counts[GAP_SITES] ** 2 / (pick_counts[GAP_SITES] ** 2 + _NONRESPONSE_SCALE_PICKS**2)
    return kriging, [
        np.clip(prior.expected[:, GAP_SITES] + kriging.gap_errors, 0, prior.upper_bound[:, GAP_SITES]).sum(
            -1
        ),
        kriging.variance,
        kriging.chi_square,
        (prior.upper_bound[:, CHECK_SITES] > 0).sum(-1, dtype=np.float64),
        weighted_residuals.sum(-1),
        (weighted_residuals**2).sum(-1),
        ((kriging.weights * kriging.residuals) ** 2).sum(-1),
        ((nonresponse * prior.drift[:, GAP_SITES]) ** 2).sum(-1),
    ]


def _sum_labelled(outcomes: FloatArray, weights: FloatArray) -> FloatArray:
    tp, fp, fn = count_outcomes(outcomes)
    iou_sum, iou_count = outcomes[..., IOU_SUM_COLUMN], outcomes[..., IOU_COUNT_COLUMN]
    frame_iou = iou_sum / np.maximum(iou_count, 1)
    columns = [tp, fp, fn, iou_sum, iou_count, tp + fn > 0, iou_count > 0, frame_iou, frame_iou**2]
    columns += [weights * iou_sum, weights * iou_count, (weights * iou_count) ** 2, tp * tp, tp * fp, fp * fp]
    sums: FloatArray = np.array(columns).sum(-1).T
    return sums
