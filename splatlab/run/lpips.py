"""LPIPS 0.1, without torchvision, which would replace a torch that it was not built for.

The backbone reads torchvision's published weights, and torchmetrics ships the linear heads.
"""

import pickle
from importlib import resources
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splatlab.errors import SplatlabError, require

_WEIGHTS = {
    "alex": "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "vgg": "https://download.pytorch.org/models/vgg16-397923af.pth",
}
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_LEAST_SIDE = 32  # below this, the backbones pool an image down to nothing


class Lpips:
    def __init__(self, net: str, device: torch.device, download: bool = False) -> None:
        """`net` is "alex" or "vgg". Its weights are fetched only with `download`."""
        require(net in _WEIGHTS, f"LPIPS's network is alex or vgg, not {net}.")
        self.net = net
        self._features, compared = backbone(net)
        _load_weights(self._features, net, download)
        self._features.to(device)
        heads = resources.files("torchmetrics") / "functional/image/lpips_models" / f"{net}.pth"
        with heads.open("rb") as file:
            saved = torch.load(file, map_location=device, weights_only=True)
        self._shift, self._scale = (torch.tensor(x, device=device) for x in (_SHIFT, _SCALE))
        self._heads = {layer: saved[f"lin{n}.model.1.weight"] for n, layer in enumerate(compared)}

    @torch.no_grad()
    def __call__(self, rendered: Tensor, photo: Tensor) -> Tensor:
        """For two images `[H, W, 3]` on its device. The network was trained on values in ±1."""
        side = min(photo.shape[:2])
        require(side >= _LEAST_SIDE, f"LPIPS needs photos of {_LEAST_SIDE} px a side, not {side}.")
        try:
            pair = torch.stack([rendered, photo]).float()
            pair = ((pair - self._shift) / self._scale).permute(0, 3, 1, 2)
            distance = pair.new_zeros(())
            for index, layer in enumerate(self._features):
                pair = layer(pair)
                if index in self._heads:
                    unit = pair / (pair.norm(dim=1, keepdim=True) + 1e-10)
                    distance += F.conv2d((unit[0] - unit[1]).square(), self._heads[index]).mean()
            return distance
        except torch.OutOfMemoryError as error:
            raise SplatlabError(
                "LPIPS takes whole frames, and these do not fit the GPU. "
                "Use `splatlab eval` with trainer.accelerator=cpu, or a larger data.downscale."
            ) from error


def backbone(net: str) -> tuple[nn.Sequential, list[int]]:
    """The layers, numbered as in torchvision's `features`, and those whose output is compared."""
    layers: list[nn.Module] = []
    compared = []
    if net == "alex":
        shapes = [(3, 64, 11), (64, 192, 5), (192, 384, 3), (384, 256, 3), (256, 256, 3)]
        for stage, (inputs, outputs, size) in enumerate(shapes):
            layers += [nn.MaxPool2d(3, 2)] if stage in (1, 2) else []
            stride, padding = (4, 2) if stage == 0 else (1, size // 2)
            layers += [nn.Conv2d(inputs, outputs, size, stride, padding), nn.ReLU(inplace=True)]
            compared.append(len(layers) - 1)
    else:
        inputs = 3
        for outputs, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
            layers += [nn.MaxPool2d(2)] if layers else []
            for _ in range(depth):
                layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
                inputs = outputs
            compared.append(len(layers) - 1)
    return nn.Sequential(*layers), compared


def _load_weights(features: nn.Sequential, net: str, download: bool) -> None:
    url = _WEIGHTS[net]
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    require(
        download or path.is_file(),
        f"LPIPS's {net} weights are missing. Save {url} as {path}, or let `splatlab eval` fetch "
        "them with --download.",
    )
    try:
        saved = torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True)
        features.load_state_dict({key: saved[f"features.{key}"] for key in features.state_dict()})
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise SplatlabError(
            f"Cannot load LPIPS's weights. Save {url} as {path}: {cause}"
        ) from error
