"""A user's losses: what of them is trained, and the mistakes that would pass unnoticed."""

import inspect
import logging
from collections.abc import Sequence

from torch import Tensor, nn

from splatlab.corrections.base import TrainedModule
from splatlab.errors import SplatlabError
from splatlab.losses import ImageLoss, learnt_parameters
from splatlab.splats.backend import ParameterLoss

log = logging.getLogger(__name__)


def trained_parts(
    losses: Sequence[ImageLoss | ParameterLoss], like: Tensor
) -> dict[str, TrainedModule]:
    """By their names in a checkpoint. They move to the device of `like`."""
    parts = {}
    for index, loss in enumerate(losses):
        if not isinstance(loss, ImageLoss):
            _require_one_argument(loss)
        module = loss if isinstance(loss, nn.Module) else _loose_parameters(loss)
        if module is not None:
            parts[f"losses.{index}"] = TrainedModule(module.to(like))
    return parts


def _loose_parameters(loss: object) -> nn.Module | None:
    for name, value in getattr(loss, "__dict__", {}).items():
        if isinstance(value, nn.Module) and learnt_parameters(value):
            log.warning(
                "%s.%s is not trained. To train it, let the loss subclass nn.Module too. If it "
                "is meant to stay fixed, call its requires_grad_(False).",
                type(loss).__name__,
                name,
            )
    if not (parameters := learnt_parameters(loss)):
        return None
    module = nn.ParameterList(parameters.values())
    if hasattr(loss, "lr"):
        module.lr = loss.lr
    return module


def _require_one_argument(loss: ParameterLoss) -> None:
    try:
        inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind(None)
    except TypeError as error:
        raise SplatlabError(
            f"The loss {type(loss).__name__} is called with the splats alone: {error}. To compare "
            "a render with its photo, subclass splatlab.ImageLoss."
        ) from None
