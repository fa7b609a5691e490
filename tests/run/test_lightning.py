"""Lightning's own callbacks, loggers and Trainer, in a run and outside one."""

import signal
import sys

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import splatlab
from splatlab.errors import SplatlabError, Stopped
from splatlab.run.evaluate import evaluate
from splatlab.training import run_module
from tests.run.runs import (
    EVENTFUL,
    QUICK,
    assert_same_model,
    history,
    resume,
    run,
    saved,
    signal_at,
    wandb_run,
)
from tests.run.test_nerf import TINY

OFTEN = [*EVENTFUL, "trainer.log_every=2", "trainer.val_check_interval=3"]
QUIET_WANDB = {"x_disable_stats": True, "x_disable_meta": True, "console": "off"}


def callback(name, kind, options=""):
    return f"+callbacks.{name}={{_target_:lightning.pytorch.callbacks.{kind}{options}}}"


IMPATIENT = callback("stop", "EarlyStopping", ",monitor:val/psnr,mode:max,min_delta:99,patience:2")


class Watch(Callback):
    def __init__(self):
        self.steps, self.losses, self.scores = [], {}, {}

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(trainer.global_step)
        self.log("mine", float(trainer.global_step))
        if trainer.global_step % 2 == 0:
            self.losses[trainer.global_step] = trainer.callback_metrics["train/loss"].item()

    def on_validation_end(self, trainer, module):
        self.scores[trainer.global_step] = trainer.callback_metrics["val/psnr"].item()


@pytest.fixture(scope="module")
def unbroken(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(scene, out, *OFTEN)
    return out


def module_of(scene, *overrides, kind=splatlab.SplatModule):
    return kind.from_config(splatlab.compose([*QUICK, f"data.path={scene}", *overrides]))


def trainer_with(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", **quiet | options)


def assert_trained_as(module, out):
    torch.testing.assert_close(module.model.state_dict(), saved(out)["model"], rtol=0, atol=0)


def test_callbacks_see_the_step_and_the_metrics_and_can_log(scene, unbroken, tmp_path):
    watch, rates = Watch(), callback("rates", "LearningRateMonitor")
    with pytest.raises(Stopped):
        run(scene, tmp_path, *OFTEN, rates, callbacks=[watch, signal_at(3, signal.SIGTERM)])
    resume(tmp_path, callbacks=[watch])
    assert_same_model(tmp_path, unbroken)
    assert watch.steps == list(range(1, 13))
    assert list(watch.losses.items()) == history(tmp_path, "train/loss")
    assert list(watch.scores.items()) == history(unbroken, "val/psnr")[:-1]
    assert [value for _, value in history(tmp_path, "mine")] == [2, 4, 6, 8, 10, 12]
    means = [value for _, value in history(tmp_path, "lr-ModelOptimizer/means")]
    assert len(set(means)) >= 6 and means == sorted(means, reverse=True)


def test_early_stopping_finishes_the_run_and_keeps_its_patience_over_a_resume(scene, tmp_path):
    assert run(scene, tmp_path / "whole", *OFTEN, IMPATIENT)["steps"] == 9
    assert (tmp_path / "whole/splats.ply").exists()
    with pytest.raises(Stopped):
        run(scene, tmp_path / "parts", *OFTEN, IMPATIENT, callbacks=[signal_at(7, signal.SIGTERM)])
    assert resume(tmp_path / "parts")["steps"] == 9
    assert_same_model(tmp_path / "parts", tmp_path / "whole")


def test_model_checkpoint_keeps_the_best_which_every_command_opens(scene, unbroken, tmp_path):
    out = tmp_path / "run"
    run(scene, out, *OFTEN, callback("worst", "ModelCheckpoint", ",monitor:val/psnr,mode:min"))
    step, psnr = min(history(out, "val/psnr"), key=lambda row: row[1])
    (file,) = out.glob("checkpoints/epoch*.ckpt")
    assert file.name.endswith(f"step={step}.ckpt") and step < 12
    assert evaluate(file)["mean"]["psnr"] == pytest.approx(psnr)
    assert splatlab.SplatModule.load_from_checkpoint(file).model.steps_done == step
    resume(file, f"out={tmp_path / 'fork'}", "callbacks.worst=null")
    assert_same_model(tmp_path / "fork", unbroken)


def test_model_checkpoint_may_also_save_the_last(scene, unbroken, tmp_path):
    every = callback(
        "all", "ModelCheckpoint", ",every_n_train_steps:5,save_top_k:-1,save_last:true"
    )
    run(scene, tmp_path, *OFTEN, every)
    assert len(list(tmp_path.glob("checkpoints/epoch*.ckpt"))) == 2
    assert_same_model(tmp_path, unbroken)


def test_callbacks_may_draw_the_bar_and_are_told_the_folder(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = callback("keep", "ModelCheckpoint", ",dirpath:'${hydra:runtime.output_dir}/kept'")
    lines = [*QUICK, f"data.path={scene}", kept, callback("bar", "TQDMProgressBar")]
    first = splatlab.train(*lines).folder
    splatlab.train(f"repeat={first}", "out=again")
    assert {file.parents[1] for file in tmp_path.rglob("kept/*.ckpt")} == {
        first,
        tmp_path / "again",
    }
    with pytest.raises(SplatlabError, match="only callbacks"):
        splatlab.compose(["out=${hydra:runtime.output_dir}/run"])


def test_tensorboard_gets_the_curves_and_renders_once(scene, tmp_path):
    often = [*OFTEN, "logger=tensorboard"]
    with pytest.raises(Stopped):
        run(scene, tmp_path, *often, callbacks=[signal_at(4, signal.SIGTERM)])
    resume(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("train/loss", "val/psnr"):
        steps, values = zip(*history(tmp_path, name), strict=True)
        assert tuple(event.step for event in events.Scalars(name)) == steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx(values)
    assert events.Images("renders/a.png")[-1].step == 12


def test_tensorboard_is_asked_for_before_the_run_starts(scene, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(SplatlabError, match="pip install"):
        run(scene, tmp_path / "run", "logger=tensorboard")
    assert not (tmp_path / "run").exists()


def test_an_own_trainer_stops_at_its_step_and_resumes_exactly(scene, unbroken):
    first, trainer = module_of(scene, *OFTEN), trainer_with(max_steps=3)
    trainer.fit(first, first.data)
    assert trainer.global_step == first.model.steps_done == 3
    trainer.save_checkpoint("three.ckpt")

    trainer = trainer_with(max_steps=7, limit_train_batches=3)  # over several epochs
    second = module_of(scene, *OFTEN)
    trainer.fit(second, second.data, ckpt_path="three.ckpt")
    assert trainer.global_step == 7
    trainer.save_checkpoint("seven.ckpt")

    third = splatlab.SplatModule.load_from_checkpoint("seven.ckpt", map_location="cpu")
    trainer = trainer_with()  # without a limit, the config's own holds
    trainer.fit(third, third.data)
    assert trainer.global_step == 12
    assert_trained_as(third, unbroken)


def test_an_own_trainer_validates_and_continues_a_run(scene, unbroken):
    module = splatlab.SplatModule.load_from_checkpoint(unbroken)
    assert_trained_as(module, unbroken)
    (scores,) = trainer_with().validate(module, module.data, verbose=False)
    assert scores["val/psnr"] == pytest.approx(history(unbroken, "val/psnr")[-1][1])

    longer, trainer = module_of(scene, *OFTEN, "trainer.max_steps=14"), trainer_with()
    trainer.fit(longer, longer.data, ckpt_path=unbroken / "checkpoints/last.ckpt")
    assert (trainer.global_step, longer.model.steps_done) == (14, 14)


def test_an_own_trainer_needs_the_modules_own_data(scene):
    with pytest.raises(SplatlabError, match=r"trainer.fit\(module, module.data\)"):
        trainer_with().fit(module_of(scene))


def test_a_subclass_logs_to_lightnings_wandb_logger(scene, tmp_path):
    class Counting(splatlab.SplatModule):
        def training_step(self, batch, batch_index):
            super().training_step(batch, batch_index)
            self.log("splats", self.gaussians().rows)

    module = module_of(scene, kind=Counting)
    logger = loggers.WandbLogger(save_dir=tmp_path, offline=True, settings=QUIET_WANDB)
    trainer_with(logger=logger, log_every_n_steps=2).fit(module, module.data)
    logger.experiment.finish()
    rows = wandb_run(next(tmp_path.rglob("run-*.wandb")))["history"]
    assert [row["splats"] for row in rows if "splats" in row] == [12, 12]
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == [2, 4]


def test_a_nerf_trains_in_an_own_trainer(scene):
    module = module_of(scene, *TINY, "trainer.max_steps=8", kind=splatlab.NerfModule)
    best = ModelCheckpoint(".", monitor="val/psnr", mode="max")
    stop = EarlyStopping("val/psnr", min_delta=99, patience=1)
    trainer = trainer_with(callbacks=[best, stop], enable_checkpointing=True, val_check_interval=2)
    trainer.fit(module, module.data)
    assert trainer.global_step == 4
    again = splatlab.NerfModule.load_from_checkpoint(best.best_model_path)
    (scores,) = trainer_with().validate(again, again.data, verbose=False)
    assert scores["val/psnr"] == pytest.approx(best.best_model_score.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_steps": 5}, "trainer.max_steps=5"), ({"precision": "bf16-mixed"}, "32-true")],
)
def test_a_trainer_that_does_not_suit_is_refused(scene, options, message):
    module = module_of(scene)
    with pytest.raises(SplatlabError, match=message):
        trainer_with(**options).fit(module, module.data)


def test_a_run_that_no_callback_watches_takes_its_steps_in_bursts(scene, tmp_path, monkeypatch):
    class Seldom(Callback):
        step_interval = 5

        def on_train_batch_end(self, trainer, *_):
            seen.append(trainer.global_step)

    seen = []
    monkeypatch.setattr(run_module, "_LONGEST_BURST_SECONDS", 600)
    intervals = ["trainer.max_steps=9", "trainer.log_every=4", "trainer.val_check_interval=7"]
    run(scene, tmp_path, *intervals, callbacks=[Seldom()])
    assert seen == [4, 5, 7, 8, 9]
    assert [step for step, _ in history(tmp_path, "val/psnr")] == [7, 9]
