"""Queued and replayed steps against eager ones. On the CPU a tape stands in for the CUDA graph."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

import splatlab
from splatlab.cli import main
from splatlab.config.loader import compose
from splatlab.data.cache import PhotoCache
from splatlab.data.pixels import Pixels
from splatlab.models.splat import data_module, step_queue
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.module import SplatModule
from splatlab.models.splat.staged_step import Sizes
from splatlab.ops.kernel import Kernel
from splatlab.ops.variants import KernelConfig
from splatlab.run.evaluate import evaluate
from splatlab.run.reopen import reopen
from splatlab.run.train import train
from tests.emulator.tape import NoTransfers, Tape
from tests.run import runs
from tests.splats.cases import assert_near

SMALL = [
    *("data.demo.views=5", "data.demo.size=24", "strategy.max_gaussians=40", "recipe=fast"),
    *("strategy.max_per_pixel=null", "model.seeds={stereo:false,backdrop:false}"),
    *("trainer.max_steps=40", "trainer.nominal_steps=null", "model.sh_degree_every=0"),
    *("data.coarse={start:1,megapixels:null}", "model.response.warmup_steps=4"),
]
CORRECTED = [
    *("model.bilagrid=true", "model.grids={width:3,height:3,levels:2,warmup_steps:4}"),
    "model.pose_opt=true",
]
GRAPH = "kernels.launch=graph"
# What the recipe would turn on. Each test asks for what it needs.
PLAIN = ["kernels.launch=eager", "data.photos_on_gpu=false", "model={compact:false,lazy:false}"]


@pytest.fixture
def device(kernel_device, monkeypatch):
    monkeypatch.setattr(step_queue, "_HEADROOM", 10)  # so that no test records again by chance
    if kernel_device.type == "cpu":
        resolve = KernelConfig.resolve
        monkeypatch.setattr(KernelConfig, "resolve", lambda self, *_: resolve(self, on_gpu=True))
        monkeypatch.setattr(step_queue, "Graph", Tape)
    return kernel_device


def build(device, *overrides):
    module = SplatModule.from_config(compose([*SMALL, *PLAIN, *overrides]), device)
    if module.model.strategy.max_gaussians == 40:
        module.model.strategy.max_gaussians = 80  # above the seeds
    module.load_photos()
    return module


def take_steps(module, steps):
    first = module.model.steps_done
    with module.running_ahead():
        records = [module.update(module.data.batch(first + step)) for step in range(steps)]
    return torch.stack([record.losses for record in records])


def record_launches(monkeypatch):
    """A list that gains every kernel called from here on."""
    kernels, call = [], Kernel.__call__

    def recorded(kernel, *arguments, **options):
        kernels.append(kernel)
        call(kernel, *arguments, **options)

    monkeypatch.setattr(Kernel, "__call__", recorded)
    return kernels


def check_against_eager(module, steps, *overrides):
    """To the bit on the CPU. On a GPU, atomics round differently and Adam magnifies that."""
    device = module.model.device
    eager = build(device, *overrides)
    losses, expected = take_steps(module, steps), take_steps(eager, steps)
    if device.type == "cpu":
        torch.testing.assert_close(losses, expected, rtol=0, atol=0)
        states = module.model.state_dict(), eager.model.state_dict()
        torch.testing.assert_close(*states, rtol=0, atol=0)
    else:
        assert_near(losses, expected, 5e-3, f"losses, with {module.summary()}")
        assert module.model.state.count == eager.model.state.count
        for name, part in module.model.corrections.items():
            values = (
                next(iter(p.state_dict().values())) for p in (part, eager.model.corrections[name])
            )
            assert_near(*values, 0.2, name)
    return module.summary()["launch"]


@pytest.mark.parametrize(
    ("overrides", "steps", "shapes"),
    [
        ([*CORRECTED, "data.grid=2", "data.demo.exposure=0.3"], 6, 1),
        # Some batches hold a photo twice.
        (
            [*CORRECTED, "data.batch_size=3", "strategy=mcmc", "model={compact:true,lazy:true}"],
            6,
            2,
        ),
        ([*CORRECTED, "data.demo.lens=fisheye", "data.demo.size=16"], 3, 1),
    ],
)
def test_one_recording_serves_other_photos_and_steps(device, overrides, steps, shapes):
    eager = [*overrides, "kernels.launch=eager"]
    summary = check_against_eager(build(device, GRAPH, *overrides), steps, *eager)
    assert summary["mode"] == "graph", summary
    assert 1 <= summary["recordings"] <= shapes, summary
    assert summary["replayed_steps"] >= steps - shapes, summary


def test_recordings_of_several_shapes_follow_each_photos_alpha_and_mask(device, monkeypatch):
    def with_layers(cache, index):
        pixels = decoded(cache, index)
        mask = torch.ones(24, 24, dtype=torch.bool)
        mask[:index] = False
        return pixels._replace(alpha=pixels.rgb[..., 0].contiguous(), mask=mask)

    decoded, settings = PhotoCache.__getitem__, ["tiling=per_tile", "data.grid=2"]
    monkeypatch.setattr(PhotoCache, "__getitem__", with_layers)
    summary = check_against_eager(build(device, GRAPH, *settings), 12, *settings)
    assert (summary["recordings"], summary["replayed_steps"]) == (4, 8), summary


@pytest.mark.parametrize("launch", ["eager", "graph"])
def test_the_backward_pass_saves_work_by_default(device, monkeypatch, launch):
    module = build(device, f"kernels.launch={launch}")
    kernels = record_launches(monkeypatch)
    assert take_steps(module, 2).isfinite().all()
    backward = [kernel.defines for kernel in kernels if kernel.name == "blend_backward"]
    saves = [defines["TENSOR_CORES"] and defines["SKIP_HIDDEN"] for defines in backward]
    assert set(saves) == {True} and module.summary()["launch"]["mode"] == launch


def test_void_steps_are_redone_in_order_before_the_strategy_acts(device, monkeypatch):
    def crowding(model, views, batch):
        """From steps 3 and 12 on, a tile seems to need more than any capacity so far."""
        if model is module.model and model.steps_done in (3, 12):
            module._queue._status[0] = 200 * model.steps_done**3
        return plan(model, views, batch)

    growth = [*CORRECTED, "strategy=mcmc", "strategy.refine_start=2", "strategy.refine_every=5"]
    growth += ["strategy.refine_stop=6"]
    module, plan = build(device, GRAPH, *growth), SplatModel.plan
    count = module.model.state.count
    monkeypatch.setattr(SplatModel, "plan", crowding)
    summary = check_against_eager(module, 22, *growth)
    assert module.model.state.count > count
    # Steps 3 to 5, which densification finds out, and 12 to 17, which a late reading does.
    assert summary["redone_steps"] == 3 + 6, summary


@pytest.mark.parametrize(("has_room", "recordings"), [(True, 1), (False, 3)])
def test_a_graph_outlives_rounds_that_keep_the_count(device, monkeypatch, has_room, recordings):
    monkeypatch.setattr(SplatModule, "_has_room_to_densify", lambda _: has_room)
    rounds = ["strategy.refine_start=0", "strategy.refine_every=4", "strategy.turnover=0.1"]
    rounds += ["strategy.max_gaussians=30", "strategy.full_at=0"]
    module = build(device, GRAPH, *rounds)
    before = module.model.state.params.log_scales.clone()
    assert check_against_eager(module, 11, *rounds)["recordings"] == recordings
    assert (module.model.state.params.log_scales - before).abs().max() > 0.4  # some were split


def test_graphs_stay_only_if_the_splats_could_double_beside_them(device, monkeypatch):
    module = build(device, GRAPH)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1000)
    needed = 1000 + 2 * module.model.state.capacity * module.model.state.row_bytes
    for budget in (needed - 1, needed):
        module.memory = MemoryPlan(budget, 0, 1, 0)
        assert module._has_room_to_densify() == (budget == needed)


def test_exposure_and_the_grid_share_their_passes(device, monkeypatch):
    module = build(device, *CORRECTED)
    kernels = record_launches(monkeypatch)
    take_steps(module, 2)
    launched = [kernel.name for kernel in kernels]
    assert "lattice_backward" in launched and "response_backward" not in launched
    assert module.model.response.exposures.any()


@pytest.mark.parametrize("sizes", [Sizes(overlaps=3, rows=80), Sizes(overlaps=10_000, rows=3)])
def test_splats_that_outgrow_a_buffer_lose_no_step(device, monkeypatch, sizes):
    monkeypatch.setattr(step_queue.StepQueue, "_padded", lambda *_: sizes)
    module = build(device, "kernels.launch=queued", "data.grid=2")
    summary = check_against_eager(module, 3, "data.grid=2")
    assert summary["redone_steps"] == summary["queued_steps"] == 3


def test_an_ordinary_step_neither_waits_nor_launches_its_kernels_one_by_one(device, monkeypatch):
    module = build(device, GRAPH, *CORRECTED, "data.grid=2")
    take_steps(module, 2)
    batches = [module.data.batch(step) for step in range(2, 7)]
    kernels = record_launches(monkeypatch)
    with module.running_ahead(), NoTransfers(), refusing_to_wait(device):
        for batch in batches:
            module.update(batch)
    assert [kernel.name for kernel in kernels] == ["store_words"] * 5


@contextmanager
def refusing_to_wait(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def test_a_tape_refuses_what_a_graph_would():
    values = torch.ones(3)
    for work in (lambda: values * values.sum().item(), values.nonzero, lambda: torch.tensor(1.0)):
        with pytest.raises(AssertionError):
            Tape(work, values.device)
    tape = Tape(partial(values.add_, 1), values.device)
    assert values.tolist() == [1, 1, 1]
    tape.replay()
    assert values.tolist() == [2, 2, 2]
    inputs = [torch.ones(3)]
    tape = Tape(lambda: inputs.pop() + 1, values.device)
    with pytest.raises(AssertionError, match="freed"):
        tape.replay()


def test_a_default_run_resumes_exactly_and_its_summary_says_what_ran(device, tmp_path):
    settings = [*SMALL, "data.coarse.start=0.8", "logger=csv"]
    settings += ["trainer.max_steps=14", "trainer.log_every=7", "data.coarse.until=0.3"]
    whole = train(compose([*settings, f"out={tmp_path / 'whole'}"]))
    assert whole["launch"]["replayed_steps"] >= 10, whole["launch"]
    assert whole["launch"]["photos_on_gpu"] == (device.type == "cuda")
    assert whole["state"] == {"compact": True, "lazy": True}
    stop = runs.At(8, lambda module: setattr(module.trainer, "should_stop", True))
    train(compose([*settings, f"out={tmp_path / 'cut'}"]), callbacks=[stop])
    resumed = runs.resume(tmp_path / "cut")
    assert resumed["psnr"] == pytest.approx(whole["psnr"], abs=0.1)
    if device.type == "cpu":
        runs.assert_same_model(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_a_default_runs_checkpoint_needs_neither_a_gpu_nor_our_kernels(
    device, tmp_path, monkeypatch
):
    out, dtypes = tmp_path / "run", []
    draw = runs.At(2, lambda module: dtypes.append(rendered(module).dtype))
    settings = [*SMALL, "trainer.max_steps=2", "logger=csv", f"out={out}"]
    psnr = train(compose(settings), callbacks=[draw])["psnr"]
    assert dtypes == [torch.float32]
    monkeypatch.undo()
    cpu = "trainer.accelerator=cpu"
    for name, override in {"cpu": cpu, "stock": "kernels=stock"}.items():
        assert evaluate(out, [override])["mean"]["psnr"] == pytest.approx(psnr, abs=0.05)
        assert main(["render", str(out), override, "--frames=2", "--width=32", "--overwrite"]) == 0
        resumed = runs.resume(out, override, "trainer.max_steps=3", f"out={tmp_path / name}")
        assert resumed["state"] == {"compact": False, "lazy": False}
        assert resumed["launch"]["mode"] == "eager" and not resumed["launch"]["photos_on_gpu"]
    assert main(["export", str(out), cpu]) == 0
    assert splatlab.load(out).gaussians.sh_rest.dtype == torch.float32
    # A GPU scores a float32 checkpoint as it is.
    assert [reopen(run).config.model.compact for run in (out, tmp_path / "cpu")] == [True, False]


def rendered(module):
    return splatlab.rasterize(module.gaussians(), module.model.scene.photos[0].camera).rgb


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("kernels.response=torch", "kernels.response=torch"),
        ("model.grids.update=all", "model.grids.update=all"),
        ("kernels.loss=torch", "kernels.loss=torch"),
    ],
)
def test_the_summary_says_why_a_run_is_eager(device, override, reason):
    summary = build(device, GRAPH, *CORRECTED, override).summary()["launch"]
    assert summary["mode"] == "eager" and reason in summary["eager_reason"]


def test_a_run_whose_launches_keep_changing_becomes_eager_and_says_when(
    device, monkeypatch, caplog
):
    monkeypatch.setattr(step_queue, "_MOST_SHAPES", 2)
    monkeypatch.setattr(SplatModule, "_has_room_to_densify", lambda _: False)
    growth = ["strategy=mcmc", "strategy.refine_start=0", "strategy.refine_every=1"]
    summary = check_against_eager(build(device, GRAPH, *growth), 5, *growth)
    assert summary["eager_reason"] == "its launches change every few steps, from step 4 on"
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_running_out_of_memory_frees_the_photos_and_then_the_queue(device, monkeypatch):
    plain = build(device, GRAPH, "data.photos_on_gpu=true")
    roomy, tight = (MemoryPlan(budget, 0, 1, 0) for budget in (2**30, 1000))
    plain.data.free_photos()
    SplatModule(plain.model, plain.data, tight).load_photos()
    assert not plain.data.has_photos_on_device
    plain.data.wants_photos_on_device = True
    module = SplatModule(plain.model, plain.data, roomy)
    module.load_photos()
    assert module.data.has_photos_on_device

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(step_queue, "Graph", fail)
    summary = check_against_eager(module, 3)
    assert summary["eager_reason"] == "its memory has run out, from step 2 on"
    assert not summary["photos_on_gpu"] and module.data.grid == 1


def test_large_tiles_run_side_by_side_only_while_the_photos_have_room(device):
    def tiles_at_once():
        module._queue.release()
        take_steps(module, 1)
        (entry,) = module._queue._entries.values()
        return entry.staged._step.tiles_at_once

    module = build(device, GRAPH, "data.grid=2", "kernels.concurrent_megapixels=1e-6")
    module.data.move_photos(device)
    assert tiles_at_once() == 3
    module.data.evict_photos()
    assert tiles_at_once() == 1


def test_the_photos_come_before_more_tiles_at_once(device):
    settings = ["data.grid=2", "kernels.concurrent_megapixels=1e-6", "data.photos_on_gpu=true"]
    plain, tile = build(device, GRAPH, *settings), 12 * 12
    for tiles in (1, 3):
        plain.data.free_photos()
        plan = MemoryPlan(plain.data.device_bytes + tiles * tile + 80, 0, 1, per_pixel=1)
        module = SplatModule(plain.model, plain.data, plan)
        module.load_photos()
        assert module.data.has_photos_on_device
        assert module._photos.leave_room() == (tiles == 3)


def test_a_new_shape_that_lacks_memory_gets_that_of_the_graphs(device, monkeypatch):
    def needs_their_memory(self, plan, inputs):
        if module._queue.holds_graphs and inputs.shape not in module._queue._entries:
            refusals.append(plan)
            raise torch.OutOfMemoryError
        return entry(self, plan, inputs)

    def masked_once(cache, index):
        mask = torch.ones(24, 24, dtype=torch.bool) if index == later else None
        return decoded(cache, index)._replace(mask=mask)

    module, refusals = build(device, GRAPH), []
    later, decoded = module.data.batch(2).views[0].photo_id, PhotoCache.__getitem__
    monkeypatch.setattr(PhotoCache, "__getitem__", masked_once)
    module, entry = build(device, GRAPH), step_queue.StepQueue._entry
    monkeypatch.setattr(step_queue.StepQueue, "_entry", needs_their_memory)
    take_steps(module, 3)
    assert (len(refusals), module.summary()["launch"]["mode"], module.data.grid) == (1, "graph", 1)


@pytest.mark.parametrize(("owner", "name"), [(Pixels, "map"), (data_module, "shrunk")])
def test_photos_that_do_not_fit_after_all_come_from_ram(device, monkeypatch, owner, name):
    """Memory runs out as they move to the device, or as one is shrunk there."""

    def out_of_memory_once(*_):
        patch.undo()
        raise torch.OutOfMemoryError

    settings = [*SMALL, "data.photos_on_gpu=true", "data.coarse.start=0.5"]
    plain = SplatModule.from_config(compose(settings), device)
    module = SplatModule(plain.model, plain.data, MemoryPlan(2**30, 0, 1, 0))
    expected = module.data.batch(0).views[0].pixels.rgb
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, out_of_memory_once)
        module.load_photos()
        assert module.data.has_photos_on_device == (name == "shrunk")
        (batch,) = module.data.batches(range(1))
    assert batch.views[0].pixels.rgb.equal(expected)
    assert not (module.data.has_photos_on_device or module.summary()["launch"]["photos_on_gpu"])


@pytest.mark.gpu
@pytest.mark.parametrize("photos_on_gpu", [False, True])
def test_tiles_side_by_side_sum_the_same_gradients(photos_on_gpu):
    """At a size where they really overlap. With no learning, Adam's moments show any race."""
    rates = ("means", "log_scales", "quats", "logit_opacities", "sh_dc", "sh_rest")
    settings = [f"model.lr.{name}=0" for name in rates]
    settings += ["model.exposure=false", "model.vignetting=false", "data.grid=3"]
    settings += ["data.demo.size=512", "strategy.max_gaussians=20000"]
    device = torch.device("cuda", torch.cuda.current_device())
    graph = build(device, *settings, GRAPH, f"data.photos_on_gpu={photos_on_gpu}")
    eager = build(device, *settings)
    assert_near(take_steps(graph, 30), take_steps(eager, 30), 1e-4, "losses")
    assert graph.summary()["launch"]["replayed_steps"] >= 29, graph.summary()
    for name in rates[:2]:
        assert_near(*(getattr(m.model.state.exp_avg, name) for m in (graph, eager)), 1e-3, name)
