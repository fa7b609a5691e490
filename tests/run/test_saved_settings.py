"""Which settings a saved run has when it is resumed or opened."""

import sys

import pytest

from splatlab.cli import main
from tests.run.runs import At, resume, run, saved

OWN_STRATEGY = """
from splatlab.splats.strategies.default import DefaultStrategy

class Own(DefaultStrategy):
    pass
"""


def test_a_new_length_outlasts_a_crash_before_the_next_checkpoint(scene, tmp_path):
    run(scene, tmp_path)
    with pytest.raises(SystemExit):
        resume(tmp_path, "trainer.max_steps=7", callbacks=[At(5, lambda _: sys.exit())])
    assert saved(tmp_path)["model"]["steps_done"] == 4
    assert resume(tmp_path)["steps"] == 7


def test_only_training_needs_the_runs_own_strategy(scene, tmp_path, monkeypatch, capsys):
    (tmp_path / "own_strategy.py").write_text(OWN_STRATEGY)
    out = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        run(scene, out, "strategy._target_=own_strategy.Own")
    del sys.modules["own_strategy"]
    for command in (["eval"], ["export"], ["render", "--frames=2", "--width=32"]):
        assert main([*command, str(out)]) == 0
    assert main(["train", f"resume={out}"]) == 1
    assert "cannot import the class own_strategy.Own" in capsys.readouterr().err
