"""Whole runs of model=nerf."""

import json
import multiprocessing
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback

from splatlab.cli import main
from splatlab.config.loader import compose
from splatlab.data.demo import true_poses
from splatlab.errors import SplatlabError, Stopped
from splatlab.export.command import export
from splatlab.run.evaluate import evaluate, table
from splatlab.run.train import train
from tests.data import captures
from tests.geometry.pose_error import pose_error
from tests.run import runs

TINY = [
    *("model=nerf", "nerf.samples_per_step=1024", "data.rays.batch_size=128"),
    "nerf.field={levels:2,finest:32,log2_entries:8,width:8}",
    "nerf.occupancy={resolution:8,step:0.1,cone_angle:0.1,every:2,warmup_steps:3}",
    "nerf.proposal={samples:[8],finest:[16],final_samples:8,levels:1,every:2,warmup_steps:3}",
]
EVENTFUL = [
    *("trainer.max_steps=9", "model.background=random", "data.rays.sampler=adaptive"),
    *("model.bilagrid=true", "model.pose_opt=true"),
]
SMALL_DEMO = [
    "model=nerf",
    "data.demo={size:32,views:32}",
    "nerf.samples_per_step=6144",
    "nerf.field.levels=4",
]
SMALL_DEMO += ["nerf.field.finest=96", "nerf.proposal.samples=[16]", "nerf.proposal.levels=2"]
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def run(scene, out, *overrides, **options):
    return runs.run(scene, out, *TINY, *overrides, **options)


def demo_run(out, *overrides):
    quiet = ["logger=csv", "trainer.val_check_interval=0", "trainer.save=false", f"out={out}"]
    config = compose([*quiet, "trainer.initial_scores=false", *overrides])
    runs = []
    return train(config, on_finish=runs.append), runs[0]


@pytest.mark.parametrize("accelerator", DEVICES)
@pytest.mark.parametrize(("marching", "least_psnr"), [("proposal", 20), ("occupancy", 17)])
def test_it_learns_the_demo_with_a_steady_number_of_samples(
    tmp_path, marching, least_psnr, accelerator
):
    chosen = [f"nerf.marching={marching}", f"trainer.accelerator={accelerator}"]
    metrics, _ = demo_run(tmp_path, *SMALL_DEMO, *chosen, "trainer.max_steps=160")
    print(f"{marching}: {metrics['psnr']:.2f} dB")
    assert metrics["psnr"] >= least_psnr and metrics["skipped_steps"] == 0
    parts = ["hash_grid", "mlp", *["march", "composite"] * (marching == "occupancy")]
    assert metrics["kernels"] == dict.fromkeys(parts, "cuda" if accelerator == "gpu" else "torch")
    rays, samples = ([v for _, v in runs.history(tmp_path, name)] for name in ("rays", "samples"))
    assert samples[2:] == pytest.approx([6144] * 6, rel=0.3)
    assert (len(set(rays)) > 1) == (marching == "occupancy")


@pytest.mark.parametrize("accelerator", DEVICES)
@pytest.mark.slow
def test_the_corrections_undo_the_demos_flaws(tmp_path, accelerator):
    flaws = ["data.demo.exposure=0.5", "data.demo.pose_noise=0.03", "trainer.max_steps=300"]
    mends = ["model.bilagrid=true", "model.pose_opt=true", f"trainer.accelerator={accelerator}"]
    metrics, run = demo_run(tmp_path, *SMALL_DEMO, *flaws, *mends)
    scene, model = run.model.scene, run.model
    truth = true_poses(run.config.data.demo, accelerator == "gpu")[list(scene.train_ids)]
    given, refined = (
        p.detach().double().cpu().numpy() for p in (model.poses.given, model.poses.cam_to_world())
    )
    before, after = pose_error(given, truth), pose_error(refined, truth)
    assert after.rotation_degrees < 0.8 * before.rotation_degrees
    assert metrics["psnr_pose_aligned"] > metrics["psnr"]

    grids = model.grids.grids.detach().cpu().flatten(2)
    torch.testing.assert_close(grids.mean(0), torch.eye(3, 4).view(12, 1).expand_as(grids[0]))
    gains = grids.mean(2).sum(1)
    brightness = [model.photos.decode(i)["rgba"].bitwise_and(255).float().mean() for i in range(28)]
    assert np.corrcoef(gains, brightness)[0, 1] > 0.8


@pytest.mark.parametrize("marching", ["proposal", "occupancy"])
def test_a_stopped_run_resumes_bit_for_bit_from_another_source(scene, tmp_path, marching):
    settings = [*EVENTFUL, f"nerf.marching={marching}"]
    whole = run(scene, tmp_path / "whole", *settings, "trainer.val_check_interval=2")
    with pytest.raises(Stopped):
        from_workers = ["data.rays.source=generated", "data.rays.workers=1"]
        stop = runs.signal_at(5, signal.SIGTERM)
        run(scene, tmp_path / "parts", *settings, *from_workers, callbacks=[stop])
    saved = runs.saved(tmp_path / "parts")["model"]
    assert saved["steps_done"] in (5, 6) and saved["network"]["error_map.errors"].min() < 1
    resumed = runs.resume(tmp_path / "parts", "data.rays.source=precomputed")
    runs.assert_same_model(tmp_path / "whole", tmp_path / "parts")
    assert resumed["ray_source"] == "precomputed" and resumed["psnr"] == whole["psnr"]
    assert evaluate(tmp_path / "parts")["mean"].items() <= whole.items()


@pytest.mark.gpu
@pytest.mark.parametrize("marching", ["proposal", "occupancy"])
def test_a_gpu_run_resumes_and_scores_alike_on_a_cpu(scene, tmp_path, marching):
    run(scene, tmp_path, *EVENTFUL, f"nerf.marching={marching}", "trainer.accelerator=gpu")
    metrics = runs.resume(tmp_path, "trainer.max_steps=12", "data.rays.source=generated")
    on_cpu = evaluate(tmp_path, ["trainer.accelerator=cpu"])["mean"]["psnr"]
    assert metrics["steps"] == 12 and on_cpu == pytest.approx(metrics["psnr"], abs=0.2)


@pytest.mark.gpu
def test_outgrown_buffers_do_not_stay_in_torchs_cache(scene, tmp_path):
    reserved = []

    def outgrow(module):
        for megabytes in range(100, 260, 10):
            torch.empty(megabytes * 2**20, dtype=torch.uint8, device=module.model.device)
        reserved.append(torch.cuda.memory_reserved())

    later = runs.At(40, lambda _: reserved.append(torch.cuda.memory_reserved()))
    settings = ["trainer.accelerator=gpu", "trainer.max_steps=41", "trainer.val_check_interval=0"]
    run(scene, tmp_path, *settings, callbacks=[runs.At(2, outgrow), later])
    assert reserved[1] < reserved[0] / 2, reserved


def test_the_correction_that_splats_take_trains_on_rays_and_is_saved(scene, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    look = "+model.corrections.look._target_=appearance_network.Appearance"
    whole = run(scene, tmp_path / "whole", look)
    network = runs.saved(tmp_path / "whole")["model"]["network"]
    assert network["corrections.parts.0.output.bias"].all()
    with pytest.raises(Stopped):
        run(scene, tmp_path / "parts", look, callbacks=[runs.signal_at(1, signal.SIGTERM)])
    runs.resume(tmp_path / "parts")
    runs.assert_same_model(tmp_path / "whole", tmp_path / "parts")
    assert evaluate(tmp_path / "parts")["mean"]["psnr"] == whole["psnr"]
    with pytest.raises(SplatlabError, match="a Correction works on tiles"):
        run(scene, tmp_path / "no", "+model.corrections.x._target_=splatlab.Correction")


def test_a_finished_run_refuses_what_needs_splats_or_another_field(scene, tmp_path):
    assert main(["train", *runs.arguments(scene, tmp_path, *TINY)]) == 0
    assert runs.metrics_of(tmp_path)["num_gaussians"] is None
    assert (tmp_path / "renders/a.png").exists() and not (tmp_path / "splats.ply").exists()
    with pytest.raises(SplatlabError, match="needs splats"):
        export(tmp_path, ["ply"])
    for override in ("model=splat", "nerf.field.width=16", "data.rays.sampler=adaptive"):
        with pytest.raises(SplatlabError, match="cannot change in a saved run"):
            compose([f"resume={tmp_path}", override])


def flat_scene(root, color):
    captures.write_colmap(root)
    for name in captures.NAMES:
        captures.save(root / "images" / name, np.full((32, 48, len(color)), color, np.uint8))
    return root


def test_several_scenes_each_get_a_field_and_a_score(tmp_path):
    red, blue = flat_scene(tmp_path / "red", (255, 0, 0)), flat_scene(tmp_path / "blue", (0, 0, 99))
    out, more = tmp_path / "run", f"data.more_paths=['{blue}']"
    metrics = run(red, out, more, "trainer.max_steps=60", "model.pose_opt=true")
    scores = [metrics["scenes"][name]["psnr"] for name in ("red", "blue")]
    assert min(scores) > 20 and metrics["psnr"] == pytest.approx(np.mean(scores))
    assert metrics["pixels_seen"] == 2 * 60 * 128 and (out / "renders/blue/a.png").exists()
    result = evaluate(out)
    assert result["scenes"] == metrics["scenes"] and "mean of blue" in table(result)

    poses = [captures.look_at(2 * pose[:3, 3]) for pose in captures.ring(4)]
    captures.write_model(blue / "sparse/0", poses=poses)
    with pytest.raises(SplatlabError, match=r"blue.*cameras stand elsewhere"):
        evaluate(out)
    with pytest.raises(SplatlabError, match="Two scenes are called red"):
        run(red, tmp_path / "twice", f"data.more_paths=['{red}']")


class FirstRays(Callback):
    """Renders the training rays when training ends."""

    def on_train_end(self, trainer, module):
        ((self.rays,),) = module.data.rays.feeder(range(1), seed=0)
        self.marched = module.model.fields[0](self.rays.origins, self.rays.directions, None, True)


def test_the_depth_loss_places_the_surface(tmp_path):
    scene = flat_scene(tmp_path / "scene", (200, 200, 200))
    for name in captures.NAMES:
        captures.save(scene / "depths" / name, np.full((32, 48), 2500, np.uint16))
    errors = []
    for weight in (0, 0.1):
        kept, settings = FirstRays(), ["data.depths=true", f"model.depth_weight={weight}"]
        run(scene, tmp_path / str(weight), *settings, "trainer.max_steps=80", callbacks=[kept])
        errors.append((kept.marched.depth / kept.rays.depth - 1).abs().median())
    assert errors[1] < 0.15 and errors[1] < errors[0] / 2


def test_the_mask_loss_follows_alpha_and_masked_pixels_teach_nothing(tmp_path):
    """Over white, the colours of a white scene say nothing of its opacity."""
    scene = flat_scene(tmp_path / "scene", (255, 255, 255, 128))
    settings = ["model.background=white", "nerf.mask_weight=1", "trainer.max_steps=40"]
    for name in captures.NAMES:
        captures.save(scene / "masks" / name, 255 * captures.LEFT_HALF.astype(np.uint8))
    run(scene, tmp_path / "a", *settings, callbacks=[kept := FirstRays()])
    assert (kept.marched.opacity - 0.5)[kept.rays.mask].abs().median() < 0.1

    repainted = np.where(captures.LEFT_HALF[..., None], (255, 255, 255, 128), (9, 99, 9, 255))
    captures.save(scene / "images/b.png", repainted.astype(np.uint8))
    run(scene, tmp_path / "b", *settings)
    runs.assert_same_model(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("marching", ["proposal", "occupancy"])
def test_a_non_finite_loss_changes_nothing_and_stops_the_run_if_it_persists(
    scene, tmp_path, marching
):
    before = {}

    def spoil(module):
        before.update({k: v.detach().clone() for k, v in module.model.network.named_parameters()})
        module.model._white = torch.tensor(torch.nan)

    settings = [f"nerf.marching={marching}", "model.background=white", "trainer.max_steps=200"]
    with pytest.raises(SplatlabError, match="keeps being non-finite, at step 53"):
        run(scene, tmp_path, *settings, callbacks=[runs.At(3, spoil)])
    saved = runs.saved(tmp_path)["model"]["network"]
    assert all(saved[name].equal(value) for name, value in before.items())
    assert runs.resume(tmp_path, "trainer.max_steps=62")["skipped_steps"] == 57


def test_workers_end_with_the_run(scene, tmp_path):
    others = set(multiprocessing.active_children())
    workers = []
    count = runs.At(2, lambda _: workers.extend(set(multiprocessing.active_children()) - others))
    settings = ["data.rays.source=generated", "data.rays.workers=2", "trainer.max_steps=32"]
    run(scene, tmp_path, *settings, callbacks=[count])
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["nerf.occupancy.step=0"], "nerf.occupancy.step must be from 0.0001 to 1, not 0"),
        (["nerf.adam.lr=inf"], "nerf.adam.lr must be 0 or more, not inf"),
        (["nerf.proposal.samples=[8,8]"], "one entry for every round"),
        (["data.rays.workers=-1"], "data.rays.workers must be from 0 to 16"),
        (["model.init_ply=a.ply"], "model.init_ply is for splats"),
        (["kernels.hash_grid=cuda"], "kernels.hash_grid=cuda needs a CUDA GPU"),
        (["nerf.mask_weight=1"], "needs photos with alpha"),
        (["model=splat", "data.more_paths=[b]"], "data.more_paths needs model=nerf"),
        (["data.more_paths=[nowhere]"], "nowhere"),
    ],
)
def test_bad_settings_are_named_and_leave_no_folder(scene, tmp_path, overrides, message):
    with pytest.raises(SplatlabError, match=message):
        run(scene, tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()


def test_each_model_has_its_recipe_and_names_the_settings_that_it_ignores(caplog):
    assert compose(["model=nerf", "data.path=a", "nerf.near=0.2"]).recipe == "ngp"
    assert not caplog.messages
    compose(["model=nerf", "strategy=mcmc", "data.grid=2", "model.grids.lr=0.1"])
    assert caplog.messages == ["model=nerf does not use strategy, data.grid."]


def test_the_sweep_of_models_trains_both(scene, tmp_path):
    arguments = runs.arguments(scene, tmp_path, *TINY[1:])
    assert main(["train", "-m", "+sweeps=models", "seed=0", *arguments]) == 0
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/metrics.json"))]
    assert [result["num_gaussians"] for result in results] == [12, None]
