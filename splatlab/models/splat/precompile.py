"""The CUDA kernels that a run will launch, so that they can compile while its photos load."""

from collections.abc import Iterator

from splatlab.config.schema import RunConfig
from splatlab.ops.kernel import Kernel
from splatlab.ops.variants import Kernels, Op, Raster, Step
from splatlab.splats.statistics import Statistic


def expected_kernels(config: RunConfig, kernels: Kernels) -> Iterator[Kernel]:
    """One of each file and set of macros. Any that is missing compiles at its first launch."""
    model, statistics = config.model, config.strategy.statistics
    if kernels.loss is Op.cuda:
        yield Kernel("photometric.cu", "photometric_windows")
        yield Kernel("frame_scores.cu", "frame_scores")
    if kernels.step is Step.fused:
        yield Kernel("splat_project.cu", "splat_project", SH_DEGREE=model.sh_degree)
        yield Kernel(
            "splat_update.cu",
            "splat_update",
            SH_DEGREE=model.sh_degree,
            HALF_MOMENTS=int(model.half_sh_moments),
            VISIBLE_ONLY=int(model.visible_only),
            EXTRA_GRADS=0,
        )
    if kernels.binning is Raster.cuda:
        yield Kernel("binning.cu", "bin_count")
    if kernels.raster is Raster.cuda:
        absgrad = int(Statistic.absgrad in statistics)
        weighs = int(Statistic.weight in statistics or Statistic.error in statistics)
        for with_absgrad, with_weights in {(absgrad, weighs), (absgrad, 0), (0, 0)}:
            macros = {"ABSGRAD": with_absgrad, "WEIGHS": with_weights}
            yield Kernel("blend.cu", "blend_backward", PIXELS=2, WITH_DEPTH=0, **macros)
    if kernels.response is Op.cuda and (model.exposure or model.vignetting):
        yield Kernel("camera_response.cu", "response_forward")
