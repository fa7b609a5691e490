"""From a config to a splat module that is ready to take steps or to render."""

import gc
import logging
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from PIL import Image

from splatlab.config.convert import escaped
from splatlab.config.schema import Accelerator, DataConfig, ModelConfig, ModelKind, RunConfig
from splatlab.data.cache import PhotoCache
from splatlab.data.demo import demo_scene
from splatlab.data.load import load_scene
from splatlab.data.scene import Scene
from splatlab.data.tiles import largest_grid
from splatlab.errors import SplatlabError, require
from splatlab.losses import ImageLoss
from splatlab.schedule import Schedule
from splatlab.splats.backend import ParameterLoss
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.ranks import ALONE, Ranks
from splatlab.training.assembly import assemble
from splatlab.training.checkpoint import Checkpoint
from splatlab.training.data_module import TileDataModule
from splatlab.training.memory import MemoryPlan, claim_budget
from splatlab.training.splat_module import SplatModule

log = logging.getLogger(__name__)


def choose_device(accelerator: Accelerator) -> torch.device:
    if accelerator is not Accelerator.cpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    require(
        accelerator in (Accelerator.auto, Accelerator.cpu),
        f"trainer.accelerator={accelerator.name} needs a CUDA GPU, and torch finds none. "
        "`splatlab doctor` says what is missing.",
    )
    return torch.device("cpu")


@contextmanager
def fresh_gpu(device: torch.device) -> Iterator[None]:
    """Jobs of a sweep share a process: each starts with its own peak, and leaves no memory held."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        _release_memory()
        torch.cuda.reset_peak_memory_stats(device)
    try:
        yield
    except Exception as error:
        link: BaseException | None = error  # Hydra keeps it, and its frames would keep the splats
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
    finally:
        if on_gpu:
            _release_memory()
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def _release_memory() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # they would count towards the next job's peak
    torch.cuda.empty_cache()


def with_demo_size(data: DataConfig, device: torch.device) -> DataConfig:
    """The demo's size follows the device. Stated, it stays when the run moves to another."""
    if data.path is not None:
        return data
    photos = list((demo_scene(data.demo, device.type == "cuda") / "images").glob("*.png"))
    with Image.open(photos[0]) as photo:
        return replace(data, demo=replace(data.demo, views=len(photos), size=photo.width))


def find_scene(data: DataConfig, device: torch.device, may_have_moved: bool) -> Scene:
    if data.path is None:
        data = replace(data, path=str(demo_scene(data.demo, device.type == "cuda")))
    try:
        return load_scene(data)
    except SplatlabError as error:
        if not may_have_moved:
            raise
        raise SplatlabError(f"{error}\nIf the scene has moved, name it with data.path=.") from error


def open_scene(data: DataConfig, device: torch.device, checkpoint: Checkpoint | None) -> Scene:
    scene = find_scene(data, device, may_have_moved=checkpoint is not None)
    if checkpoint is not None:
        checkpoint.check_scene(scene)
    return scene


def build_module(
    config: RunConfig,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    gaussians: Gaussians | None = None,  # to start from, in the training frame
    ranks: Ranks = ALONE,
) -> SplatModule:
    require(config.model.kind is ModelKind.splat, "This needs splats, and not model=nerf.")
    data, on_gpu = config.data, device.type == "cuda"
    config.kernels.resolve(on_gpu, config.model.packed)  # refuse before the scene loads
    losses = _extra_losses(config.model)
    scene = open_scene(data, device, checkpoint)
    log.info("%s", scene.summary())
    uses_depth = any(isinstance(loss, ImageLoss) and loss.needs_depth for loss in losses)
    if checkpoint is None and data.depths and not (config.model.depth_weight or uses_depth):
        log.warning("No loss uses the depth maps: set model.depth_weight above 0.")

    schedule = Schedule(config.trainer.max_steps, config.trainer.nominal_steps)
    auto_grid = isinstance(data.grid, str)
    views = TileDataModule(
        scene,
        PhotoCache(scene, data),
        config.tiling,
        _first_grid(data, scene, ranks.size),
        schedule,
        data.batch_size,
        config.seed,
        data.coarse,
        pin_memory=on_gpu,
    )

    budget = claim_budget(device, data.memory_budget_gib) if on_gpu else None
    first = gaussians if checkpoint is None else checkpoint.gaussians
    torch.manual_seed(config.seed)
    model = assemble(
        scene,
        config.model,
        config.strategy,
        config.kernels,
        schedule,
        config.seed,
        device,
        losses,
        first,
        ranks,
    )
    if checkpoint is not None:
        model.load_state_dict(checkpoint.model)
        if auto_grid and not views.can_regrid:  # its samples depend on the grid
            views.grid, auto_grid = checkpoint.totals["grid"], False
    memory = None if budget is None else MemoryPlan.estimate(model, data.batch_size, budget)
    return SplatModule(model, views, memory, auto_grid)


def _first_grid(data: DataConfig, scene: Scene, ranks: int) -> int:
    busy = math.ceil(math.sqrt(ranks / data.batch_size))  # the least with a tile for each rank
    if isinstance(data.grid, str):
        return max(min(busy, *(largest_grid(photo.camera) for photo in scene.photos)), 1)
    if data.grid < busy:
        message = "With data.grid=%d, some of the %d ranks get no tile. data.grid=%d employs all."
        log.warning(message, data.grid, ranks, busy)
    return data.grid


def _extra_losses(model: ModelConfig) -> list[ImageLoss | ParameterLoss]:
    losses = []
    for name, settings in model.losses.items():
        if settings is None:
            continue
        try:
            loss = instantiate(escaped(settings), _convert_="all")
        except InstantiationException as error:
            raise SplatlabError(f"model.losses.{name}: {error.__cause__ or error}") from error
        require(
            isinstance(loss, ImageLoss) or callable(loss),
            f"model.losses.{name} must be an ImageLoss, or a callable that takes the Gaussians.",
        )
        losses.append(loss)
    return losses
