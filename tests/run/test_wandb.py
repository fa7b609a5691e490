import json
import os
import select
import signal
import socket
import sys

import numpy as np
import pytest
import wandb
import yaml
from PIL import Image
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.wandb_agent import Agent

from splatlab.cli import main
from splatlab.config.loader import compose
from splatlab.errors import Stopped
from splatlab.files import resource_dir
from splatlab.run import wandb_session
from splatlab.run.loggers import WandbLogger
from splatlab.run_folder import RunFolder
from tests.run.runs import (
    QUICK,
    arguments,
    exit_code,
    history,
    resume,
    run,
    signal_at,
    start,
    wandb_records,
    wandb_runs,
)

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
        assert dict(curve) == dict(history(tmp_path, name)) != {}
    shown = [row["renders.filenames"] for row in logged["history"] if "renders.filenames" in row]
    assert len(shown) == 2 and list(tmp_path.glob(f"wandb/offline-run-*/files/{shown[0][0]}"))
    assert capfd.readouterr().err == ""


def test_renders_of_several_sizes_share_a_panel(scene, tmp_path, caplog):
    logger = WandbLogger(compose(arguments(scene, tmp_path, *WANDB)), RunFolder(tmp_path))
    images = {"wide": np.ones((4, 8, 3), "uint8"), "tall": np.ones((6, 2, 3), "uint8")}
    logger.log_renders(images, 1)
    logger.close({})
    files = tmp_path.glob("wandb/offline-run-*/files/media/images/renders*.png")
    assert [Image.open(file).size for file in files] == [(8, 6), (8, 6)]
    assert "sizes do not match" not in caplog.text


def test_curves_share_the_pixel_axis_and_results_are_kept(scene, tmp_path):
    run(scene, tmp_path, *WANDB, "logger.ply=true")
    (file,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    records = list(wandb_records(file))
    axes = {record.metric.glob_name: record.metric.step_metric for record in records}
    assert axes["*"] == "pixels_seen"
    artifacts = {record.artifact.type: record.artifact.manifest.contents for record in records}
    (ply,) = artifacts["splats"]
    assert (ply.path, ply.size) == ("splats.ply", (tmp_path / "splats.ply").stat().st_size)
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/render_table*.json")
    ((photo, step, _),) = json.loads(table.read_text())["data"]
    assert (photo, step) == ("a.png", 4)


def test_an_agents_command_trains_under_the_agents_id(scene, tmp_path):
    search = yaml.safe_load((resource_dir("sweeps") / "wandb/agent.yaml").read_text())
    chosen = {key: {"value": values["min"]} for key, values in search["parameters"].items()}
    *fixed, macro = (
        Agent.SWEEP_COMMAND_ENV_VAR_REGEX.sub(str(scene), c) for c in search["command"]
    )
    filled = create_sweep_command_args({"args": chosen})[macro.strip("${}")]
    argv = [*fixed[1:], *filled, *QUICK, "logger=wandb", f"out={tmp_path}"]
    assert exit_code(start(as_agent, argv)) == 0
    (logged,) = wandb_runs(tmp_path)
    assert logged["id"] == "assigned" and search["metric"]["name"] in logged["summary"]
    assert logged["config"]["model"]["lr"]["means"] == chosen["model.lr.means"]["value"]
    assert logged["config"]["data"]["val_every"] > 0


def as_agent(argv):
    os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="assigned", WANDB_MODE="offline")
    code = main(argv)
    wandb.teardown()
    sys.exit(code)


def test_a_resumed_run_keeps_its_wandb_id(scene, tmp_path):
    with pytest.raises(Stopped):
        run(scene, tmp_path, *WANDB, callbacks=[signal_at(1, signal.SIGTERM)])
    assert wandb.run is None
    resume(tmp_path)
    first, second = wandb_runs(tmp_path)
    assert first["id"] == second["id"]
    assert second["resume"]  # or `wandb sync` would start again at step 0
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
    wandb_session._CONNECT_SECONDS = 1.0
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
