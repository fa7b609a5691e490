"""A real Slurm with one node: `apt-get install slurm-wlm`, and run these as root.

It lives in namespaces of its own, so it has no network but a loopback, and leaves no process.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.run.runs import arguments, assert_same_model, metrics_of, run
from tests.sweep.launched import first_steps, loss
from tests.waiting import until

PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "unshare", "nsenter", "ip")
SPLATLAB = [sys.executable, "-m", "splatlab"]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0, reason="needs Slurm, and root"
)

CONFIG = """
ClusterName=test
SlurmctldHost=localhost
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
NodeName=localhost CPUs=2
PartitionName=usual Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
"""
# Without a second address, the C library resolves no name for Slurm.
DAEMONS = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
munged --force --key-file key --socket $PWD/munge --pid-file pid --seed-file seed --log-file log
slurmctld -D & slurmd -D -N localhost & echo started; wait
"""


@pytest.fixture
def cluster(request, monkeypatch):
    """What to put before a command, so that it runs in the cluster's network."""
    more = getattr(request, "param", "")
    with tempfile.TemporaryDirectory() as home:  # `tmp_path` is too long for a socket
        Path(home, "key").write_bytes(os.urandom(128))
        Path(home, "slurm.conf").write_text(CONFIG.format(home=home) + more)
        monkeypatch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", DAEMONS]
        with subprocess.Popen(apart, cwd=home, stdout=subprocess.PIPE) as daemons:
            try:
                if not daemons.stdout.readline():
                    pytest.skip("may not make namespaces")
                within = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net"]
                probe = [*within, "srun", "--immediate", "true"]
                until(lambda: subprocess.call(probe) == 0, "the node")
                yield within
            finally:
                daemons.kill()


@pytest.mark.parametrize(
    "launcher",
    [
        "srun --ntasks-per-node=2",
        "salloc --job-name=interactive --ntasks-per-node=2 srun",
        "sbatch --wait --ntasks-per-node=2 --output=/dev/null script",
    ],
    ids=["srun", "srun_in_salloc", "batch_script_without_srun"],
)
def test_slurm_starts_two_ranks(cluster, scene, tmp_path, launcher):
    (tmp_path / "script").write_text('#!/bin/sh\nexec "$@"\n')
    two = arguments(scene, tmp_path / "two", "data.grid=2", "trainer.devices=2")
    command = [*cluster, *launcher.split(), *SPLATLAB, "train", *two]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=300)
    one = run(scene, tmp_path / "one", "data.grid=2")
    assert metrics_of(tmp_path / "two")["psnr"] == pytest.approx(one["psnr"], abs=1e-4)
    assert metrics_of(tmp_path / "two")["ranks"] == 2


@pytest.mark.parametrize(
    "cluster",
    ["", "SlurmctldParameters=preempt_send_user_signal"],
    ids=["sigterm", "sigterm_and_submitits_signal"],
    indirect=True,
)
def test_a_preempted_job_of_a_sweep_finishes_from_its_checkpoint(cluster, scene, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    settings = [*loss("SlowUntilRequeued", marker=tmp_path / "training"), "trainer.max_steps=60"]
    launcher = ["-m", "hydra/launcher=submitit_slurm"]
    command = [*SPLATLAB, "train", *launcher, *arguments(scene, tmp_path / "sweep", *settings)]
    with subprocess.Popen([*cluster, *command]) as sweep:
        try:
            until((tmp_path / "training").exists, "the job")
            subprocess.run([*cluster, "srun", "-p", "urgent", "--exclusive", "true"], check=True)
            assert sweep.wait(300) == 0
        finally:
            sweep.kill()

    (log,) = (tmp_path / "sweep/.submitit").glob("*/*_log.err")
    assert "DUE TO PREEMPTION" in log.read_text()
    first, *later = first_steps(tmp_path / "sweep/0")
    assert first == 0 and 3 <= min(later) <= max(later) < 60
    run(scene, tmp_path / "unbroken", *settings)
    assert_same_model(tmp_path / "sweep/0", tmp_path / "unbroken")
