"""The CUDA kernels that a run will launch, so that they can compile while its photos load."""

from collections.abc import Iterator

from splatlab.config.schema import RunConfig
from splatlab.data.coarse import CoarseToFine
from splatlab.ops.blend_cuda import blend_kernel
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Channels
from splatlab.ops.variants import Kernels, Launch, Op, Raster, Step
from splatlab.splats.statistics import Statistic


def expected_kernels(config: RunConfig, kernels: Kernels) -> Iterator[Kernel]:
    """One of each file and set of macros. Any that is missing compiles at its first launch."""
    model, statistics = config.model, config.strategy.statistics
    if kernels.loss is Op.cuda:
        yield Kernel("photometric.cu", "photometric_windows")
        yield Kernel("frame_scores.cu", "frame_scores")
    if kernels.step is Step.fused:
        if model.seeds.stereo or model.seeds.backdrop:
            yield Kernel("plane_sweep.cu", "plane_correlation")
        storage = {"SH_DEGREE": model.sh_degree, "COMPACT": int(bool(model.compact))}
        yield Kernel("splat_project.cu", "splat_project", **storage)
        yield Kernel(
            "splat_update.cu",
            "splat_update",
            **storage,
            HALF_MOMENTS=int(model.half_sh_moments and not model.compact),
            LAZY=int(bool(model.lazy)),
            VISIBLE_ONLY=int(model.visible_only),
            EXTRA_GRADS=0,
        )
        if model.keeps_cameras_clear:
            yield Kernel("ball_distance.cu", "ball_distance")
    if kernels.binning is Raster.cuda:
        yield Kernel("binning.cu", "bin_count")
        yield Kernel("bin_sort.cu", "bin_sort")
    if kernels.raster is Raster.cuda:
        absgrad = Statistic.absgrad in statistics
        weighs = 2 if Statistic.error in statistics else int(Statistic.weight in statistics)
        for with_absgrad, with_weights in {(absgrad, weighs), (absgrad, 0), (False, 0)}:
            channels = Channels(absgrad=with_absgrad)
            for patches in (1, 2):
                yield blend_kernel(
                    "blend_backward", channels, with_weights, kernels.backward, patches
                )
        if kernels.launch is not Launch.eager:
            yield Kernel("staging.cu", "store_words")
    if config.data.photos_on_gpu and config.data.coarse != CoarseToFine():
        yield Kernel("shrink.cu", "shrink")
    if kernels.response is Op.cuda and (model.exposure or model.vignetting):
        yield Kernel("camera_response.cu", "response_forward")
