"""Fused Adam behind a loss scale. Neither waits for the device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_FIRST_SCALE = 2.0**14
_GROWTH_INTERVAL, _NEVER = 500, 2**31 - 1
_EPS = 1e-15  # a table entry's gradient is tiny, and mostly zero


class ParameterGroup(NamedTuple):
    name: str
    parameters: Iterable[nn.Parameter]
    lr: Callable[[int, float], float]  # of the step, and the progress from 0 to 1
    weight_decay: float = 0.0
    beta2: float = 0.999


class ScaledAdam:
    """An update with a gradient that is not finite is skipped, and halves the scale.

    In half precision the scale also doubles now and then, to keep small gradients above zero.
    """

    def __init__(
        self, groups: Sequence[ParameterGroup], device: torch.device, half_precision: bool
    ) -> None:
        self._rates = {group.name: group.lr for group in groups}
        settings = [
            {"params": list(g.parameters), "weight_decay": g.weight_decay, "betas": (0.9, g.beta2)}
            for g in groups
        ]
        self._adam = torch.optim.Adam(settings, eps=_EPS, fused=True)
        interval = _GROWTH_INTERVAL if half_precision else _NEVER
        self._scaler = torch.amp.GradScaler(device.type, _FIRST_SCALE, growth_interval=interval)

    @property
    def loss_scale(self) -> float:
        """This waits."""
        return self._scaler.get_scale()

    def learning_rates(self, step: int, progress: float) -> dict[str, float]:
        return {name: rate(step, progress) for name, rate in self._rates.items()}

    def backward(self, loss: Tensor) -> None:
        # The host bounds the step, and handing over to autograd's GPU thread is slow.
        with torch.autograd.set_multithreading_enabled(False):
            self._scaler.scale(loss).backward()

    def step(self, step: int, progress: float) -> None:
        for settings, rate in zip(self._adam.param_groups, self._rates.values(), strict=True):
            settings["lr"] = rate(step, progress)
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        scaler = self._scaler.state_dict()
        return {
            "moments": self._adam.state_dict()["state"],
            "loss_scale": scaler["scale"],
            "steps_at_scale": scaler["_growth_tracker"],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The settings stay this run's. A scale that a run of bad steps has ruined starts anew."""
        count = sum(len(group["params"]) for group in self._adam.param_groups)
        moments = {index: state for index, state in saved["moments"].items() if index < count}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
        scaler = self._scaler.state_dict()
        scaler["scale"] = saved["loss_scale"] if saved["loss_scale"] >= 1 else _FIRST_SCALE
        scaler["_growth_tracker"] = saved["steps_at_scale"] % scaler["growth_interval"]
        self._scaler.load_state_dict(scaler)
