import signal
import time

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from splatlab.checkpoint import Checkpoint
from splatlab.cli import main
from splatlab.config.loader import compose
from splatlab.errors import SplatlabError, Stopped
from splatlab.losses import ImageLoss
from splatlab.models.splat import module as splat_module
from splatlab.ops import kernel
from splatlab.run.train import train
from splatlab.splats.seeding import seed_gaussians
from tests.data.captures import noise, save, write_colmap, write_transforms
from tests.run.runs import QUICK, At, arguments, history, metrics_of, run, saved, signal_at

TINY_DEMO = ["data.demo.views=9", "data.demo.size=24", "strategy.max_gaussians=200", "logger=csv"]


class NanOn(ImageLoss):
    """Not finite on the photo `noise(seed)`, for its first `times` visits."""

    names = ("poison",)

    def __init__(self, seed, times):
        self.photo, self.times = torch.from_numpy(noise(seed)), times

    def pixel_terms(self, rendering, target):
        hit = self.times > 0 and torch.equal(target.photo.rgb, self.photo)
        self.times -= hit
        return [rendering.alpha * (torch.nan if hit else 0)]


class Opaque:
    def __call__(self, gaussians):
        return -gaussians.logit_opacities.sum()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_demo_trains_into_a_dated_folder(empty_cwd, capfd):
    overrides = ["trainer.max_steps=8", "trainer.nominal_steps=null", "trainer.accelerator=cpu"]
    assert main(["train", *TINY_DEMO, *overrides, "data.grid=2"]) == 0
    (out,) = empty_cwd.glob("outputs/*/*")
    assert [path.name for path in empty_cwd.iterdir()] == ["outputs"]
    assert files_in(out) - {".lock", ".splatlab-files"} == {
        *("config.yaml", "metrics.json", "metrics.csv", "splats.ply", "checkpoints/last.ckpt"),
        *("renders/0000.png", "renders/0008.png", "seams/2.png", "seams/3.png", "provenance.json"),
        "seams/worst.jpg",
    }
    metrics = metrics_of(out)
    assert metrics["psnr"] > metrics["initial_psnr"] > 0
    assert metrics["train_seconds"] > 0
    expected = {"steps": 8, "train_views": 7, "test_views": 2, "grid": 2, "device": "cpu"}
    expected |= {"peak_gpu_bytes": None, "num_gaussians": 200, "pixels_seen": 8 * 24 * 24}
    assert {key: metrics[key] for key in expected} == expected
    assert metrics["kernels"]["step"] == "stock"

    printed = capfd.readouterr()
    assert "7 train, 2 held out" in printed.out and "2×2 tiles" in printed.out
    assert printed.out.endswith(f"splatlab view {out}\n")
    assert printed.err == ""  # no bar without a terminal, and no tips


def test_renders_show_the_photo_beside_what_was_scored(scene, tmp_path):
    metrics = run(scene, tmp_path, "data.grid=2")
    photo, render = np.split(np.array(Image.open(tmp_path / "renders/a.png")), 2, axis=1)
    np.testing.assert_array_equal(photo, noise(0))
    error = np.mean((photo / 255 - render / 255) ** 2)
    assert -10 * np.log10(error) == pytest.approx(metrics["psnr"], abs=0.01)


def test_odd_paths_survive_and_the_scene_is_left_alone(tmp_path):
    scene = write_colmap(tmp_path / "ma scène ${a} (1)")
    before, out = files_in(scene), tmp_path / "ré ${b}, 2"
    assert main(["train", *arguments(scene, out)]) == 0
    config = OmegaConf.load(out / "config.yaml")
    assert (config.data.path, config.out) == (str(scene), str(out))
    assert main(["train", f"resume={out}", "trainer.max_steps=5"]) == 0
    assert metrics_of(out)["steps"] == 5
    assert files_in(scene) == before


@pytest.mark.parametrize("path", [".", "sparse/0", "transforms.json"])
def test_no_folder_is_made_inside_the_scene_unasked(path, tmp_path, monkeypatch, capsys):
    write_transforms(write_colmap(tmp_path))
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.iterdir())
    for argv in ([f"data.path={path}"], ["-m", f"data.path=null,{path}"]):
        assert main(["train", *QUICK, *argv]) == 1
        assert "inside the scene's" in capsys.readouterr().err
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("kernels=fused", "needs a CUDA GPU"),
        ("data.grid=9", "The largest grid is 2"),
        ("data.depths=true", "no depth map"),
        ("model.init_ply=none.ply", "none.ply"),
        ("+model.losses.x._target_=no.such.Loss", "model.losses.x"),
        ("+model.losses.x._target_=builtins.dict", "must be of the class ImageLoss"),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing(scene, tmp_path, override, message):
    with pytest.raises(SplatlabError, match=message):
        run(scene, tmp_path / "out", override)
    assert not list(tmp_path.iterdir())


def test_no_steps_and_no_held_out_photos(scene, tmp_path):
    corrections = ["model.bilagrid=true", "model.pose_opt=true"]
    metrics = run(scene, tmp_path, "trainer.max_steps=0", "data.test_every=0", *corrections)
    assert metrics == metrics_of(tmp_path)
    assert (metrics["steps"], metrics["train_seconds"], metrics["train_views"]) == (0, 0, 4)
    assert metrics["psnr"] is metrics["ssim"] is metrics["psnr_color_corrected"] is None
    assert (tmp_path / "splats.ply").exists()


def test_a_benchmark_brings_its_own_splats_and_callbacks(scene, tmp_path):
    points = np.random.default_rng(0).normal(size=(33, 3)).astype(np.float32) / 10
    first = seed_gaussians(points, np.zeros((33, 3), np.uint8), 3, 0.1, 1.0, 0)
    seen = []
    extra = [At(2, lambda module: seen.append(module.model.state.count))]
    metrics = run(scene, tmp_path, "trainer.save=false", gaussians=first, callbacks=extra)
    assert seen == [33] == [metrics["num_gaussians"]]
    assert files_in(tmp_path) - {".lock", ".splatlab-files"} == {
        *("config.yaml", "metrics.json", "metrics.csv", "provenance.json"),
        *("seams/2.png", "seams/3.png", "seams/worst.jpg"),
    }


def test_logging_and_validation_follow_their_intervals(scene, tmp_path):
    intervals = ["trainer.log_every=4", "trainer.val_check_interval=3"]
    metrics = run(scene, tmp_path, "trainer.max_steps=9", *intervals)
    assert [step for step, _ in history(tmp_path, "train/loss")] == [4, 8, 9]
    assert [step for step, _ in history(tmp_path, "val/psnr")] == [3, 6, 9]
    assert history(tmp_path, "val/psnr")[-1][1] == metrics["psnr"]


def test_pose_fitted_scores_can_be_left_out(scene, tmp_path, brief_pose_fits):
    for wanted in (True, False):
        settings = ["model.pose_opt=true", f"trainer.pose_fitted_scores={wanted}"]
        assert ("psnr_pose_fitted" in run(scene, tmp_path / str(wanted), *settings)) == wanted


def test_train_seconds_counts_the_steps_alone(scene, tmp_path, monkeypatch):
    """Each kind of work moves a false clock by its own power of ten."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, work):
        def slowed(*arguments, **options):
            clock[0] += seconds
            return work(*arguments, **options)

        return slowed

    def compile_kernel(_):
        clock[0] += 10_000
        monkeypatch.setattr(kernel, "_compile_seconds", kernel.compile_seconds() + 10_000)

    for owner, name, seconds in [
        (splat_module.SplatModel, "update", 1),
        (splat_module, "evaluate_view", 100),
        (Checkpoint, "write", 1000),
    ]:
        monkeypatch.setattr(owner, name, taking(seconds, getattr(owner, name)))
    often = ["trainer.val_check_interval=2", "trainer.checkpoint_every=1"]
    metrics = run(scene, tmp_path, *often, callbacks=[At(3, compile_kernel)])
    assert clock[0] == 4 + 300 + 4000 + 10_000  # the worst view is rendered once more
    assert metrics["train_seconds"] == pytest.approx(4)
    resumed = train(compose([f"resume={tmp_path}", "trainer.max_steps=7"]))
    assert resumed["train_seconds"] == pytest.approx(7)


def test_extra_losses_take_part(scene, tmp_path):
    run(scene, tmp_path, f"+model.losses.opaque._target_={__name__}.Opaque")
    opacities = saved(tmp_path)["model"]["splats"]["params.logit_opacities"]
    start = torch.tensor(compose(["recipe=demo"]).strategy.init_opacity).logit()
    assert (opacities > start).all()
    assert history(tmp_path, "train/regularizers")[0][1] > 0


def test_a_passing_nan_is_skipped_and_counted(scene, tmp_path, caplog):
    loss = f"+model.losses.x={{_target_:{__name__}.NanOn,seed:2,times:2}}"
    assert run(scene, tmp_path, loss, "trainer.max_steps=12")["skipped_steps"] == 2
    assert caplog.text.count("no finite loss on c.png") == 1
    assert np.isfinite(history(tmp_path, "train/loss")[0][1])


def test_a_persistent_nan_stops_the_run_and_names_the_photo(scene, tmp_path):
    loss = f"+model.losses.x={{_target_:{__name__}.NanOn,seed:2,times:99}}"
    with pytest.raises(SplatlabError, match=r"keeps being non-finite.* on c\.png\."):
        run(scene, tmp_path, loss, "trainer.max_steps=100", "trainer.log_every=5")
    model = saved(tmp_path)["model"]
    assert model["steps_done"] == 10
    assert all(values.isfinite().all() for values in model["splats"].values())
    assert not (tmp_path / "metrics.json").exists()


def test_a_run_is_replaced_only_on_request(scene, tmp_path, capsys):
    run(scene, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SplatlabError, match="already holds a run"):
        run(scene, tmp_path, "trainer.max_steps=1")
    assert main(["train", "-m", *arguments(scene, tmp_path), "seed=0,1"]) == 1
    assert "holds a single run" in capsys.readouterr().err
    with pytest.raises(SplatlabError, match="holds splats alone"):
        compose([f"resume={tmp_path / 'splats.ply'}"])
    assert metrics_of(tmp_path)["steps"] == 4
    assert run(scene, tmp_path, "trainer.max_steps=1", "overwrite=true")["steps"] == 1
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("name", ["renders/0001.png", "config.yaml", "splats.ply"])
def test_overwrite_spares_what_no_run_wrote(scene, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("trainer: mine")
    with pytest.raises(SplatlabError, match="is not a run's folder"):
        run(scene, tmp_path, "overwrite=true")
    assert (tmp_path / name).read_text() == "trainer: mine"


def test_overwrite_spares_the_ply_that_the_run_starts_from(scene, tmp_path):
    run(scene, tmp_path)
    with pytest.raises(SplatlabError, match="from which it starts"):
        run(scene, tmp_path, "overwrite=true", f"model.init_ply={tmp_path / 'splats.ply'}")
    assert (tmp_path / "splats.ply").exists()


def test_a_long_run_that_falls_back_to_the_cpu_says_so(scene, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for accelerator in ("cpu", "auto"):
        overrides = ["trainer.max_steps=5000", f"trainer.accelerator={accelerator}"]
        with pytest.raises(Stopped):
            run(scene, tmp_path / accelerator, *overrides, callbacks=[signal_at(1, signal.SIGINT)])
        assert ("torch finds no GPU" in caplog.text) == (accelerator == "auto")


def test_depth_maps_that_no_loss_uses_are_pointed_out(tmp_path, caplog):
    scene = write_colmap(tmp_path / "scene")
    save(scene / "depth/b.png", np.full((32, 48), 3000, np.uint16))
    run(scene, tmp_path / "used", "data.depths=true", "model.depth_weight=0.1")
    assert "No loss uses" not in caplog.text and history(tmp_path / "used", "train/depth")[0][1] > 0
    run(scene, tmp_path / "unused", "data.depths=true")
    assert "No loss uses the depth maps" in caplog.text


def test_a_cluster_around_the_run_changes_nothing(scene, tmp_path, monkeypatch):
    slurm = {"NTASKS": "4", "PROCID": "2", "LOCALID": "2", "NODEID": "0", "JOB_NAME": "j"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert run(scene, tmp_path)["steps"] == 4
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.gpu
def test_each_gpu_run_has_its_own_peak_and_frees_its_memory(scene, tmp_path):
    on_gpu = ["trainer.accelerator=gpu", "model.bilagrid=true", "model.pose_opt=true"]
    large = run(scene, tmp_path / "large", *on_gpu, "strategy.max_gaussians=1000000")
    held = torch.cuda.memory_allocated()
    small = run(scene, tmp_path / "small", *on_gpu, "trainer.val_check_interval=2")
    assert large["kernels"]["step"] == "fused"
    assert large["peak_gpu_bytes"] - small["peak_gpu_bytes"] > 600e6
    assert large["peak_gpu_bytes"] - held > 600e6
    peaks = [small[f"peak_{kind}gpu_bytes"] for kind in ("", "reserved_", "driver_")]
    assert peaks == sorted(peaks)
    for steps, override in enumerate(["kernels=stock", "trainer.accelerator=cpu"], 5):
        config = compose([f"resume={tmp_path / 'small'}", override, f"trainer.max_steps={steps}"])
        assert train(config)["psnr"] == pytest.approx(small["psnr"], abs=0.5)
