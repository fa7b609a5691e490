"""Matches a render's colours to its photo's, so that a score ignores exposure."""

import torch
from torch import Tensor

from splatlab.ops.bilagrid.library import BilagridError

_CPU_CHUNK_PIXELS, _GPU_CHUNK_PIXELS = 1 << 13, 1 << 18  # to stay in cache; to launch seldom
# Directions that the image varies along less than this, squared and relative, are left alone.
_RANK_TOLERANCE = 1e-12


@torch.no_grad()
def color_correct(img: Tensor, ref: Tensor, num_iters: int = 5, eps: float = 0.5 / 255) -> Tensor:
    """`img` `[..., C]` warped towards `ref` `[..., C]`, both in [0, 1]. It has no gradient.

    Each round fits every channel of `ref` as a quadratic in the current colours, by least squares,
    and clips the result. A channel's fit leaves out the pixels within `eps` of 0 or 1 in `img`,
    in `ref` or in the current estimate. What the rest do not determine stays as it is.
    """
    if img.dim() == 0 or img.shape[-1:] != ref.shape[-1:] or img.numel() != ref.numel():
        raise BilagridError(f"The image {list(img.shape)} and reference {list(ref.shape)} differ.")
    channels = img.shape[-1]
    estimate = img.reshape(-1, channels).clone(memory_format=torch.contiguous_format)
    size = _CPU_CHUNK_PIXELS if img.is_cpu else _GPU_CHUNK_PIXELS
    pieces = (x.reshape(-1, channels).split(size) for x in (img, ref, estimate))
    chunks = list(zip(*pieces, strict=True))
    count = (channels + 1) * (channels + 2) // 2

    def unclipped(versions: Tensor) -> Tensor:
        return (versions.amin(0) >= eps) & (versions.amax(0) <= 1 - eps)

    for _ in range(num_iters):
        # Normal equations in float64, summed by chunk: memory does not grow with the image.
        gram = img.new_zeros(channels, count, count, dtype=torch.float64)
        moments = img.new_zeros(channels, count, 1, dtype=torch.float64)
        for original, target, current in chunks:
            usable = unclipped(torch.stack([original.T, target.T, current.T]))
            terms = _monomials(current)
            errors = (target.T - terms[-1 - channels : -1]).where(usable, 0)
            gram += (usable.double()[:, None] * terms) @ terms.T
            moments += (errors @ terms.T)[..., None]
        # Fitting the change, with the least norm, gives a flat or clipped image an answer too.
        inverse = torch.linalg.pinv(gram.cpu(), rtol=_RANK_TOLERANCE, hermitian=True)
        change = (inverse @ moments.cpu())[..., 0].to(img.device)
        for _, _, current in chunks:
            current.add_((change @ _monomials(current)).T).clamp_(0, 1)
    return estimate.view(img.shape)


def _monomials(colours: Tensor) -> Tensor:
    """float64 `[K, n]` for `[n, C]`: the products of two channels, the channels, and 1."""
    linear = colours.T.contiguous().nan_to_num(0, 0, 0).double()
    products = [linear[channel] * linear[channel:] for channel in range(len(linear))]
    return torch.cat([*products, linear, torch.ones_like(linear[:1])])
