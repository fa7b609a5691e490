"""`viewer=true` on several ranks."""

import pytest

from splatlab.distributed.ranks import LostRank
from tests.run.ranks import free_ports, meeting_at, node
from tests.run.runs import arguments, run, start
from tests.viewer.test_live import HELD, LIVE
from tests.viewer.visitors import BareTab, visited


def test_a_paused_run_shows_all_splats_and_ends_when_a_rank_dies(scene, tmp_path, monkeypatch):
    meeting, nodes = meeting_at(*free_ports(1)), ["trainer.num_nodes=2", "data.grid=2"]
    for name, value in (meeting | {"NODE_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    argv = arguments(scene, "run", *nodes)
    second = start(node, tmp_path / "1", meeting | {"NODE_RANK": "1"}, argv)

    def visit(url):
        with BareTab(url) as tab:
            notice = tab.notice_after(second.kill, paused_at="12 splats at step 1")
            assert notice["title"] == "Training has failed"

    with visited(visit), pytest.raises(LostRank):
        run(scene, tmp_path / "run", *LIVE, *nodes, callbacks=[HELD])
