import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from splatlab.cli import doctor
from splatlab.errors import SplatlabError
from splatlab.ops import gpu
from splatlab.ops.extension import ExtensionStatus


@pytest.fixture(autouse=True)
def netrc(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return tmp_path / "netrc"


def test_without_a_gpu_it_gives_fixes_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert doctor.run() == 1
    out = capsys.readouterr().out
    assert re.search(r"MISSING +torch .*not built for CUDA\n +Install a CUDA build", out)
    assert re.search(r"MISSING +GPU .*\n +Fix", out)
    assert re.search(r"ok +NVRTC .*compiled a trial kernel", out)
    assert re.search(r"optional +wandb .*\n +Run `wandb login`", out)
    assert "Training on the CPU works" in out


def test_a_driver_older_than_torch_is_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(gpu.driver(), "cuDriverGetVersion", lambda: (0, 12040))
    assert doctor.run() == 1
    assert re.search(r"MISSING +driver .*12\.4, but torch needs 13\.0", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("driver", "capability", "refusal"),
    [
        (12040, (7, 5), None),
        (13010, (12, 0), None),
        (12020, (8, 6), r"supports CUDA 12\.2, but splatlab needs 12\.4"),
        (12080, (7, 0), r"The V100 has compute capability 7\.0, and splatlab needs 7\.5"),
    ],
)
def test_training_refuses_an_old_driver_or_gpu(monkeypatch, driver, capability, refusal):
    properties = SimpleNamespace(name="V100", major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(gpu.driver(), "cuDriverGetVersion", lambda: (0, driver))
    gpu.require_usable_gpu(torch.device("cpu"))
    with pytest.raises(SplatlabError, match=refusal) if refusal else nullcontext():
        gpu.require_usable_gpu(torch.device("cuda", 0))


def test_a_driver_alone_is_ready_and_nvcc_is_listed_apart(monkeypatch, capsys):
    for check in ("_torch", "_driver", "_gpu"):
        monkeypatch.setattr(doctor, check, lambda: doctor._Finding(True, "present"))
    for status in ("gsplat_status", "nerfacc_status"):
        monkeypatch.setattr(doctor, status, lambda: ExtensionStatus(False, "no nvcc", "Get it."))
    assert doctor.run() == 0
    now, later = capsys.readouterr().out.split("Ready.")
    assert "nvcc" not in now and "MISSING" not in later
    assert re.search(r"model=nerf.*\noptional +nerfacc +no nvcc\n +Get it", later)


@pytest.mark.gpu
def test_with_a_gpu_it_is_ready_without_a_login(capsys):
    assert doctor.run() == 0
    assert "compiled and ran a trial kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text, logged_in",
    [
        ("machine localhost:1 login user password abc", True),
        ("machine localhost:1 login user", False),
        ("machine localhost:2 login user password abc", False),
        ("not a netrc file", False),
    ],
)
def test_a_login_is_read_from_netrc(netrc, monkeypatch, text, logged_in):
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:1")
    netrc.write_text(text)
    assert doctor.wandb_logged_in() == logged_in


def test_a_key_in_the_environment_counts_and_is_never_printed(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "not-a-real-key")
    doctor.run()
    out = capsys.readouterr().out
    assert re.search(r"ok +wandb +logged in", out)
    assert "not-a-real-key" not in out
