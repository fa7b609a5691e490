"""LPIPS from torchmetrics, on a torchvision backbone whose weights are fetched only on request."""

import pickle
import threading
from pathlib import Path

import torch
from torch import Tensor

from splatlab.errors import SplatlabError, require
from splatlab.training.scoring import Distance

_BACKBONES = {"alex": "alexnet", "vgg": "vgg16"}
_LEAST_SIDE = 32  # below this, the backbones pool an image down to nothing


def load_lpips(net: str, device: torch.device, download: bool = False) -> Distance:
    try:
        from torchvision.models import get_model_weights
    except (ImportError, RuntimeError) as error:  # the latter from a build for another torch
        raise SplatlabError(
            f"LPIPS needs torchvision, built for this torch ({error}). "
            "Install it with `pip install torchmetrics torchvision`."
        ) from error
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    url = get_model_weights(_BACKBONES[net])["DEFAULT"].url
    weights = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    require(
        download or weights.is_file(),
        f"LPIPS's {net} weights are missing. Add --download, or save {url} as {weights}.",
    )
    try:
        metric = LearnedPerceptualImagePatchSimilarity(net, normalize=True).to(device)  # type: ignore[arg-type]
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise SplatlabError(f"Cannot load LPIPS's weights {weights}: {cause}") from error
    one_at_a_time = threading.Lock()

    def distance(rendered: Tensor, photo: Tensor) -> float:
        side = min(photo.shape[:2])
        require(side >= _LEAST_SIDE, f"LPIPS needs photos of {_LEAST_SIDE} px a side, not {side}.")
        with one_at_a_time, torch.no_grad():
            images = (image.permute(2, 0, 1)[None].to(device) for image in (rendered, photo))
            try:
                return float(metric(*(image.float().clamp(0, 1) for image in images)))
            except torch.OutOfMemoryError as error:
                raise SplatlabError(
                    "LPIPS takes whole frames, and these do not fit the GPU. "
                    "Add trainer.accelerator=cpu, or a larger data.downscale."
                ) from error

    return distance
