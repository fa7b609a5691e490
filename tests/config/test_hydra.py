"""What a Hydra user expects of `splatlab train`."""

import logging
import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from lightning import Callback

import splatlab
from splatlab.cli import main
from splatlab.config.convert import to_yaml
from splatlab.config.loader import compose
from splatlab.splats.strategies.default import DefaultStrategy
from splatlab.sweep import job as sweep_job
from tests.data import captures
from tests.run.runs import QUICK


@dataclass
class Own(DefaultStrategy):
    own_key: int = 0


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    files = {
        "strategy/small": f"_target_: {__name__}.Own\nmax_gaussians: 500000",
        "strategy/classless": "reset_every: 70",
        "trainer/short": "max_steps: 7",
        "experiment/mine": "# @package _global_\ndefaults: [override /strategy: mcmc]\nseed: 5",
        "callbacks/stop": "stop: {_target_: lightning.pytorch.callbacks.EarlyStopping}",
        "sweeps/seeds": "hydra: {sweeper: {params: {seed: '3,4'}}}",
        "bare": "seed: 9",
        "paper": "defaults: [config, _self_]\nseed: 9\ntrainer: {max_steps: 11}",
    }
    for name, text in files.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / f"{name}.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def printed(capsys):
    def train(line):
        assert main(["train", *line.split()]) == 0
        return capsys.readouterr().out

    return train


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("strategy=small", "strategy.max_gaussians", 500_000),
        ("strategy=small strategy.max_gaussians=9", "strategy.max_gaussians", 9),
        ("strategy=small", "strategy.max_per_pixel", None),
        ("recipe=quality strategy.max_gaussians=9", "strategy.max_per_pixel", None),
        ("strategy.max_gaussians=null", "strategy.max_per_pixel", 0.014),
        ("strategy.opacity_regularizer=0.02", "strategy.regularized_photos", None),
        ("model.lr.means_final_fraction=0.3", "model.lr.means_final_pixels", None),
        ("strategy=classless", "strategy.reset_every", 70),
        ("strategy.reset_every=70", "strategy.reset_every", 70),
        ("trainer=short", "trainer.max_steps", 7),
        ("+experiment=mine", "seed", 5),
        ("+experiment=mine", "strategy.noise_lr", 5e5),
        ("+callbacks=stop +callbacks.stop.patience=2", "callbacks.stop.patience", 2),
        ("--config-name paper", "trainer.max_steps", 11),
        (f"strategy._target_={__name__}.Own strategy.own_key=1", "strategy.own_key", 1),
        ("--config-name bare", "recipe", "none"),
        ("recipe=null", "trainer.max_steps", 30_000),
        ("~strategy", "data.path", "x"),
        ("~logger", "logger.backend", "csv"),
        ("seed=3 out=runs/${seed}", "out", "runs/${seed}"),
        ("seed=3 out=runs/${seed} --resolve", "out", "runs/3"),
        ("out=${hydra:runtime.choices.tiling} --resolve", "out", "exact"),
    ],
)
def test_what_the_user_wrote_is_the_config(line, key, value, printed):
    config = yaml.safe_load(printed(f"-cd own data.path=x {line} --cfg job"))
    for name in key.split("."):
        config = config[name]
    assert config == value


def test_a_new_cap_beats_a_saved_runs_cap_per_pixel():
    Path("run").mkdir()
    Path("run/config.yaml").write_text(to_yaml(compose(["data.path=x"])))
    for cap, per_pixel in [(3_000_000, 0.014), (4_000_000, None)]:
        strategy = compose(["repeat=run", f"strategy.max_gaussians={cap}"]).strategy
        assert strategy.max_per_pixel == per_pixel


def test_hydras_own_logging_prints_no_line_twice(printed, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    log = logging.getLogger("splatlab.run")
    monkeypatch.setattr("splatlab.run.train.train", lambda *_, **__: log.info("a line"))
    assert printed("-cd own -cn bare out=run").count("a line") == 1


def test_a_file_in_another_encoding_gets_a_message(capsys):
    Path("own/trainer/short.yaml").write_bytes("# durée\nmax_steps: 7".encode("latin-1"))
    assert main(["train", "-cd", "own", "trainer=short"]) == 1
    assert "as UTF-8" in capsys.readouterr().err


def test_text_needs_no_quotes_and_interpolates():
    lines = ["logger.project=ma scène", "logger.tags=[été,a b]", "hydra.run.dir=runs/${now:%Y}"]
    config = compose(lines)
    assert (config.logger.project, config.logger.tags) == ("ma scène", ["été", "a b"])
    assert config.out == time.strftime("runs/%Y")


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--cfg hydra", "sweeper:"),
        ("--cfg job -p trainer", "# @package trainer"),
        ("--info", "Config search path"),
        ("--info defaults-tree data.grid=2 tiling=per_tile", "tiling: per_tile"),
    ],
)
def test_hydras_flags_print(line, text, printed):
    assert text in printed(line)


@pytest.mark.parametrize(
    ("line", "jobs"),
    [
        ("-m data.path=choice(é,B)", [("é", 0), ("B", 0)]),
        ("-m data.path=sort(é,007,B)", [("007", 0), ("B", 0), ("é", 0)]),
        ("-m data.path=sort(shuffle(choice(B,é)),reverse=True)", [("é", 0), ("B", 0)]),
        ("-m data.path=sort(range(2,0,-1))", [("1", 0), ("2", 0)]),
        ("-m seed=range(1,3)", [(None, 1), (None, 2)]),
        ("hydra.mode=MULTIRUN seed=1,2", [(None, 1), (None, 2)]),
        ("-m -cd own +sweeps=seeds", [(None, 3), (None, 4)]),
        ("-m -cd own +experiment=glob(m*)", [(None, 5)]),
    ],
)
def test_the_sweep_grammar(line, jobs, printed, monkeypatch):
    monkeypatch.setattr(sweep_job, "train", (started := []).append)
    printed(line)
    assert [(job.data.path, job.seed) for job in started] == jobs


class Notes(Callback):
    def on_train_end(self, *_):
        Path("notes.txt").touch()


@pytest.mark.parametrize(("line", "folder"), [("out=run", "run"), ("-m out=runs", "runs/0")])
def test_chdir_leads_a_users_files_into_the_run(line, folder, printed, tmp_path):
    captures.write_colmap(Path("scene"))
    notes = f"+callbacks.notes._target_={__name__}.Notes"
    printed(f"{line} {' '.join(QUICK)} data.path=scene {notes} hydra.job.chdir=true")
    assert Path.cwd() == tmp_path and list(Path().rglob("notes.txt")) == [Path(folder, "notes.txt")]
    assert Path(folder, "metrics.json").exists()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("splatlab tr", "train"),
        ("splatlab train tiling=p", "tiling=per_tile"),
        ("splatlab train data.gr", "data.grid="),
        ("splatlab train strategy=mcmc strategy.noise", "strategy.noise_lr="),
        ("splatlab train data.path=./ow", "data.path=./own"),
    ],
)
def test_completion(typed, offered, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", typed)
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == [offered]


def test_one_file_uses_hydras_internals():
    package = Path(splatlab.__file__).parent
    imports = re.compile(r"(from|import) hydra\._internal")
    users = [file.name for file in package.rglob("*.py") if imports.search(file.read_text())]
    assert users == ["hydra_app.py"]
