import pytest
import torch

from splatlab.data.coarse import resized
from splatlab.data.pixels import Pixels
from splatlab.ops.shrink import shrink
from tests.splats import cases


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("size", [(63, 46), (25, 18), (11, 14)])  # no centre lies on an edge
def test_shrinking_on_the_device_matches_opencv(kernel_device, extras, size):
    camera = cases.random_camera(75, 54)
    pixels = cases.random_pixels(camera, extras)
    _, expected = resized(camera, pixels, size)
    shrunk = Pixels(*shrink(*pixels.map(lambda layer: layer.to(kernel_device)), size))
    rgb, alpha, mask, depth = shrunk.map(torch.Tensor.cpu)
    for found, wanted in ((rgb, expected.rgb), (alpha, expected.alpha))[: 1 + extras]:
        errors = (found.float() - wanted).abs()
        assert errors.max() <= 1 and errors.mean() < 0.01
    if extras:
        assert torch.equal(mask, expected.mask) and not mask.all()
        assert torch.equal(depth, expected.depth)
