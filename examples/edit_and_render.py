"""Load a run, edit its splats, render them from a new camera, and back-propagate.

python examples/edit_and_render.py RUN edited.ply
"""

import sys
from dataclasses import replace

import torch

import splatlab


def main(run_folder: str, out: str) -> None:
    run = splatlab.load(run_folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gaussians = run.gaussians.map(lambda values: values.to(device))

    # Keep the more opaque half of the splats.
    opacities = gaussians.logit_opacities
    gaussians = gaussians.map(lambda values: values[opacities >= opacities.median()])

    # Any pinhole camera will do. This one is the first photo's, with a wider lens.
    first = run.cameras[0]
    camera = replace(first, fx=0.7 * first.fx, fy=0.7 * first.fy)

    # Tint the splats that it sees, by gradient descent on their base colour.
    gaussians = gaussians._replace(sh_dc=gaussians.sh_dc.requires_grad_())
    optimizer = torch.optim.Adam([gaussians.sh_dc], lr=0.05)
    orange = torch.tensor([1.0, 0.5, 0.0], device=device)
    for step in range(10):
        image = splatlab.rasterize(gaussians, camera, antialiased=run.antialiased, near=run.near)
        loss = (image.rgb - image.alpha[..., None] * orange).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.6f}")

    splatlab.save(out, gaussians, antialiased=run.antialiased)


if __name__ == "__main__":
    main(*sys.argv[1:])
