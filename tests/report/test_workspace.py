"""The wandb workspace, against what runs log and against a stand-in server on loopback."""

import gzip
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import wandb

from splatlab.cli import main
from splatlab.training.meters import Meters
from tests.data.captures import write_colmap
from tests.run.runs import exit_code, run, start, wandb_runs

pytest.importorskip("wandb_workspaces")


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """The folder of a run that logged to wandb, with a peak as a GPU would give it."""
    root = tmp_path_factory.mktemp("logged")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(root / "home"))
        patch.setattr(Meters, "sample_memory", lambda m: setattr(m.totals, "peak_gpu_bytes", 1))
        run(write_colmap(root / "scene"), root / "run", "logger=wandb", "logger.group=it's ours")
    return root / "run"


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        data = {"viewer": {"id": "1", "entity": "team", "username": "someone"}}
        if "upsertView" in request["query"]:
            self.server.views.append(request["variables"])
            data = {"upsertView": {"view": {"id": "2", "name": request["variables"]["name"]}}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


def publish(folder, home, port):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.chdir(home)
    os.environ.update(HOME=str(home), NETRC=str(home / "netrc"), no_proxy="127.0.0.1")
    os.environ.update(WANDB_BASE_URL=f"http://127.0.0.1:{port}", WANDB_API_KEY="0" * 40)
    code = main(["report", str(folder), "--wandb"])
    wandb.teardown()
    sys.exit(code)


def test_every_published_panel_names_keys_that_runs_log(logged, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        server.views = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        code = exit_code(start(publish, logged, tmp_path, server.server_port))
        server.shutdown()
    assert code == 0
    (view,) = server.views
    assert (view["entityName"], view["projectName"]) == ("team", "splatlab")
    spec = json.loads(view["spec"])["section"]
    sections = spec["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Quality", "Speed", "Memory", "Renders"]
    filters = json.dumps(spec["runSets"][0]["filters"])
    assert '"group"' in filters and '["it\'s ours"]' in filters

    (offline,) = wandb_runs(logged)
    rows = [{key.partition(".")[0] for key in row} for row in offline["history"]]
    for panel in (panel for section in sections for panel in section["panels"]):
        config = panel["config"]
        if "metrics" in config:
            assert any({config["xAxis"], *config["metrics"]} <= row for row in rows)
        elif "yAxis" in config:
            for axis in ("xAxis", "yAxis"):
                assert offline["summary"][config[axis].removeprefix("summary:")] is not None
        elif "mediaKeys" in config:
            assert any(set(config["mediaKeys"]) <= row for row in rows)
        else:
            key = config["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"]
            assert any(key in row for row in rows)


def test_offline_the_report_is_written_and_the_workspace_refused(logged, capsys):
    assert main(["report", str(logged), "--wandb"]) == 1
    assert "set to be offline" in capsys.readouterr().err and (logged / "report.html").exists()
