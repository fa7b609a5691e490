"""How ranks start, stop, fail and resume."""

import itertools
import json
import os
import signal
import subprocess
import sys
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path

import psutil
import pytest
import torch

from splatlab.cli import main
from splatlab.data import parallel
from splatlab.distributed import process_group
from splatlab.distributed.cluster import find_rank
from splatlab.errors import SplatlabError
from splatlab.models.splat.data_module import TileDataModule
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.sharded_module import ShardedModule
from splatlab.run.console import muted
from tests.run.ranks import free_ports, meeting_at, on_two_nodes
from tests.run.runs import (
    EVENTFUL,
    At,
    arguments,
    assert_same_model,
    command,
    exit_code,
    metrics_of,
    resume,
    run,
    saved,
    start,
)
from tests.sweep.launched import first_steps
from tests.waiting import until

TILED = [*EVENTFUL, "data.grid=2", "trainer.log_every=2"]
SAVING = ["trainer.checkpoint_every=4"]
NODES = [*TILED, "trainer.num_nodes=2"]


@pytest.fixture(scope="module")
def unbroken(scene, tmp_path_factory):
    """On two nodes of one rank."""
    folder = tmp_path_factory.mktemp("nodes")
    codes, (first, second) = on_two_nodes(folder, arguments(scene, "run", *NODES, "logger=wandb"))
    assert codes == [0, 0], first + second
    return folder / "0/run"


def ranks_started_here():
    children = psutil.Process().children()
    return [
        c for c in children if c.status() != "zombie" and "splatlab.run.rank_main" in c.cmdline()
    ]


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def after_step(step, action):
    finish = SplatModel.finish_step

    def finish_and_act(self, *arguments):
        finish(self, *arguments)
        if self.steps_done == step:
            action(self)

    SplatModel.finish_step = finish_and_act


def send(number, _):
    os.kill(os.getpid(), number)


def test_one_rank_writes_and_logs(unbroken):
    nodes = unbroken.parents[1]
    said = (nodes / "0.out").read_text()
    assert said.startswith("Waiting for all 2 ranks to meet at 127.0.0.1:")
    assert "2 ranks exchanged" in said
    assert len(list(unbroken.glob("wandb/offline-run-*"))) == 1
    assert not (nodes / "1.out").read_text() and not list((nodes / "1").iterdir())


def test_only_the_first_rank_draws_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(parallel, "_bar", partial(parallel._bar, delay=0))
    parallel.map_photos(abs, [-1], "first")
    with muted():
        assert parallel.map_photos(abs, [-1], "second") == [1]
    drawn = capsys.readouterr().err
    assert "first" in drawn and "second" not in drawn


@pytest.mark.slow
def test_torchrun(scene, unbroken, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    script = [Path(__file__).parents[2] / "train.py", *arguments(scene, tmp_path, *TILED)]
    subprocess.run([*torchrun, *script, "trainer.devices=2"], check=True, timeout=300)
    assert_same_model(tmp_path, unbroken)


@pytest.mark.slow
def test_each_job_of_a_sweep_starts_its_ranks(scene, unbroken, tmp_path):
    assert main(["train", "-m", *arguments(scene, tmp_path, *TILED), "trainer.devices=2,1"]) == 0
    assert_same_model(tmp_path / "0", unbroken)
    assert [metrics_of(tmp_path / job).get("ranks") for job in "01"] == [2, None]
    assert not ranks_started_here()


def test_eval_takes_several_ranks_only_if_asked(unbroken, tmp_path):
    def score(rank, port):
        variables = meeting_at(port) | {"NODE_RANK": "0", "LOCAL_RANK": str(rank)}
        argv = ["eval", str(unbroken), "trainer.devices=2", f"--out={tmp_path / 'two.json'}"]
        return start(command_with, variables, argv)

    (port,) = free_ports(1)
    assert [exit_code(rank) for rank in [score(0, port), score(1, port)]] == [0, 0]
    assert main(["eval", str(unbroken), f"--out={tmp_path / 'one.json'}"]) == 0
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    assert two["mean"] == pytest.approx(one["mean"], abs=1e-4)


def command_with(variables, argv):
    os.environ.update(variables)
    command(argv)


def under_srun(rank):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "garden"}
    return job | {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank), "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({"SLURM_JOB_NAME": "interactive", "SLURM_STEP_NUM_TASKS": "2"}, 0),  # srun, in salloc
        ({"ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "2"}, 0),  # srun, in a batch script
        ({"ENVIRONMENT": "BATCH"}, 1),  # the script itself
        ({"SLURM_JOB_NAME": "interactive"}, 1),  # salloc's shell
    ],
)
def test_under_slurm_only_a_lone_task_starts_other_ranks(monkeypatch, variables, workers):
    for name, value in (under_srun(0) | meeting_at(1) | variables).items():
        monkeypatch.setenv(name, value)
    assert find_rank(2, 1).workers == workers


def test_a_signal_to_one_rank_stops_all_and_only_the_first_needs_the_run(scene, unbroken, tmp_path):
    terminated = partial(after_step, 6, partial(send, signal.SIGTERM))
    codes, outputs = on_two_nodes(tmp_path, arguments(scene, "run", *NODES), second=terminated)
    assert codes == [143, 143] and "Stopped by SIGTERM at step 6. Go on" in outputs[0]
    codes, _ = on_two_nodes(tmp_path, ["resume=run", "trainer.num_nodes=2"], variables=under_srun)
    assert codes == [0, 0] and first_steps(tmp_path / "0/run") == [0, 6]
    assert_same_model(tmp_path / "0/run", unbroken)


def test_a_dead_rank_ends_the_run_which_resumes_on_one_device(scene, unbroken, tmp_path):
    warn = At(2, lambda _: ranks_started_here()[0].send_signal(signal.SIGUSR2))  # as Slurm may
    hosts = set()
    look = At(3, lambda _: hosts.update(listening([psutil.Process(), *ranks_started_here()])))
    kill = At(6, lambda _: ranks_started_here()[0].kill())
    with pytest.raises(SplatlabError, match="Rank 1 was ended by SIGKILL"):
        run(scene, tmp_path, *TILED, *SAVING, "trainer.devices=2", callbacks=[warn, look, kill])
    assert hosts == {"127.0.0.1"} and not torch.distributed.is_initialized()
    assert saved(tmp_path)["model"]["steps_done"] == 4 and not ranks_started_here()
    metrics = resume(tmp_path, "trainer.devices=1")
    assert metrics["psnr"] == pytest.approx(metrics_of(unbroken)["psnr"], abs=0.01)


def test_killing_the_first_rank_leaves_no_orphan_even_before_they_meet(scene, tmp_path):
    first = start(run, scene, tmp_path, "trainer.devices=2")
    (child,) = until(psutil.Process(first.pid).children, "the second rank")
    first.kill()
    assert exit_code(first) == -signal.SIGKILL

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, "its end")


def impatient():
    process_group._SILENCE = timedelta(seconds=3)


def test_the_first_rank_gives_up_on_a_silent_node(scene, tmp_path):
    silent = partial(after_step, 2, sleep_until_given_up)
    codes, outputs = on_two_nodes(tmp_path, arguments(scene, "run", *NODES), impatient, silent)
    assert codes == [1, 1] and outputs[0].endswith("A rank has died, or no longer answers.\n")


def sleep_until_given_up(_):
    until(lambda: "no longer answers" in Path("../0.out").read_text(), "the first rank's end")


def die_in_the_second_call(name):
    work, calls = getattr(ShardedModule, name), itertools.count()

    @wraps(work)
    def work_or_die(*arguments):
        return send(signal.SIGKILL, None) if next(calls) else work(*arguments)

    setattr(ShardedModule, name, work_or_die)


@pytest.mark.parametrize(("name", "validates_at"), [("_render", 5), ("_whole_state", 0)])
def test_a_rank_may_die_in_a_validation_or_a_save(scene, tmp_path, name, validates_at):
    """The run ends there, and the last checkpoint is whole."""
    validating = [
        *NODES,
        *SAVING,
        "data.test_every=2",
        f"trainer.val_check_interval={validates_at}",
    ]
    argv = arguments(scene, "run", *validating)
    codes, outputs = on_two_nodes(tmp_path, argv, second=partial(die_in_the_second_call, name))
    assert codes == [1, -signal.SIGKILL] and "A rank has died" in outputs[0]
    assert "psnr" not in outputs[0] and saved(tmp_path / "0/run")["model"]["steps_done"] == 4


def test_the_others_end_when_the_first_rank_is_killed(scene, tmp_path):
    killed = partial(after_step, 2, partial(send, signal.SIGKILL))
    codes, outputs = on_two_nodes(tmp_path, arguments(scene, "run", *NODES), killed)
    assert codes == [-signal.SIGKILL, 1] and "A rank has died" in outputs[1]


def fail(*_):
    raise SplatlabError("a.png is gone.")


def lose_a_photo():
    batch = TileDataModule.batch
    TileDataModule.batch = lambda self, step: batch(self, step) if step < 2 else fail()


def flip_a_bit(model):
    model.grids.grids.numpy().view("int32").flat[0] ^= 1


@pytest.mark.parametrize(
    ("action", "message", "is_saved"),
    [
        (lose_a_photo, "Rank 1 failed: a.png is gone.", True),
        (partial(after_step, 2, fail), "Rank 1 failed: a.png is gone.", False),
        (partial(after_step, 2, flip_a_bit), "corrections at step 2", False),
    ],
)
def test_the_first_rank_says_what_went_wrong_on_another(scene, tmp_path, action, message, is_saved):
    argv = arguments(scene, "run", *NODES)
    codes, outputs = on_two_nodes(tmp_path, argv, second=action)
    assert codes == [1, 1] and message in outputs[0].splitlines()[-1]
    assert (tmp_path / "0/run/checkpoints/last.ckpt").exists() == is_saved


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "3", "RANK": "0", "LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "argv", "message"),
    [
        ({}, ["trainer.num_nodes=2"], "MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        (meeting_at(1) | {"NODE_RANK": "2"}, ["trainer.num_nodes=2"], "no place for"),
        (meeting_at("x") | {"NODE_RANK": "0"}, ["trainer.num_nodes=2"], "Cannot tell"),
        (TORCHRUN, ["trainer.devices=2"], "needs 2 processes, and 3 started"),
        (TORCHRUN, [], "torchrun started 3 processes"),
        (TORCHRUN, ["-m", "trainer.devices=3"], "Each job of a sweep starts its own ranks"),
        ({}, ["-m", "trainer.num_nodes=2"], "Each job of a sweep starts its own ranks"),
    ],
)
def test_a_wrong_launch_is_refused(scene, tmp_path, monkeypatch, capsys, variables, argv, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["train", *arguments(scene, tmp_path / "run"), *argv]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
