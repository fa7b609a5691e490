import pytest
import torch

from splatlab.geometry.camera import Box
from splatlab.losses import PhotometricLoss, Target
from splatlab.ops.photometric import Photo
from splatlab.ops.screen import Rendering
from tests.splats import cases
from tests.splats.cases import assert_near


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("width", "height", "own"),
    [(11, 11, None), (64, 32, None), (77, 45, Box(10, 0, 67, 35)), (33, 70, Box(0, 10, 33, 70))],
)
def test_the_cuda_loss_equals_its_reference(kernel_device, width, height, own, extras):
    camera = cases.random_camera(width, height)
    pixels = cases.random_pixels(camera, extras)
    layers = torch.rand(height, width, 4, generator=torch.Generator().manual_seed(1))
    layers[..., :3] = 0.5 * layers[..., :3] + pixels.rgb / 510

    def differentiate(use_cuda, device, dtype):
        on_device = pixels.map(lambda layer: layer.to(device))
        photo = Photo(*on_device[:3], (0.3, 0.0, 0.8) if extras else (0.0, 0.0, 0.0))
        target = Target(photo, None, own or camera.frame, 0.01, 0.02, 0)
        values, totals = layers.to(device, dtype), torch.ones(2, device=device, dtype=dtype)
        rendering = Rendering(values[..., :3], values[..., 3])
        grad = PhotometricLoss(0.3, use_cuda).differentiate(rendering, target, totals)
        return totals, torch.cat([grad.rgb, grad.alpha[..., None]], -1)

    totals, grad = differentiate(True, kernel_device, torch.float32)
    expected_totals, expected = differentiate(False, "cpu", torch.float64)
    assert totals.tolist() == pytest.approx(expected_totals.tolist(), rel=1e-5)
    assert_near(grad, expected, 1e-5)
    assert not grad.cpu()[expected == 0].any()
