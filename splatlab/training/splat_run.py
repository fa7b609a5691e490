"""The splat module's side of a run."""

from pathlib import Path
from typing import Any

from splatlab.geometry.camera import Camera
from splatlab.splats.formats import write_ply
from splatlab.training.data_module import TileDataModule
from splatlab.training.run_module import RunModule
from splatlab.training.scoring import refined_cameras
from splatlab.training.splat_model import SplatModel
from splatlab.training.splat_module import SplatModule


class SplatRunModule(SplatModule, RunModule):
    model: SplatModel
    data: TileDataModule

    def load_photos(self) -> None:
        self.data.cache.warm()

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in self.model.state.params)

    @property
    def corrects_colors(self) -> bool:
        return self.model.grids is not None

    def refined_cameras(self) -> list[Camera] | None:
        if self.model.refiner is None:
            return None
        return refined_cameras(self.model.scene, self.model.refiner.cam_to_world())

    def settings(self) -> dict[str, str]:
        grid = self.data.grid
        return {"grid": f"{grid}×{grid} tiles" + (", auto" if self.auto_grid else "")}

    def kernels(self) -> dict[str, str]:
        config = self.model.config
        return self.model.kernels.in_use(config.bilagrid, config.pose_opt)

    def curves(self) -> dict[str, float]:
        return {"num_gaussians": self.model.state.count, "grid": self.data.grid}

    def progress(self) -> str:
        return f"{self.model.state.count:,} splats"

    def summary(self) -> dict[str, Any]:
        return {**self.curves(), "sh_degree": self.model.sh_degree}

    def write_splats(self, path: Path) -> None:
        model = self.model
        write_ply(path, model.state.params, model.scene.frame, antialiased=model.config.antialiased)
