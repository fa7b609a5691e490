from dataclasses import replace

import pytest
import torch

from splatlab.config.loader import compose
from splatlab.data.demo import DemoOptions, demo_scene
from splatlab.errors import SplatlabError
from splatlab.models.splat.build import settled
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.module import SplatModule
from splatlab.models.splat.precompile import expected_kernels
from splatlab.ops.kernel import Kernel
from splatlab.ops.variants import KernelConfig
from splatlab.run.train import train
from splatlab.splats.fused import FusedBackend
from splatlab.training.device import fresh_gpu
from tests.emulator import emulated
from tests.splats.cases import assert_near, random_camera

CPU = torch.device("cpu")
SMALL = ["data.demo.views=6", "data.demo.size=48", "strategy.max_gaussians=300"]
CORRECTED = ["model.bilagrid=true", "model.pose_opt=true", "model.sh_degree_every=1"]


def build(*overrides, device=CPU):
    return SplatModule.from_config(compose([*SMALL, *overrides]), device)


def take_steps(module, steps):
    losses = []
    for step in range(steps):
        losses.append(module.update(module.data.batch(step)).losses.sum().item())
    return torch.tensor(losses)


def test_an_epoch_visits_each_training_tile_once_and_no_held_out_photo():
    data = build("tiling=per_tile", "data.grid=2", "data.batch_size=2").data
    visits = [(v.photo_id, v.region) for step in range(10) for v in data.batch(step).views]
    assert len(set(visits)) == 20
    assert {photo for photo, _ in visits} == set(data.scene.train_ids)
    assert [(v.photo_id, v.region) for v in data.batch(3).views] == visits[6:8]


@pytest.mark.parametrize(("cap", "expected"), [(300, 300), (10**6, 5 * 48 * 48), ("null", 11_520)])
def test_the_training_pixels_lower_the_cap(cap, expected):
    model = build("strategy.max_per_pixel=1", f"strategy.max_gaussians={cap}").model
    assert model.strategy.max_gaussians == model.state.capacity == expected


@pytest.mark.parametrize(("photos", "weight"), [(2, 0), (4, 0.0075), (5, 0.01), (30, 0.01)])
def test_more_photos_weaken_the_opacity_regularizer(photos, weight):
    model = build(
        "strategy.opacity_regularizer=0.01", f"strategy.regularized_photos={photos}"
    ).model
    assert model.strategy.opacity_regularizer == pytest.approx(weight)


@pytest.mark.parametrize(("views", "fades"), [(6, True), (72, False)])
def test_a_large_capture_keeps_the_splats_that_wait_for_their_photos(views, fades):
    seeds = ["model.seeds.stereo=false", "model.seeds.backdrop=false"]
    module = build("recipe=fast", f"data.demo.views={views}", "data.demo.size=16", *seeds)
    params = module.model.state.params
    forward = sum(photo.camera.cam_to_world[:3, 2] for photo in module.model.scene.photos)
    params.means[0] = -100 * torch.from_numpy(forward)  # overhead, where no camera looks
    before = float(params.logit_opacities[0])
    take_steps(module, 3)
    assert (float(params.logit_opacities[0]) < before) == fades


def test_the_last_rate_of_positions_follows_the_size_of_a_pixel():
    def final_fraction(pixels, downscale):
        limit = f"model.lr.means_final_pixels={pixels}"
        return build(limit, f"data.downscale={downscale}").model.config.lr.means_final_fraction

    assert final_fraction(1e-4, 2) == pytest.approx(2 * final_fraction(1e-4, 1), rel=0.01)
    assert final_fraction(1, 1) == compose(SMALL).model.lr.means_final_fraction


def test_views_are_kept_only_while_they_are_current_and_ram_has_room():
    coarse = ["data.coarse.start=0.5", "trainer.max_steps=80"]
    kept, fresh = (build(*coarse, f"data.cache_gib={gib}").data for gib in (1, 5e-5))
    for step, batch in enumerate(kept.train_dataloader()):
        (view,), (expected,) = batch.views, fresh.batch(step).views
        assert view.photo_id == expected.photo_id
        assert torch.equal(view.pixels.rgb, expected.pixels.rgb)
    assert kept.kept_batch(79) is not None
    assert kept.kept_batch(0) is fresh.kept_batch(79) is None
    kept.grid = 2
    assert kept.kept_batch(79) is None


def with_room_for(module, pixels):
    """Tiles past the first that are larger than that run out of memory, half-way through a step."""
    step = module.model.tiled_step

    def fail():
        raise torch.OutOfMemoryError

    def rasterizer(splats, boxes, channels):
        renders = step.rasterizer(splats, boxes, channels)
        return [*renders[:-1], renders[-1] if boxes[-1].area <= pixels else fail]

    module.model.tiled_step = replace(step, rasterizer=rasterizer)
    return module


def test_a_step_that_runs_out_of_memory_is_redone_on_a_finer_grid():
    squeezed = with_room_for(build(*CORRECTED, "data.grid=2"), 26 * 26)
    roomy = build(*CORRECTED, "data.grid=3")
    assert torch.equal(take_steps(squeezed, 3), take_steps(roomy, 3))
    assert squeezed.data.grid == 3
    assert torch.equal(squeezed.model.grids.grids, roomy.model.grids.grids)
    assert all(map(torch.equal, squeezed.model.state.params, roomy.model.state.params))


def test_when_no_grid_fits_the_error_says_what_to_lower():
    with pytest.raises(SplatlabError, match=r"strategy\.max_gaussians"):
        take_steps(with_room_for(build(), 10), 1)


def test_the_planned_grid_is_the_smallest_that_fits():
    plan = MemoryPlan(budget=2**30, stored_per_splat=700, working_per_splat=100, per_pixel=100)
    camera = random_camera(5000, 3000)
    assert [plan.grid_for(camera, splats) for splats in (0, 10**6, 10**7)] == [2, 3, 5]
    assert plan.grid_for(random_camera(1000, 800), 10**6) == 1


def test_an_automatic_grid_follows_the_plan():
    plain = build()
    plan = MemoryPlan(budget=2**30, stored_per_splat=0, working_per_splat=1, per_pixel=2**19)
    assert SplatModule(plain.model, plain.data, plan, auto_grid=True).data.grid == 2


@pytest.mark.parametrize("strategy", ["default", "mcmc"])
def test_a_fused_run_follows_its_stock_reference(kernel_device, strategy):
    """From one seed, through a round of densification."""
    settings = [*CORRECTED, f"strategy={strategy}", "data.batch_size=2", "data.grid=2"]
    settings += ["strategy.refine_start=2", "strategy.refine_every=4"]
    stock, fused = (build(*settings, "kernels=stock", device=kernel_device) for _ in range(2))
    if kernel_device.type == "cuda":
        fused = build(*settings, "kernels=fused", device=kernel_device)
    else:
        fused.model.tiled_step = replace(fused.model.tiled_step, backend=FusedBackend())
    for module in (stock, fused):
        module.model.strategy.max_gaussians = 330
    assert_near(take_steps(fused, 7), take_steps(stock, 7), 5e-3)
    assert fused.model.state.count == stock.model.state.count > 300


@pytest.mark.parametrize("options", [["+fusion=raster"], []], ids=["plain", "default"])
def test_the_default_steps_kernels_are_those_that_compile_ahead(monkeypatch, options):
    """If this fails after a change to a kernel's macros, follow it in `expected_kernels`."""
    resolve, launch, launched = KernelConfig.resolve, Kernel.__call__, set()

    def noted(kernel, *arguments, **options):
        launched.add((kernel.file, *sorted(kernel.defines.items())))
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(KernelConfig, "resolve", lambda self, *_: resolve(self, on_gpu=True))
    monkeypatch.setattr(Kernel, "__call__", noted)
    # A CPU records no graph, and has no GPU to keep photos on.
    as_on_cpu = ["kernels.launch=eager", "data.photos_on_gpu=false"]
    config = compose([*SMALL, "recipe=fast", *as_on_cpu, *options])
    with emulated():
        module = SplatModule.from_config(config, CPU)
        take_steps(module, 1)
        module.evaluate(module.data.whole_view(0)).scores  # noqa: B018
    kernels = module.model.kernels
    expected = expected_kernels(settled(config, kernels), kernels)
    small = (kernel for kernel in expected if kernel.defines.get("PIXELS") != 4)  # for small tiles
    assert launched == {(kernel.file, *sorted(kernel.defines.items())) for kernel in small}


@pytest.mark.gpu
@pytest.mark.parametrize("grid", ["1", "auto"])
def test_a_run_keeps_to_its_memory_budget(grid, tmp_path):
    demo_scene(DemoOptions(views=3, size=1500), on_gpu=True)  # tracing it is no part of training
    large = ["data.demo.views=3", "data.demo.size=1500", "trainer.max_steps=5", "logger=csv"]
    budget = [f"data.grid={grid}", "data.memory_budget_gib=0.15", f"out={tmp_path}"]
    metrics = train(compose([*large, *budget]))
    assert metrics["grid"] > 1
    assert metrics["peak_gpu_bytes"] <= 0.15 * 2**30
    assert metrics["psnr"] > metrics["initial_psnr"]


@pytest.mark.gpu
def test_growing_under_a_cap_leaves_no_outgrown_buffers_reserved(tmp_path):
    growth = ["strategy=mcmc", "strategy.max_gaussians=1000000", "strategy.growth=0.1"]
    growth += ["strategy.refine_start=0", "strategy.refine_every=1", "trainer.max_steps=90"]
    quiet = ["trainer.nominal_steps=null", "trainer.save=false", "logger=csv", f"out={tmp_path}"]
    metrics = train(compose([*SMALL[:2], *growth, *quiet]))
    assert metrics["num_gaussians"] == 1_000_000
    assert metrics["peak_reserved_gpu_bytes"] < 1.5 * metrics["peak_gpu_bytes"]


@pytest.mark.gpu
def test_an_eager_step_waits_only_for_its_counts_of_seen_splats_and_overlaps():
    device = torch.device("cuda", torch.cuda.current_device())
    with fresh_gpu(device):
        module = build(*CORRECTED, "data.grid=3", device=device)
        take_steps(module, 4)
        batch = module.data.batch(0)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                module.update(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 2
