import pytest

from splatlab.errors import SplatlabError
from splatlab.ops.variants import KernelConfig, Op, Preset, Raster, Step
from splatlab.ops.view_directions import PoseGradient


def used(on_gpu=True, packed=True, **settings):
    kernels = KernelConfig(**settings).resolve(on_gpu, packed)
    return kernels.in_use(bilagrid=True, pose_opt=True)


def test_presets():
    ours = {"loss": "cuda", "binning": "cuda", "bilagrid": "cuda", "pose_update": "cuda"}
    assert used() == {"step": "fused", "raster": "gsplat", "pose": "fused", **ours}
    assert set(used(preset=Preset.stock).values()) == {"stock", "torch", "gsplat", "broadcast"}
    assert set(used(on_gpu=False).values()) == {"stock", "torch", "broadcast"}


def test_corrections_that_are_off_are_not_reported():
    reported = KernelConfig().resolve(True).in_use(bilagrid=False, pose_opt=False)
    assert list(reported) == ["step", "loss", "binning", "raster"]


@pytest.mark.parametrize("setting", [{"pose": PoseGradient.indexed}, {"packed": False}])
def test_stock_only_settings_select_the_stock_step_or_are_refused(setting):
    assert used(**setting)["step"] == "stock"
    for fused in ({"preset": Preset.fused}, {"step": Step.fused}):
        with pytest.raises(SplatlabError, match="belongs to the stock step"):
            used(**setting, **fused)


@pytest.mark.parametrize(
    "setting",
    [
        {"preset": Preset.fused},
        {"bilagrid": Op.cuda},
        {"raster": Raster.gsplat},
        {"tensor_cores": True},
        {"skip_hidden": True},
    ],
)
def test_a_gpu_variant_on_the_cpu_is_an_error(setting):
    with pytest.raises(SplatlabError, match="needs a CUDA GPU"):
        used(on_gpu=False, **setting)


@pytest.mark.parametrize("saving", ["tensor_cores", "skip_hidden"])
def test_what_the_backward_pass_saves_needs_our_blending(saving):
    assert used(raster=Raster.cuda, **{saving: None})["raster_backward"] == saving
    assert "raster_backward" not in used(raster=Raster.cuda)
    with pytest.raises(SplatlabError, match=rf"{saving} needs kernels\.raster=cuda"):
        used(**{saving: True})


def test_the_nerfs_fused_mlps_yield_to_a_field_that_they_cannot_evaluate():
    def stock(unfusable=None, **settings):
        used = KernelConfig(**settings).resolve_nerf(True, unfusable).in_use(False, occupancy=True)
        return {name for name, variant in used.items() if variant == "torch"}

    assert stock() == set()
    assert stock(preset=Preset.stock) == {"hash_grid", "mlp", "march", "composite"}
    assert stock("float32") == stock("float32", preset=Preset.fused) == {"mlp", "march"}
    assert stock(hash_grid=Op.torch) == {"hash_grid", "march"}
    assert stock(mlp=Op.torch, march=Op.cuda) == {"mlp"}
    with pytest.raises(SplatlabError, match=r"kernels\.march=cuda cannot go with float32"):
        stock("float32", march=Op.cuda)


def test_a_recipe_prefers_our_blending_only_where_it_can_run():
    def raster(**settings):
        return used(prefer_cuda_raster=True, **settings)["raster"]

    assert raster() == "cuda"
    assert raster(raster=Raster.gsplat) == raster(preset=Preset.stock) == "gsplat"
    assert raster(on_gpu=False) == "torch"
    with pytest.raises(SplatlabError, match="cannot blend"):
        used(raster=Raster.cuda, binning=Raster.gsplat)
