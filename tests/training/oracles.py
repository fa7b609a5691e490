"""Other projects' code, which `.ci/run` installs apart from the packages that splatlab sees."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

FOLDER = Path(sys.prefix, "oracles")


def oracle(name, monkeypatch):
    """A module without its packages' `__init__`. torchvision's fails beside another torch."""
    if not FOLDER.is_dir():
        pytest.skip("needs the reference packages that .ci/run installs")
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(FOLDER.joinpath(*parts[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return import_module(name)


def published_vgg(name):
    """A tensor of torchvision's VGG-16, from timm's copy of it."""
    file = FOLDER.with_name("vgg16") / "model.safetensors"
    if not file.exists():
        pytest.skip("needs the weights that .ci/run downloads")
    with pytest.importorskip("safetensors").safe_open(file, "pt") as weights:
        return weights.get_tensor(name)
