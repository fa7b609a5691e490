"""The commands of the README and the manual run, on tiny scenes and for a few steps."""

import os
import re
import shlex
import shutil
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch

from splatlab.cli import _parsers, main
from splatlab.config.convert import flattened, to_plain
from splatlab.config.loader import compose
from splatlab.data.demo import DemoOptions, demo_scene
from tests.viewer import visitors

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SCENES = ["garden", "bicycle", "lego", "chair", "scene", "my scan", "ma scène (2)", "a, b"]

# These replace a command's own values. A sweep keeps its kind, and shrinks to a few jobs.
SHORT = ["trainer.max_steps=4", "logger=csv", "data.demo.views=4", "data.demo.size=40"]
SMALL_NERF = ["nerf.samples_per_step=512", "data.rays.batch_size=64", "nerf.field.log2_entries=8"]
SMALL_NERF += [
    "nerf.proposal.samples=[4]",
    "nerf.proposal.finest=[8]",
    "nerf.proposal.final_samples=4",
]
NARROWED = {"seed=0,1": "seed=0", "data.grid=1,2,3": "data.grid=2"}

# What takes long, or needs more than this machine. Each must still parse.
RUN_ELSEWHERE = {
    "sfm ": "tests/sfm",
    "trainer.devices=": "tests/run/test_ranks.py",
    "+sweeps=optuna": "tests/sweep/test_launchers.py",
    "--wandb": "tests/report/test_workspace.py",
    "--lpips": "tests/run/test_evaluate.py",
}


def blocks(page, language):
    fences = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for name, text in fences if name == language]


def commands(page):
    """Each command's arguments. Those with a placeholder in capitals are only patterns."""
    for line in "".join(blocks(page, "")).splitlines():
        if found := re.match(r"(splatlab |python (?=train\.py))(.*)", line):
            words = shlex.split(found[2].replace("train.py", "train"), comments=True)
            if not re.search(r"\b[A-Z]{3,}\b", " ".join(words)):
                yield words


def shortened(words):
    if words[0] == "render":
        return words + (["--frames=2"] if "--out" not in words else []) + ["--width=32"]
    if words[0] != "train":
        return words
    words, line = [NARROWED.get(word, word) for word in words], " ".join(words)
    extra = SHORT + (SMALL_NERF if "nerf" in line or "=models" in line else [])
    if "resume=" in line or "repeat=" in line:
        extra = SHORT[:1]
    if "+sweeps=" in line:
        extra = [*extra, "seed=0", *["data.grid=2"] * ("=tiling" in line)]
    keys = {word.partition("=")[0] for word in extra}
    return [word for word in words if word.partition("=")[0] not in keys] + extra


def get_page(url):
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/")
        assert connection.getresponse().status == 200


def run(words):
    if words[0] == "view":
        visitors.view(get_page, *words[1:])
    elif "viewer=true" in words:
        with visitors.visited(lambda url: None):
            assert main([*words, "viewer_port=0"]) == 0
    elif "html" not in " ".join(words) or Path(os.environ["SPLATLAB_WEB_VIEWER"]).is_file():
        has_no_gpu = words[0] == "doctor" and not torch.cuda.is_available()
        assert main(words) == int(has_no_gpu), shlex.join(words)


def needed_runs(lines):
    """The runs that a page reads without making them, as commands that do."""
    made, text = set(), " ".join(map(shlex.join, lines))
    for is_out, name in re.findall(r"(out=)?(runs/[\w/]+)", text):
        if not is_out and name not in made:
            yield ["train", *["data.path=garden"] * (name != "runs/demo"), f"out={name}"]
        made.add(name)


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda p: p.stem)
def test_the_commands_run(page, tmp_path, monkeypatch):
    for name in SCENES:
        shutil.copytree(demo_scene(DemoOptions(views=4, size=40), on_gpu=False), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for text in blocks(page, "python") + blocks(page, "yaml"):
        if named := re.match(r"# (my_\S+)\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text[named.end() :])

    lines = [w for w in commands(page) if not any(k in " ".join(w) for k in RUN_ELSEWHERE)]
    for words in needed_runs(lines):
        run(shortened(words))
    if Path("runs/garden").exists():
        shutil.copy("runs/garden/splats.ply", "point_cloud.ply")
    for words in lines:
        run(shortened(words))


def test_the_other_commands_parse():
    for words in (words for page in PAGES for words in commands(page)):
        for key, tests in RUN_ELSEWHERE.items():
            if key in " ".join(words):
                assert (ROOT / tests).exists()
                arguments = _parsers()[1][words[0]].parse_intermixed_args(words[1:])
                if words[0] == "train" and not arguments.multirun:
                    compose(arguments.overrides)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert all(f"({page.relative_to(ROOT).as_posix()})" in readme for page in PAGES[1:])


def test_the_settings_that_it_names_exist():
    """Naming a setting makes it public. Those of a strategy or a tiling depend on its class."""
    choices = [["strategy=default", "tiling=per_tile"], ["strategy=guided"], ["strategy=mcmc"]]
    keys = {key for choice in choices for key, _ in flattened(to_plain(compose(choice)))}
    known = {key.rsplit(".", depth)[0] for key in keys for depth in range(3)}
    known |= {"model.losses", "model.corrections"}  # empty, so without keys
    groups = "data|model|strategy|tiling|kernels|trainer|logger|nerf"
    text = " ".join(page.read_text() for page in PAGES)
    named = set(re.findall(rf"`((?:{groups})(?:\.\w+)+)", text)) - {"trainer.callback_metrics"}
    assert len(named) > 50 and not named - known
