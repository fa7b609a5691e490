"""A run lets go of its model before it empties the GPU's cache, however it ends."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.models.splat.model import SplatModel
from splatlab.run import train
from splatlab.training.device import fresh_gpu
from tests.run.runs import run


@pytest.mark.parametrize(
    ("overrides", "fails"),
    [([], False), ([], True), (["trainer.devices=2", "data.grid=2"], True)],
)
def test_nothing_holds_the_model_when_memory_is_released(
    scene, tmp_path, monkeypatch, overrides, fails
):
    parts, held, finish_step = [], [], SplatModel.finish_step

    @contextmanager
    def watched(device):
        try:
            with fresh_gpu(device):
                yield
        finally:
            gc.collect()
            held.extend(part() is not None for part in parts)

    def note(model, *step):  # not in a callback, which Lightning ties to the module
        parts[:] = weakref.ref(model), weakref.ref(model.state)
        finish_step(model, *step)
        if fails:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(train, "fresh_gpu", watched)
    monkeypatch.setattr(SplatModel, "finish_step", note)
    corrections = ["model.bilagrid=true", "model.pose_opt=true"]
    with pytest.raises(SplatlabError, match="memory") if fails else nullcontext():
        run(scene, tmp_path, *corrections, *overrides)
    assert held == [False, False]
