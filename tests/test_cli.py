import errno
import io
import signal
import subprocess
import sys

import pytest
import yaml

from splatlab.cli import _parsers, main, train
from splatlab.cli.signals import unwinding
from splatlab.errors import Stopped
from splatlab.files import resource_dir

ROOT = resource_dir("conf").parent


def imported_by(arguments, cwd):
    """The finished process, its stderr, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    lines = done.stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    return done, [line for line in lines if not line.startswith("import time")], modules


def test_a_mistake_is_one_line_before_lightning_loads(tmp_path):
    done, errors, modules = imported_by([ROOT / "train.py", "data.grid=0"], tmp_path)
    assert done.returncode == 1
    assert errors == ["error: data.grid must be 1 or more, or auto, not 0."]
    assert "hydra" in modules and "lightning" not in modules
    assert not list(tmp_path.iterdir())


def test_help_loads_nothing_heavy():
    done, _, modules = imported_by(["-m", "splatlab", "--help"], ROOT)
    assert done.returncode == 0
    assert all(name in done.stdout for name in ("train", "eval", "export", "doctor", "bench"))
    assert "argparse" in modules and not modules & {"torch", "hydra", "numpy"}


@pytest.mark.parametrize("name", _parsers()[1])
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as left:
        main([name, "--help"])
    assert left.value.code == 0
    assert f"usage: splatlab {name}" in capsys.readouterr().out


@pytest.mark.parametrize("argv", [[], ["trian"], ["export", "run", "--format", "obj"]])
def test_bad_usage_exits_with_two(argv):
    with pytest.raises(SystemExit) as left:
        main(argv)
    assert left.value.code == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("render run out=a.mp4", "use --out a.mp4"),
        ("export run out=there", "use --out there"),
        ("eval run out=a.json", "use --out a.json"),
        ("view run viewer_port=9", "use --port 9"),
        ("eval run --download", "is for --lpips"),
        ("export run --out a.ply", "looks like a file"),
        ("export run --out other", "would replace other/sparse/0."),
        ("export --format ply,spz run --out other", "run does not exist"),
        ("export run --out other --overwrite", "run does not exist"),
        ("eval --lpips vgg run", "run does not exist"),
    ],
)
def test_options_are_checked_before_the_run_is_read(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other/sparse/0").mkdir(parents=True)
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


def test_a_second_signal_spares_the_clearing_up_and_nohup_holds():
    before, cleared = signal.signal(signal.SIGHUP, signal.SIG_IGN), False
    try:
        with pytest.raises(Stopped, match="SIGTERM"), unwinding():
            signal.raise_signal(signal.SIGHUP)
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                signal.raise_signal(signal.SIGTERM)
                cleared = True
    finally:
        signal.signal(signal.SIGHUP, before)
    assert cleared and signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN


@pytest.mark.parametrize("line", ["data.grid=3 --cfg", "data.grid=3 --cfg job", "-c data.grid=3"])
def test_cfg_prints_the_resolved_config(line, capsys):
    assert main(["train", *line.split()]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["recipe"], config["data"]["grid"]) == ("demo", 3)


def test_a_closed_terminal_exits_with_its_signal(monkeypatch):
    class Closed(io.StringIO):
        def write(self, _):
            raise OSError(errno.EIO, "Input/output error")

    def hang_up(*_):
        raise Stopped("Stopped by SIGHUP.", signal.SIGHUP)

    monkeypatch.setattr(train, "_run", hang_up)
    monkeypatch.setattr(sys, "stderr", Closed())
    assert main(["train"]) == 129
