import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from splatlab.bilagrid import (
    BilateralGrid,
    bilateral_grid_tv_loss,
    color_affine_transform,
    fused_bilagrid_sample,
    slice,
    total_variation_loss,
)
from splatlab.errors import SplatlabError
from splatlab.files import resource_dir
from splatlab.ops.bilagrid import library, reference
from tests.ops.bilagrid.reference import (
    assert_near,
    random_rgb,
    random_xy,
    reference_maps,
    reference_slice,
    regular_xy,
    with_gradients,
)

GRID = (8, 3, 5)

# The pixels' shape, grid_idx, and the same indices in a shape that broadcasts to the pixels.
RAYS = torch.arange(2 * 6 * 7).view(2, 6, 7) % 3
FORMS = {
    "rays of one grid": ((7,), torch.tensor([1]), torch.tensor(1)),
    "a grid for each ray": ((7,), RAYS[0, 0, :, None], RAYS[0, 0]),
    "image with a plain int": ((6, 7), 2, torch.tensor(2)),
    "a grid for each row": ((6, 7), RAYS[0, :, :1, None].int(), RAYS[0, :, :1]),
    "batch with a scalar": ((2, 6, 7), torch.tensor(1), torch.tensor(1)),
    "batch [B]": ((2, 6, 7), torch.tensor([2, 0]), torch.tensor([2, 0])[:, None, None]),
    "batch [B, 1]": ((2, 6, 7), RAYS[0, :2, :1], RAYS[0, :2, :1, None]),
    "batch expanded": (
        (2, 6, 7),
        RAYS[0, :2, :1, None, None].expand(2, 6, 7, 1),
        RAYS[0, :2, :1, None],
    ),
    "a grid for each pixel": ((2, 6, 7), RAYS[..., None], RAYS),
    "five axes": ((2, 2, 6, 7), torch.tensor([2, 1]), torch.tensor([2, 1]).view(2, 1, 1, 1)),
}


def correct(grids, rgb, xy=None, *, index, **options):
    return slice(SimpleNamespace(grids=grids), xy, rgb, index, **options)["rgb"]


def check_form(device, form, regular):
    pixels, index, spread = FORMS[form]
    inputs = [torch.randn(3, 12, *GRID), random_rgb(*pixels, levels=GRID[0])]
    inputs += [] if regular else [random_xy(*pixels, grid=GRID)]
    lattice = regular_xy(pixels[-1], (1, *pixels)[-2]).squeeze(0).expand(*pixels, 2)
    index = index.to(device) if isinstance(index, torch.Tensor) else index
    assert_near(
        with_gradients(lambda *x: correct(*x, index=index), *(x.to(device) for x in inputs)),
        with_gradients(
            lambda grids, rgb, xy=lattice: reference_slice(grids, rgb, spread, xy),
            *(x.double() for x in inputs),
        ),
    )


@pytest.mark.parametrize("regular", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_argument_forms_on_the_cpu(form, regular):
    check_form("cpu", form, regular)


@pytest.mark.parametrize("regular", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_argument_forms_on_kernels(on_kernels, form, regular):
    check_form(on_kernels, form, regular)


def test_starts_at_identity():
    module, rgb = BilateralGrid(2, grid_X=5, grid_Y=4, grid_W=3), torch.rand(2, 6, 7, 3)
    assert module.grids.shape == (2, 12, 3, 4, 5)
    assert module.tv_loss() == 0
    assert_near([module(None, rgb)], [rgb], 1e-6)


def test_affine_maps_are_computed_when_read(monkeypatch):
    grids, rgb = torch.randn(2, 12, *GRID).double(), torch.rand(6, 7, 3).double()
    result = slice(SimpleNamespace(grids=grids), None, rgb, 1)
    with monkeypatch.context() as patch:
        patch.delattr(reference, "affine_maps")
        assert list(result) == ["rgb", "rgb_affine_mats"] and "rgb_affine_mats" in result
        assert result.get("other") is None
    expected = reference_maps(grids, rgb, torch.tensor(1), regular_xy(7, 6))
    assert_near([result["rgb_affine_mats"]], [expected], 1e-12)


def test_patches_equal_crops_of_the_photo(on_kernels):
    grids, photo = torch.randn(2, 12, *GRID), torch.rand(1, 20, 30, 3)
    offsets = torch.tensor([[[0, 0], [21, 13], [7, 2]]], dtype=torch.int32)

    def crops(image):
        return torch.stack([image[0, y : y + 7, x : x + 9] for x, y in offsets[0].tolist()])

    inputs = (x.to(on_kernels) for x in (grids, crops(photo)))
    found = correct(*inputs, index=1, actual_height=20, actual_width=30, patch_offsets=offsets)
    assert_near([found], [crops(correct(grids.double(), photo, index=1))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_strided_and_half_input(on_kernels, dtype):
    grids = torch.randn(2, *GRID, 12, device=on_kernels).permute(0, 4, 1, 2, 3).to(dtype)
    rgb = torch.rand(2, 4, 6, 7, device=on_kernels).permute(0, 2, 3, 1).to(dtype)[..., :3]
    xy = torch.rand(1, 6, 7, 2, device=on_kernels).to(dtype)

    def loss(grids, rgb, xy):
        out = correct(grids, rgb, index=1) + correct(grids, rgb, xy, index=0)
        return out + total_variation_loss(grids)

    out, *gradients = with_gradients(loss, grids, rgb, xy)
    expected = with_gradients(loss, grids.double(), rgb.double(), xy.double())
    assert out.dtype == torch.float32 and all(g.dtype == dtype for g in gradients)
    assert_near([out], expected[:1])
    assert_near(gradients, expected[1:], max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("shape", [(0,), (0, 4, 5), (2, 0, 5)])
def test_empty_input(on_kernels, shape):
    for dtype in (torch.float32, torch.float64):
        grids = torch.randn(2, 12, *GRID, device=on_kernels, dtype=dtype)
        rgb, index = grids.new_empty(*shape, 3), grids.new_zeros(shape[0], 1, dtype=torch.long)
        out, d_grids, _ = with_gradients(lambda g, c, i=index: correct(g, c, index=i), grids, rgb)
        assert out.shape == rgb.shape and not d_grids.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rgb": torch.rand(3)}, "rgb must be"),
        ({"rgb": torch.rand(2, 4, 5, 4)}, "rgb must be"),
        ({"rgb": torch.zeros(2, 4, 5, 3, dtype=torch.uint8)}, "rgb must be"),
        ({"rgb": torch.rand(2, 4, 5, 3, device="meta")}, "rgb is on meta"),
        ({"xy": torch.rand(2, 5, 4, 2)}, "xy .* does not fit"),
        ({"grid_idx": torch.tensor([0, 1, 0])}, "grid_idx .* does not fit"),
        ({"grid_idx": torch.tensor([0.0])}, "must be integers"),
        ({"grid_idx": torch.tensor([0, 3])}, "index 3 is not from 0 to 2"),
        ({"grid_idx": -1}, "index -1"),
        ({"bil_grids": SimpleNamespace(grids=torch.rand(3, 9, 2, 2, 2))}, "Grids must be"),
        ({"patch_offsets": torch.zeros(2, 2).int()}, "needs both"),
        ({"patch_offsets": torch.ones(3, 2).int(), "actual_height": 9, "actual_width": 9}, "each"),
        (
            {"patch_offsets": torch.ones(2, 2).int(), "actual_height": 9, "actual_width": 5},
            "leaves",
        ),
        (
            {"patch_offsets": torch.ones(2, 2).int(), "actual_height": 3, "actual_width": 9},
            "larger",
        ),
    ],
)
def test_wrong_arguments(change, message):
    good = {"bil_grids": BilateralGrid(3), "xy": None, "rgb": torch.rand(2, 4, 5, 3), "grid_idx": 0}
    with pytest.raises(SplatlabError, match=message):
        slice(**good | change)


def test_a_second_derivative_is_refused(on_kernels):
    rgb = torch.rand(6, 7, 3, device=on_kernels, requires_grad=True)
    out = correct(torch.randn(1, 12, *GRID, device=on_kernels), rgb, index=0)
    (d_rgb,) = torch.autograd.grad(out.square().sum(), rgb, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        d_rgb.sum().backward()


def test_too_small_a_grid():
    with pytest.raises(ValueError, match="at least one node"):
        BilateralGrid(1, grid_W=0)


@pytest.mark.parametrize("nodes", [(8, 1, 1), (8, 3, 1), (1, 3, 5), (1, 1, 1)])
def test_axes_of_one_node(on_kernels, nodes):
    assert BilateralGrid(2, *reversed(nodes)).grids.shape == (2, 12, *nodes)
    inputs = torch.randn(2, 12, *nodes), random_rgb(6, 7, levels=GRID[0])

    def found(grids, rgb):
        return correct(grids, rgb, index=1) + total_variation_loss(grids)

    def expected(grids, rgb):
        corrected = reference_slice(grids, rgb, torch.tensor(1), regular_xy(7, 6))
        return corrected + reference.total_variation(grids)

    assert_near(
        with_gradients(found, *(x.to(on_kernels) for x in inputs)),
        with_gradients(expected, *(x.double() for x in inputs)),
    )


def test_the_peers_other_functions():
    module, rgb, xy = BilateralGrid(2), torch.rand(2, 3, 6, 7, 3), torch.rand(2, 3, 6, 7, 2)
    grids = module.grids.data.normal_()
    # The peers' own recipe: the guidance is the third coordinate of `grid_sample`.
    at = torch.cat([2 * xy - 1, module.rgb2gray(rgb)], -1)
    maps = torch.nn.functional.grid_sample(grids, at, align_corners=True, padding_mode="border")
    expected = color_affine_transform(maps.movedim(1, -1).unflatten(-1, (3, 4)), rgb)
    assert_near([fused_bilagrid_sample(grids, xy, rgb)], [expected])

    offsets = torch.tensor([2, 1]).expand(2, 3, 2)
    patches = fused_bilagrid_sample(grids, None, rgb[:, :, 1:, 2:], False, 6, 7, offsets)
    assert_near([patches], [fused_bilagrid_sample(grids, None, rgb)[:, :, 1:, 2:]])

    model, config = SimpleNamespace(bil_grids=[module] * 2), SimpleNamespace(bilgrid_tv_loss_mult=5)
    assert_near([bilateral_grid_tv_loss(model, config)], [10 * module.tv_loss()])


@pytest.mark.parametrize(
    "read",
    [
        dict,
        dict.copy,
        lambda result: {**result},
        lambda result: result | {},
        lambda result: dict(result.items()),
        lambda result: {key: result.pop(key) for key in list(result)},
        lambda result: pickle.loads(pickle.dumps(result)),
    ],
)
def test_the_result_is_a_dict_however_it_is_read(read):
    result = slice(BilateralGrid(1), None, torch.rand(6, 7, 3), 0)
    assert isinstance(result, dict)
    result["own"] = torch.zeros(1)
    shapes = {key: value.shape for key, value in read(result).items()}
    assert shapes == {"rgb": (6, 7, 3), "rgb_affine_mats": (6, 7, 3, 4), "own": (1,)}


@pytest.mark.parametrize(
    "extra", [{}, {"0.rgb2gray_weight": torch.tensor([[0.299, 0.587, 0.114]])}]
)
def test_loads_the_peers_state_dicts(extra):
    saved = {"0.grids": torch.randn(2, 12, 8, 16, 16), **extra}
    model = torch.nn.Sequential(BilateralGrid(2))
    model.load_state_dict(saved, strict=True)
    assert torch.equal(model[0].grids, saved["0.grids"]) and len(saved) == 1 + len(extra)
    assert set(model.state_dict()) == {"0.grids", "0.rgb2gray_weight"}  # as Nerfstudio demands


def test_import_loads_no_framework():
    code = "import sys, splatlab.bilagrid; print(*{name.split('.')[0] for name in sys.modules})"
    root = resource_dir("csrc").parent
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert "torch" in loaded
    assert not {"lightning", "hydra", "omegaconf", "wandb", "gsplat"} & set(loaded)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("regular", [True, False])
def test_slice_passes_opcheck(device, regular):
    grids = torch.randn(3, 12, *GRID, device=device, requires_grad=True)
    rgb = torch.rand(2, 6, 7, 3, device=device, requires_grad=True)
    xy = None if regular else torch.rand(2, 6, 7, 2, device=device, requires_grad=True)
    index = torch.tensor([2, 0], device=device)
    torch.library.opcheck(library.slice_op, (grids, rgb, index, xy, None, 7, 6))


@pytest.mark.parametrize("device", DEVICES)
def test_total_variation_passes_opcheck(device):
    grids = torch.randn(3, 12, *GRID, device=device, requires_grad=True)
    torch.library.opcheck(library.variation_op, (grids,))


def check_compiled(device, backend):
    torch.compiler.reset()
    module = BilateralGrid(3, *reversed(GRID)).to(device)
    module.grids.data.normal_()
    index = torch.tensor([[2], [0]], device=device)

    def loss(rgb, xy):
        regular, scattered = slice(module, None, rgb, index), slice(module, xy, rgb, index[0])
        return regular["rgb"] * scattered["rgb"] + module.tv_loss()

    def run(function, *inputs):
        module.zero_grad()
        inputs = [x.clone().requires_grad_() for x in inputs]
        out = function(*inputs)
        out.square().sum().backward()
        return out, module.grids.grad, *(x.grad for x in inputs)

    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for height in (6, 9) if backend == "aot_eager" else (6,):  # a second size makes it dynamic
        inputs = (
            torch.rand(2, height, 7, 3, device=device),
            torch.rand(2, height, 7, 2, device=device),
        )
        assert_near(run(compiled, *inputs), run(loss, *inputs))


def test_compiles_as_one_graph():
    check_compiled("cpu", "aot_eager")


def test_compiles_around_the_kernels(on_kernels):
    check_compiled(on_kernels, "aot_eager")


@pytest.mark.gpu
def test_compiles_with_inductor():
    with torch._inductor.config.patch(compile_threads=1):  # a worker pool is slow to start
        check_compiled("cuda", "inductor")


@pytest.mark.gpu
def test_never_synchronises():
    module = BilateralGrid(3).cuda()
    rgb = torch.rand(2, 40, 50, 3, device="cuda", requires_grad=True)
    xy = torch.rand(2, 40, 50, 2, device="cuda", requires_grad=True)
    index, offsets = torch.tensor([[2], [0]]).cuda(), torch.ones(2, 2).int().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [
            slice(module, None, rgb, index),
            slice(module, None, rgb, 1),
            slice(module, xy, rgb, index),
            slice(module, None, rgb, index, False, 60, 60, offsets),
        ]
        (sum(result["rgb"].sum() for result in results) + module.tv_loss()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near([rgb.grad], [torch.full_like(rgb, 4)])
