import pytest
import torch

from splatlab.config.loader import compose
from splatlab.models.splat.module import SplatModule
from splatlab.training.scoring import score_views
from tests.data.captures import write_colmap


@pytest.mark.gpu
@pytest.mark.parametrize("grid", [1, 2])
def test_the_gpu_gives_the_cpus_scores_and_pictures(tmp_path, grid):
    scene = write_colmap(tmp_path / "scene")
    config = compose(
        ["recipe=demo", f"data.path={scene}", "data.test_every=2", f"data.grid={grid}"]
    )
    cpu, gpu = (
        score_views(SplatModule.from_config(config, device), previews=1, color_corrected=True)
        for device in (torch.device("cpu"), torch.device("cuda", 0))
    )
    assert gpu.mean == pytest.approx(cpu.mean, abs=2e-2)
    assert abs(gpu.previews["a.png"].astype(int) - cpu.previews["a.png"]).mean() < 0.5
