from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchmetrics.functional.image import lpips as reference

from splatlab import Camera, write_scene
from splatlab.config.loader import compose
from splatlab.data.decode import decode
from splatlab.data.load import load_scene
from splatlab.data.tiles import grid_boxes
from splatlab.errors import SplatlabError
from splatlab.metrics import EvaluatedView, RenderedTile
from splatlab.run.final_scores import with_protocols_photos
from splatlab.run.lpips import Lpips
from splatlab.training.protocols import PROTOCOLS
from splatlab.training.scoring import Scorer
from tests.data import captures
from tests.training.oracles import oracle, published_vgg

CPU = torch.device("cpu")
FILES = {"alex": "alexnet-owt-7be5be79.pth", "vgg": "vgg16-397923af.pth"}


@pytest.fixture
def pair():
    """A render in floats, and an 8-bit photo."""
    generator = torch.Generator().manual_seed(0)
    photo = torch.randint(60, 200, (40, 52, 3), generator=generator) / 255
    return photo.roll(1, 0).lerp(photo, 0.8) + 0.01, photo


def scores(protocol, rendered, photo, mask=None, grid=1, lpips=None, fused=False):
    camera = Camera(52, 40, 50, 50, 26, 20, np.eye(4))
    tiles = []
    for own in grid_boxes(camera, grid):
        at = (box := own.grown(10, within=camera.frame)).slices
        part = None if mask is None else mask[at]
        tiles.append(RenderedTile(box, own, rendered[at], photo[at], part, rendered[at]))
    view = EvaluatedView(0, camera.frame, tiles.copy, fused)
    return Scorer(photo.device, PROTOCOLS[protocol], lpips)(view)


@pytest.mark.parametrize("grid", [1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_nerfbaselines_gives_the_same_psnr_and_ssim(pair, grid, masked, monkeypatch):
    metrics, utils = (oracle(f"nerfbaselines.{name}", monkeypatch) for name in ("metrics", "utils"))
    mask = torch.arange(52).expand(40, 52) < (30 if masked else 52)
    rendered, photo = pair[0].numpy(), (255 * pair[1]).round().byte().numpy()
    a, b = (utils.image_to_srgb(x, np.float32) * mask.numpy()[..., None] for x in (rendered, photo))
    found = scores("nerfbaselines", *pair, mask if masked else None, grid)
    assert found["psnr"] == pytest.approx(metrics.psnr(a, b), abs=1e-3)
    assert found["ssim"] == pytest.approx(metrics.ssim(a, b), abs=1e-5)
    assert abs(found["psnr"] - scores("splatlab", *pair)["psnr"]) > 0.01


@pytest.mark.parametrize("grid", [1, 3])
def test_3dgs_scores_saved_pngs_and_pads_ssim_with_zeros(pair, grid):
    a, b = (np.round(255 * image.double().numpy()) / 255 for image in pair)

    def mean(x):
        return gaussian_filter(x, 1.5, mode="constant", radius=5, axes=(0, 1))

    luminance = (2 * mean(a) * mean(b) + 1e-4) / (mean(a) ** 2 + mean(b) ** 2 + 1e-4)
    variances = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
    structure = (2 * (mean(a * b) - mean(a) * mean(b)) + 9e-4) / (variances + 9e-4)
    found = scores("3dgs", *pair, grid=grid)
    assert found["psnr"] == pytest.approx(-10 * np.log10(np.mean((a - b) ** 2)), abs=1e-4)
    assert found["ssim"] == pytest.approx(np.mean(luminance * structure), abs=1e-5)
    assert abs(found["ssim"] - scores("splatlab", *pair)["ssim"]) > 1e-3


@pytest.mark.parametrize("protocol", ["3dgs", "nerfbaselines"])
def test_the_kernel_follows_each_protocol(pair, protocol, kernel_device):
    found = scores(protocol, *(image.to(kernel_device) for image in pair), grid=2, fused=True)
    assert found == pytest.approx(scores(protocol, *pair), abs=1e-4)


@pytest.mark.parametrize("net", FILES)
def test_lpips_equals_torchmetrics_on_torchvisions_network(pair, net, tmp_path, monkeypatch):
    """VGG has its published weights. AlexNet's are seeded noise, in the place of that file."""
    torch.manual_seed(0)
    models = oracle(f"torchvision.models.{'vgg' if net == 'vgg' else 'alexnet'}", monkeypatch)
    with torch.device("meta"):  # the classifier is large, and not used
        features = (models.vgg16() if net == "vgg" else models.alexnet()).features
    for name, value in features.to_empty(device=CPU).named_parameters():
        if net == "vgg":
            value.data.copy_(published_vgg(f"features.{name}"))
        else:
            value.data.normal_(0, 0.1 if "bias" in name else (2 / value[0].numel()) ** 0.5)
    published = models.VGG16_Weights if net == "vgg" else models.AlexNet_Weights
    assert published.IMAGENET1K_V1.url.endswith(f"/{FILES[net]}")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(features.state_dict(prefix="features."), tmp_path / "hub/checkpoints" / FILES[net])
    monkeypatch.setattr(reference, "_get_tv_model_features", lambda *_: features)

    ours, theirs = Lpips(net, CPU), reference._NoTrainLpips(net=net)
    floats = torch.stack(pair).permute(0, 3, 1, 2)[:, None]
    inputs = {
        "splatlab": 2 * floats - 1,
        "nerfbaselines": 2 * (255 * floats + 1e-3).floor() / 255 - 1,
        "3dgs": (255 * floats).round() / 255,
    }
    for protocol, images in inputs.items():
        found = scores(protocol, *pair, grid=2, lpips=ours)["lpips"]
        assert found == pytest.approx(theirs(*images).item(), rel=1e-3)


def test_lpips_asks_for_its_weights_and_fetches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("fetched"))
    weights = tmp_path / "hub/checkpoints" / FILES["alex"]
    with pytest.raises(SplatlabError, match=f"weights are missing.*{weights.name}"):
        Lpips("alex", CPU)
    weights.parent.mkdir(parents=True)
    weights.write_bytes(b"cut off")
    with pytest.raises(SplatlabError, match="Cannot load LPIPS's weights"):
        Lpips("alex", CPU)


@pytest.mark.parametrize("name", ["3dgs", "nerfbaselines"])
def test_a_protocol_takes_mipnerf360s_reduced_photos_or_says_that_it_would(name, tmp_path):
    scene = captures.write_colmap(tmp_path / "room")
    for photo in captures.NAMES:
        captures.save(scene / "images_2" / photo, captures.noise(0, (24, 16)))
    config = compose([f"data.path={scene}", f"trainer.protocol={name}"])
    data, departures = with_protocols_photos(config).data, PROTOCOLS[name].departures
    assert load_scene(data).photos[0].camera.width == 24 and not departures(data, load_scene(data))

    config.data = replace(config.data, downscale=1, test_every=2)
    assert with_protocols_photos(config) == config
    size, split = departures(config.data, load_scene(config.data))
    assert "from images_2" in size and "every 8th" in split


@pytest.mark.parametrize(
    ("name", "size"), [("3dgs", (1600, 1066)), ("nerfbaselines", (1920, 1280))]
)
def test_only_3dgs_shrinks_wide_photos(name, size, tmp_path):
    pose = np.eye(4)
    cameras = [Camera(1920, 1280, 900, 900, 960, 640, pose + np.eye(4, k=3) * x) for x in range(2)]
    images = [np.full((1280, 1920, 3), 100 * x, np.uint8) for x in range(2)]
    path = write_scene(tmp_path / "wide", cameras, images)
    data = with_protocols_photos(compose([f"data.path={path}", f"trainer.protocol={name}"])).data
    scene = load_scene(replace(data, random_points=100))
    camera = scene.photos[0].camera
    assert decode(scene.photos[0].source).rgb.shape[1::-1] == (camera.width, camera.height) == size
    assert camera.fx == pytest.approx(900 * size[0] / 1920)
    assert not PROTOCOLS[name].departures(data, scene)
