import json

from splatlab.cli import main
from tests.data.captures import write_colmap


def test_every_source_is_set_against_single_rays(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("splatlab.bench.rays._BASELINE_BATCH", 64)
    scene = [f"data.path={write_colmap(tmp_path / 'scene')}", "data.rays.workers=0"]
    assert main(["bench", "rays", *scene, "--steps", "4", "--out", str(tmp_path)]) == 0
    baseline, *sources = json.loads((tmp_path / "rays.json").read_text())["rows"]
    assert [row["loader"] for row in sources] == ["generated", "precomputed", "resident"]
    for row in sources:
        assert row["speedup"] == row["rays_per_second"] / baseline["rays_per_second"]
    assert "one ray at a time" in capsys.readouterr().out
