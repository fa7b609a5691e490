"""A whole photo's loss in plain autograd: every splat against every pixel, no tiles, no bins.

It shares no arithmetic with splatlab.
"""

import math

import torch
import torch.nn.functional as F


def skew(v):
    x, y, z = v.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def harmonics(directions, degree):
    """From the associated Legendre functions, with the Condon-Shortley phase."""
    x, y, z = F.normalize(directions, dim=-1).unbind(-1)
    basis = []
    for n in range(degree + 1):
        for m in range(-n, n + 1):
            k = abs(m)
            before, legendre = 0, (-1) ** k * math.prod(range(1, 2 * k, 2)) + 0 * z
            for i in range(k + 1, n + 1):
                following = ((2 * i - 1) * z * legendre - (i + k - 1) * before) / (i - k)
                before, legendre = legendre, following
            real, imaginary = 1, 0
            for _ in range(k):
                real, imaginary = real * x - imaginary * y, real * y + imaginary * x
            norm = (2 * n + 1) / (4 * math.pi) * math.factorial(n - k) / math.factorial(n + k)
            basis.append(
                math.sqrt(norm * (2 if m else 1)) * legendre * (imaginary if m < 0 else real)
            )
    return torch.stack(basis, -1)


def render(g, camera, cam_to_world, antialiased):
    """Colour, alpha, depth, each splat's offsets to the pixels [N, H, W, 2], and which are seen."""
    rotation, eye = cam_to_world[:3, :3].T, cam_to_world[:3, 3]
    x, y, z = ((g.means - eye) @ rotation.T).unbind(-1)
    q = F.normalize(g.quats, dim=-1)
    cross = skew(q[:, 1:])
    turn = torch.eye(3) + 2 * q[:, :1, None] * cross + 2 * cross @ cross
    covariance = turn @ torch.diag_embed((2 * g.log_scales).exp()) @ turn.mT

    c = camera
    tx = (x / z).clamp((-c.cx - 0.15 * c.width) / c.fx, (1.15 * c.width - c.cx) / c.fx)
    ty = (y / z).clamp((-c.cy - 0.15 * c.height) / c.fy, (1.15 * c.height - c.cy) / c.fy)
    jacobian = torch.stack([c.fx / z, 0 * z, -c.fx * tx / z, 0 * z, c.fy / z, -c.fy * ty / z], -1)
    jacobian = jacobian.view(-1, 2, 3) @ rotation
    sharp = jacobian @ covariance @ jacobian.mT
    blurred = sharp + 0.3 * torch.eye(2, dtype=sharp.dtype)
    opacity = g.logit_opacities.sigmoid()
    if antialiased:
        opacity = opacity * (sharp.det() / blurred.det()).sqrt()

    center = torch.stack([c.fx * x / z + c.cx, c.fy * y / z + c.cy], -1)
    pixels = torch.meshgrid(torch.arange(c.width), torch.arange(c.height), indexing="xy")
    offsets = center[:, None, None] - (torch.stack(pixels, -1) + 0.5)
    offsets.retain_grad()
    power = torch.einsum("nhwi,nij,nhwj->nhw", offsets, blurred.inverse(), offsets)
    alpha = (opacity[:, None, None] * (-power / 2).exp()).clamp(max=0.999)
    alpha = alpha * (alpha >= 1 / 255) * (z >= 0.01)[:, None, None]

    order = z.argsort()
    alpha = alpha[order]
    after = (1 - alpha).cumprod(0)
    weights = alpha * after / (1 - alpha) * (after > 1e-4)
    coefficients = torch.cat([g.sh_dc, g.sh_rest], 1)
    color = torch.einsum("nk,nkc->nc", harmonics(g.means - eye, g.sh_degree), coefficients) + 0.5
    rgb = torch.einsum("nhw,nc->hwc", weights, color.relu()[order])
    depth = torch.einsum("nhw,n->hw", weights, z[order])

    reach = (2 * (255 * opacity).log()[:, None] * blurred.diagonal(dim1=1, dim2=2)).sqrt().ceil()
    inside = (center + reach > 0) & (center - reach < torch.tensor([c.width, c.height]))
    return rgb, weights.sum(0), depth, offsets, inside.all(-1) & (z >= 0.01)


def slice_grid(grid, rgb):
    height, width = rgb.shape[:2]
    axes = (torch.linspace(0, 1, size, dtype=rgb.dtype) for size in (width, height))
    grey = rgb @ rgb.new_tensor([0.299, 0.587, 0.114])
    at = torch.stack([*torch.meshgrid(*axes, indexing="xy"), grey], -1) * 2 - 1
    affine = F.grid_sample(grid[None], at[None, None], padding_mode="border", align_corners=True)
    affine = affine[0, :, 0].permute(1, 2, 0).unflatten(-1, (3, 4))
    return (affine[..., :3] @ rgb[..., None])[..., 0] + affine[..., 3]


def total_variation(grid):
    return sum(grid.diff(dim=axis).square().mean() for axis in (1, 2, 3))


def ssim(a, b):
    line = (-((torch.arange(11, dtype=a.dtype) - 5) ** 2) / 4.5).exp()
    window = torch.outer(line, line)[None, None] / line.sum() ** 2

    def mean(image):
        return F.conv2d(image.permute(2, 0, 1)[:, None], window)[:, 0]

    ma, mb = mean(a), mean(b)
    variances, covariance = mean(a * a) - ma**2 + mean(b * b) - mb**2, mean(a * b) - ma * mb
    luminance = (2 * ma * mb + 1e-4) / (ma**2 + mb**2 + 1e-4)
    return (luminance * (2 * covariance + 9e-4) / (variances + 9e-4)).mean(0)


def image_loss(rgb, alpha, depth, pixels, background, depth_weight):
    background = rgb.new_tensor(background)
    rendered = rgb + (1 - alpha[..., None]) * background
    photo = pixels.rgb.double() / 255
    if pixels.alpha is not None:
        cover = pixels.alpha[..., None].double() / 255
        photo = photo * cover + background * (1 - cover)
    mask = torch.ones_like(alpha, dtype=torch.bool) if pixels.mask is None else pixels.mask
    windows = F.max_pool2d((~mask)[None].float(), 11, stride=1)[0] == 0
    loss = 0.8 * (rendered - photo)[mask].abs().mean() + 0.2 * (
        1 - ssim(rendered, photo)[windows].mean()
    )
    if pixels.depth is not None:
        known = mask & (pixels.depth > 0)
        inverse = alpha[known] / depth[known].clamp_min(1e-6)
        loss = loss + depth_weight * (inverse - 1 / pixels.depth[known].double()).abs().mean()
    return loss
