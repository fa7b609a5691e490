import os
import select
import signal
import socket

import pytest
import wandb

from splatlab.errors import Stopped
from splatlab.run import wandb_tracker
from tests.run.runs import exit_code, history, resume, run, signal_at, start, wandb_runs

WANDB = ["logger=wandb", "trainer.log_every=2", "trainer.val_check_interval=2"]


def test_the_offline_file_holds_the_run(scene, tmp_path, capfd):
    metrics = run(scene, tmp_path, *WANDB, "data.grid=2")
    (logged,) = wandb_runs(tmp_path)
    assert (logged["exit_code"], wandb.run) == (0, None)
    assert logged["config"]["data"]["grid"] == 2
    assert logged["summary"]["psnr"] == metrics["psnr"]
    names = ["train/loss", "train/l1", "train/ssim", "val/psnr", "val/ssim", "step_ms"]
    for name in [*names, "num_gaussians", "pixels_seen"]:
        curve = [
            (row["trainer/global_step"], row[name]) for row in logged["history"] if name in row
        ]
        assert curve == history(tmp_path, name) != []
    shown = [row["renders.filenames"] for row in logged["history"] if "renders.filenames" in row]
    assert len(shown) == 2 and list(tmp_path.glob(f"wandb/offline-run-*/files/{shown[0][0]}"))
    assert capfd.readouterr().err == ""


def test_a_resumed_run_keeps_its_wandb_id(scene, tmp_path):
    with pytest.raises(Stopped):
        run(scene, tmp_path, *WANDB, callbacks=[signal_at(1, signal.SIGTERM)])
    assert wandb.run is None
    resume(tmp_path)
    first, second = wandb_runs(tmp_path)
    assert first["id"] == second["id"]
    assert (first["exit_code"], second["exit_code"]) == (1, 0)


@pytest.mark.parametrize(("owner", "name"), [(wandb, "init"), (wandb.Run, "log")])
def test_a_wandb_failure_does_not_end_the_run(scene, tmp_path, monkeypatch, caplog, owner, name):
    def fail(*_, **__):
        raise wandb.Error("out of order")

    monkeypatch.setattr(owner, name, fail)
    assert run(scene, tmp_path, *WANDB)["steps"] == 4
    assert caplog.text.count("out of order") == 1
    assert wandb.run is None


def run_against(scene, out, port, key):
    """As a user who has chosen no mode, and whose server is our socket."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.chdir(out.parent)
    os.environ.update(HOME=str(out.parent), NETRC=str(out.parent / "netrc"), no_proxy="127.0.0.1")
    os.environ.update(WANDB_BASE_URL=f"http://127.0.0.1:{port}", **key)
    wandb_tracker._CONNECT_SECONDS = 1.0
    run(scene, out, *WANDB)
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    wandb.teardown()


@pytest.mark.parametrize("logged_in", [False, True])
def test_only_a_login_goes_online_and_a_silent_server_means_offline(scene, tmp_path, logged_in):
    key = {"WANDB_API_KEY": "0" * 40} if logged_in else {}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert exit_code(start(run_against, scene, tmp_path / "out", port, key)) == 0
        assert bool(select.select([server], [], [], 0)[0]) == logged_in
    assert [logged["summary"]["steps"] for logged in wandb_runs(tmp_path / "out")] == [4]
