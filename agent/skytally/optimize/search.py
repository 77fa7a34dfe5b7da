"""Search the variants of a model, in descending order of expected speed.

- A lossy transform is tried only if the sample has enough true positives to reveal a regression.
- Int8 leaves progressively more early layers in float32 until it passes, because small objects are lost in
  those layers first. On an input shape that failed in float32 it is tried only once: more float32 layers
  cannot help there.
- The first layers and SiLU are quantized only after int8 passed without them, and both only if each passed.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from skytally.detector.runtime import OPENVINO_NATIVE, count_cores
from skytally.optimize.benchmark import CandidateBenchmark, CandidateModel
from skytally.optimize.graph import TransformNotApplicableError
from skytally.optimize.int8_graph import GraphQuantizer
from skytally.optimize.qdq_graph import build_qdq_graph
from skytally.optimize.settings import OptimizeSettings
from skytally.optimize.transforms import ModelTransformer, ModelVariant

logger = logging.getLogger(__name__)

_MARGINS_PX = (0, 32)  # scores near the edge of the frame depend on the padding beyond it
_FLOAT_LAYER_FRACTIONS = (0.0, 0.125, 0.25, 0.5)
_MIN_FLOAT_LAYERS = 2
_MAX_WORKERS = 8
_MIN_WORKER_SPEEDUP = 1.05


class VariantSearch:
    """Builds variants with `transformer` and measures them with `benchmark`."""

    def __init__(self, transformer: ModelTransformer, benchmark: CandidateBenchmark) -> None:
        self._transformer, self._benchmark = transformer, benchmark
        self._providers = benchmark.providers
        self._accelerators = [name for name in self._providers if name != "cpu"]
        self.skipped_transforms: dict[str, str] = {}
        """The reason why each transform did not apply, keyed by its name in the JSON report."""

    def find_best_candidate(self) -> CandidateModel:
        """Return the fastest candidate that passes the accuracy gate, or the original graph."""
        for provider in self._providers:
            if provider != self._benchmark.trials[0].provider:
                self._benchmark.run_trial(self._transformer.build_original_candidate(), provider)
        allow_lossy = self._benchmark.gate.has_enough_true_positives
        with self._skip_if_not_applicable("rewriting"):
            base = self._transformer.build_float_variant(require_lossless=not allow_lossy)
            for variant in (*self._build_camera_shapes(base), base) if allow_lossy else (base,):
                float_variant, passed = self._try_float_variants(variant)
                if allow_lossy and not {"cpu", OPENVINO_NATIVE}.isdisjoint(self._providers):
                    with self._skip_if_not_applicable("int8"):
                        if self._try_int8_variants(float_variant, retry=passed):
                            break
        best = self._benchmark.best_candidate or self._transformer.build_original_candidate()
        if self._providers == ["cpu"] and not any("int8" in name for name in best.transform_names):
            return best  # no providers were compared, so leave the choice to the machine that runs it
        return best.with_metadata(provider=self._benchmark.best_trial.provider)

    @contextmanager
    def _skip_if_not_applicable(self, transform_name: str) -> Iterator[None]:
        try:
            yield
        except TransformNotApplicableError as error:
            logger.info("Skipped transform %r: %s", transform_name, error, exc_info=True)
            self.skipped_transforms[transform_name] = str(error)

    def _build_camera_shapes(self, base: ModelVariant) -> list[ModelVariant]:
        variants = []
        with self._skip_if_not_applicable("camera shape"):
            for margin_px in _MARGINS_PX:
                variants.append(self._transformer.apply_camera_shape(base, margin_px))
        if variants:
            self.skipped_transforms.pop("camera shape", None)
        return variants

    def _run_trial(self, variant: ModelVariant, provider: str) -> bool:
        return self._benchmark.run_trial(self._transformer.build_candidate(variant), provider)

    def _try_float_variants(self, variant: ModelVariant) -> tuple[ModelVariant, bool]:
        """Apply the lossless transforms to `variant`. Return the result and whether it passed."""
        with_new_head = None
        with self._skip_if_not_applicable("new head"):
            with_new_head = self._transformer.rewrite_head(variant)
        transformed = self._transformer.apply_uint8_input(with_new_head or variant)
        passed = False
        for provider in self._accelerators:
            passed = self._run_trial(transformed, provider)
            if with_new_head:  # a GPU may compute every cell faster than it synchronizes on a dynamic shape
                self._run_trial(self._transformer.apply_uint8_input(variant), provider)
        return transformed, self._run_trial(transformed, "cpu") if "cpu" in self._providers else passed

    def _try_int8_variants(self, variant: ModelVariant, retry: bool) -> bool:
        """Return whether `variant` passes in int8. With `retry`, add float32 layers after each failure."""
        quantizer = self._transformer.create_quantizer(
            variant, self._benchmark.load_candidate(self._transformer.build_candidate(variant), "cpu")
        )
        fractions = _FLOAT_LAYER_FRACTIONS if retry else _FLOAT_LAYER_FRACTIONS[:1]
        float_layer_counts = sorted(
            {max(_MIN_FLOAT_LAYERS, round(fraction * quantizer.layer_count)) for fraction in fractions}
        )
        trial_functions = {"cpu": self._try_onnx_runtime_int8, OPENVINO_NATIVE: self._try_openvino_int8}
        results = [
            any(run_trials(variant, quantizer, count) for count in float_layer_counts)
            for provider, run_trials in trial_functions.items()
            if provider in self._providers
        ]
        return results[0]  # an optional runtime must not end the search for the default one

    def _try_onnx_runtime_int8(
        self, variant: ModelVariant, quantizer: GraphQuantizer, float_layer_count: int
    ) -> bool:
        """Return whether int8 passes after `float_layer_count` layers. If so, also try faster variants."""

        def run_trial(layer_count: int, float_silu: bool) -> bool:
            suffix = " with SiLU" if quantizer.has_silu and not float_silu else ""
            graph = quantizer.build_int8_graph(layer_count, float_silu)
            return self._run_trial(
                variant.with_transform(f"int8 from layer {layer_count + 1}{suffix}", graph), "cpu"
            )

        if not run_trial(float_layer_count, float_silu=True):
            return False
        has_stem_passed = float_layer_count == _MIN_FLOAT_LAYERS and run_trial(0, float_silu=True)
        if quantizer.has_silu and run_trial(float_layer_count, float_silu=False) and has_stem_passed:
            run_trial(0, float_silu=False)
        return True

    def _try_openvino_int8(
        self, variant: ModelVariant, quantizer: GraphQuantizer, float_layer_count: int
    ) -> bool:
        graph = build_qdq_graph(
            variant.graph, quantizer.statistics, quantizer.select_layers(float_layer_count)
        )
        name = f"standard int8 from layer {float_layer_count + 1}"
        return self._run_trial(variant.with_transform(name, graph), OPENVINO_NATIVE)


def tune_workers(
    candidate: CandidateModel, benchmark: CandidateBenchmark, settings: OptimizeSettings
) -> CandidateModel:
    """Return `candidate` with the fastest numbers of workers and threads in its metadata.

    The default is replaced only by a configuration that is _MIN_WORKER_SPEEDUP times as fast, and numbers
    set in `settings` are never replaced. All configurations are timed on an identical file, because TensorRT
    takes minutes to build an engine for a new one.
    """
    provider, core_count = benchmark.best_trial.provider, count_cores()
    default = benchmark.load_candidate(candidate, provider)
    rates = {(default.workers, default.threads): benchmark.measure_throughput(default) * _MIN_WORKER_SPEEDUP}
    if not (settings.detector.workers or settings.detector.threads):
        for workers in range(1, min(core_count, _MAX_WORKERS) + 1):
            threads, remainder = divmod(core_count, workers)
            if not remainder and (workers, threads) not in rates:
                detector = benchmark.load_candidate(candidate, provider, workers=workers, threads=threads)
                rates[workers, threads] = benchmark.measure_throughput(detector)
    workers, threads = max(rates, key=rates.__getitem__)
    logger.info("Selected workers=%d, threads=%d for %d cores", workers, threads, core_count)
    return candidate.with_metadata(cores=core_count, workers=workers, threads=threads)
