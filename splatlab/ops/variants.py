"""Which variant of each part runs."""

from dataclasses import dataclass, field, fields
from enum import Enum

from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.ops.blend_cuda import Backward
from splatlab.ops.view_directions import PoseGradient
from splatlab.settings import NERF, OPTION, SPLATS


class Preset(Enum):
    auto = "auto"  # our kernels where there is a GPU
    fused = "fused"  # our kernels, or an error
    stock = "stock"  # gsplat and torch alone


class Step(Enum):
    stock = "stock"
    fused = "fused"


class Op(Enum):
    cuda = "cuda"
    torch = "torch"


class Raster(Enum):
    gsplat = "gsplat"
    cuda = "cuda"
    torch = "torch"


class Launch(Enum):
    eager = "eager"  # the host launches each kernel, and waits for the count of overlaps
    queued = "queued"  # it launches each kernel, and does not wait
    graph = "graph"  # it replays the queued step as a CUDA graph


@dataclass(frozen=True)
class Kernels:
    step: Step
    loss: Op
    binning: Raster
    raster: Raster
    bilagrid: Op
    pose: PoseGradient  # of the stock step; the fused one has it built in
    pose_update: Op
    response: Op  # exposure and vignetting
    launch: Launch = Launch.eager  # as asked for; the step may not allow it
    concurrent_megapixels: float = 0.0
    tensor_cores: bool = False
    skip_hidden: bool = False
    morton_order: bool = False

    @property
    def backward(self) -> Backward:
        return Backward(self.tensor_cores, self.skip_hidden)

    def in_use(self, bilagrid: bool, pose_opt: bool, response: bool = False) -> dict[str, str]:
        """The variants that a run with these corrections really calls."""
        unused = {"bilagrid": not bilagrid, "pose": not pose_opt, "pose_update": not pose_opt}
        unused |= {"response": not response, "launch": True}
        parts = {name: value for name, value in vars(self).items() if isinstance(value, Enum)}
        used = {name: value.name for name, value in parts.items() if not unused.get(name)}
        if savings := [name for name in Backward._fields if getattr(self, name)]:
            used["raster_backward"] = "+".join(savings)
        if pose_opt and self.step is Step.fused:
            used["pose"] = "fused"
        return used


@dataclass(frozen=True)
class NerfKernels:
    hash_grid: Op
    bilagrid: Op
    mlp: Op = Op.torch
    march: Op = Op.torch  # this and `composite` are of occupancy marching, and `torch` is NerfAcc
    composite: Op = Op.torch

    def in_use(self, bilagrid: bool, occupancy: bool = False) -> dict[str, str]:
        """The variants that a run with this correction and this marching really calls."""
        used = {"bilagrid": bilagrid, "march": occupancy, "composite": occupancy}
        return {name: op.name for name, op in vars(self).items() if used.get(name, True)}


@dataclass
class KernelConfig:
    """A part left at None follows the preset."""

    preset: Preset = field(default=Preset.auto, metadata=OPTION)
    step: Step | None = field(default=None, metadata=SPLATS)
    loss: Op | None = field(default=None, metadata=SPLATS)
    binning: Raster | None = field(default=None, metadata=SPLATS)
    raster: Raster | None = field(default=None, metadata=SPLATS)
    bilagrid: Op | None = None
    pose: PoseGradient | None = field(default=None, metadata=SPLATS)
    pose_update: Op | None = field(default=None, metadata=SPLATS)
    response: Op | None = field(default=None, metadata=SPLATS)
    hash_grid: Op | None = field(default=None, metadata=NERF)  # of model=nerf
    mlp: Op | None = field(default=None, metadata=NERF)
    march: Op | None = field(default=None, metadata=NERF)
    composite: Op | None = field(default=None, metadata=NERF)
    prefer_cuda_raster: bool = False  # for recipes: our blending, where our binning runs
    # The backward passes of our blending and of the bilateral grid sum float16 terms on tensor
    # cores. None: where ours blends.
    tensor_cores: bool | None = field(default=False, metadata=SPLATS)
    # The former leaves out splats where they are hidden. None: where ours blends.
    skip_hidden: bool | None = field(default=False, metadata=SPLATS)
    # On one GPU, strategy=guided makes neighbours in space neighbours in memory.
    morton_order: bool = field(default=True, metadata=SPLATS)
    # A run whose step allows nothing else is eager, and says why.
    launch: Launch = field(default=Launch.eager, metadata=SPLATS)
    # Unless eager: small tiles run side by side, as many as have this many pixels together.
    concurrent_megapixels: float = field(default=0.75, metadata=SPLATS)

    def __post_init__(self) -> None:
        require_within(self, "kernels", concurrent_megapixels=NOT_NEGATIVE)

    def resolve(self, on_gpu: bool, packed: bool = True) -> Kernels:
        self._check_device(on_gpu)
        ours = on_gpu and self.preset is not Preset.stock
        op = Op.cuda if ours else Op.torch
        binning, raster = self._rasterizer(on_gpu, ours)
        for name in Backward._fields:
            require(
                raster is Raster.cuda or not getattr(self, name),
                f"kernels.{name} needs kernels.raster=cuda, and this run has {raster.name}.",
            )
        return Kernels(
            step=self._step(ours, packed),
            loss=self.loss or op,
            binning=binning,
            raster=raster,
            bilagrid=self.bilagrid or op,
            pose=self.pose or (PoseGradient.cuda if ours and packed else PoseGradient.broadcast),
            pose_update=self.pose_update or op,
            response=self.response or op,
            launch=self.launch,
            concurrent_megapixels=self.concurrent_megapixels,
            tensor_cores=raster is Raster.cuda and self.tensor_cores is not False,
            skip_hidden=raster is Raster.cuda and self.skip_hidden is not False,
            morton_order=on_gpu and self.morton_order,
        )

    def resolve_nerf(self, on_gpu: bool, unfusable: str | None = None) -> NerfKernels:
        """`unfusable` is a setting of the field whose MLPs our kernels cannot evaluate."""
        self._check_device(on_gpu)
        op = Op.cuda if on_gpu and self.preset is not Preset.stock else Op.torch
        for name, chosen in (("mlp", self.mlp), ("march", self.march)):
            require(
                unfusable is None or chosen is not Op.cuda,
                f"kernels.{name}=cuda cannot go with {unfusable}. Set kernels.{name}=torch.",
            )
        hash_grid, mlp = self.hash_grid or op, self.mlp or (Op.torch if unfusable else op)
        # Our march has both built in, so a run that turns one off does not get it unasked.
        march = self.march or (op if hash_grid is mlp is Op.cuda else Op.torch)
        return NerfKernels(hash_grid, self.bilagrid or op, mlp, march, self.composite or op)

    def gpu_only_setting(self) -> str | None:
        """The first that needs a GPU, as an override."""
        for part in fields(self):
            value = getattr(self, part.name)
            if isinstance(value, Enum) and value.name in ("fused", "cuda", "gsplat"):
                key = "kernels" if part.name == "preset" else f"kernels.{part.name}"
                return f"{key}={value.name}"
        return next((f"kernels.{n}=true" for n in Backward._fields if getattr(self, n)), None)

    def _check_device(self, on_gpu: bool) -> None:
        setting = self.gpu_only_setting()
        require(
            on_gpu or setting is None,
            f"{setting} needs a CUDA GPU, and this run is on the CPU. "
            "`splatlab doctor` says what is missing.",
        )

    def _step(self, ours: bool, packed: bool) -> Step:
        stock_only = {
            "kernels.pose": self.pose is not None,
            "model.packed=false": not packed,
        }
        reason = next((name for name, is_set in stock_only.items() if is_set), None)
        step = self.step or (Step.fused if self.preset is Preset.fused else None)
        require(
            reason is None or step is not Step.fused,
            f"{reason} belongs to the stock step and cannot go with the fused one. "
            "Set kernels.step=stock.",
        )
        return step or (Step.fused if ours and reason is None else Step.stock)

    def _rasterizer(self, on_gpu: bool, ours: bool) -> tuple[Raster, Raster]:
        if not on_gpu or Raster.torch in (self.binning, self.raster):
            binning, raster = self.binning or Raster.torch, self.raster or Raster.torch
        else:
            binning = self.binning or (Raster.cuda if ours else self.raster or Raster.gsplat)
            preferred = self.prefer_cuda_raster and binning is Raster.cuda
            raster = self.raster or (Raster.cuda if preferred else Raster.gsplat)
        require(
            binning is raster or (binning, raster) == (Raster.cuda, Raster.gsplat),
            f"kernels.raster={raster.name} cannot blend what kernels.binning={binning.name} sorts.",
        )
        return binning, raster
