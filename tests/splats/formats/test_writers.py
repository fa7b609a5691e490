import gzip
import json
import struct

import numpy as np
import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.geometry import sh
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.ops.blend import blend
from splatlab.ops.projection import project
from splatlab.ops.screen import Channels
from splatlab.splats.formats import (
    common,
    read_splats,
    write_glb,
    write_ply,
    write_splat,
    write_spz,
)
from tests.splats.formats.reference import (
    FRAME,
    SURVEY_FRAME,
    assert_close,
    in_input_frame,
    needs_splat_transform,
    random_gaussians,
    read_with_plyfile,
    splat_transform,
)

WRITERS = {"ply": write_ply, "splat": write_splat, "spz": write_spz}
FRAMES = {
    "plain": FRAME,
    "survey": SURVEY_FRAME,
    "tiny": WorldFrame(FRAME.origin / 1000, FRAME.scale * 1000),
    "huge": WorldFrame(FRAME.origin * 1e6, FRAME.scale / 1e6),
}
# Half a step of each format, for log scales, rotation matrices, opacities and SH DC.
TOLERANCES = {
    "ply": (1e-5, 1e-5, 1e-5, 1e-5),
    "splat": (1e-5, 0.03, 0.002, 0.007),  # readers differ by half a step on a quaternion's zero
    "spz": (0.0313, 0.005, 0.002, 0.0131),
}
every_format = pytest.mark.parametrize("suffix", WRITERS)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(common, "CHUNK_ROWS", 16)


def apply_record(splats, path):
    record = path.with_name(f"{path.name}.offset.json")
    if not record.exists():
        return splats
    fields = json.loads(record.read_text())
    means = splats.means * fields["scale"] + torch.tensor(fields["offset"], dtype=torch.float64)
    return splats._replace(means=means, log_scales=splats.log_scales + np.log(fields["scale"]))


@pytest.mark.parametrize("degree", range(4))
def test_ply_has_the_inria_layout_in_the_input_frame(tmp_path, degree):
    gaussians, path = random_gaussians(degree=degree), tmp_path / "a.ply"
    assert write_ply(path, gaussians.map(torch.nn.Parameter), FRAME) == 50
    assert_close(read_with_plyfile(path), in_input_frame(gaussians, FRAME))
    vertex = pytest.importorskip("plyfile").PlyData.read(path)["vertex"].data
    assert " ".join(vertex.dtype.names[:9]) == "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2"
    assert " ".join(vertex.dtype.names[-8:-3]) == "opacity scale_0 scale_1 scale_2 rot_0"
    assert list(tmp_path.iterdir()) == [path]


def render(splats, center):
    """From a camera that looks along z."""
    pose = np.eye(4)
    pose[:3, 3] = center
    camera = Camera(32, 32, 40.0, 40.0, 16.0, 16.0, pose)
    shape = (splats.means, splats.quats, splats.log_scales.exp(), splats.logit_opacities.sigmoid())
    seen = project(*shape, torch.from_numpy(camera.world_to_cam), camera, False, False)
    coefficients = torch.cat([splats.sh_dc, splats.sh_rest], 1)
    colors = 0.5 + sh.evaluate(3, splats.means - torch.from_numpy(center), coefficients)
    columns = [seen.means, seen.conics, seen.opacities, colors, seen.depths, seen.radii]
    return blend(torch.column_stack(columns), camera.frame, Channels()).rendering.rgb


def test_the_ply_seen_from_the_input_camera_matches_the_training_render(tmp_path):
    gaussians, center = random_gaussians(), np.array([0.1, 0.2, -3])
    write_ply(tmp_path / "a.ply", gaussians, FRAME)
    trained = render(gaussians.map(torch.Tensor.double), center)
    assert trained.std() > 0.05
    exported = render(read_with_plyfile(tmp_path / "a.ply"), FRAME.to_input(center))
    assert_close(exported, trained, 1e-4)


@needs_splat_transform
@every_format
@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_splat_transform_reads_the_same_splats(tmp_path, suffix, frame):
    gaussians, path = random_gaussians(), tmp_path / f"a.{suffix}"
    assert WRITERS[suffix](path, gaussians, frame) == 50
    read = apply_record(read_with_plyfile(splat_transform(path)), path)
    expected = in_input_frame(gaussians, frame)
    if suffix == "splat":
        visibility = expected.log_scales.exp().prod(1) * expected.logit_opacities.sigmoid()
        expected = expected.map(lambda values: values[visibility.argsort(descending=True)])
    else:
        assert_close(read.sh_rest[:, :3], expected.sh_rest[:, :3], 0.0313)
        assert_close(read.sh_rest, expected.sh_rest, 0.0626 if suffix == "spz" else 1e-6)
    scale, rotation, opacity, color = TOLERANCES[suffix]
    assert_close(read.means, expected.means, 1e-6 / frame.scale)
    assert_close(read.log_scales, expected.log_scales, scale)
    assert_close(quat_to_matrix(read.quats), quat_to_matrix(expected.quats), rotation)
    assert_close(read.logit_opacities.sigmoid(), expected.logit_opacities.sigmoid(), opacity)
    assert_close(read.sh_dc, expected.sh_dc, color)


@needs_splat_transform
@pytest.mark.parametrize("suffix", ["ply", "spz"])
def test_splat_transform_sees_the_antialiasing_flag(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    WRITERS[suffix](path, random_gaussians(degree=0), FRAME, antialiased=True)
    assert b"SplatRenderMode: mip" in splat_transform(path).read_bytes()


def test_splat_and_spz_bytes_of_one_known_splat(tmp_path):
    one = random_gaussians(1, degree=0)._replace(
        means=torch.tensor([[0.25, 0.0, -0.5]]),
        log_scales=torch.full((1, 3), 0.25).log(),
        quats=torch.tensor([[0.0, -3.0, 0.0, 4.0]]),
        logit_opacities=torch.tensor([4.0]).log(),
        sh_dc=torch.tensor([[[1.0, -1.0, 9.0]]]),
    )
    write_splat(tmp_path / "a.splat", one, FRAME)
    fields = struct.unpack("<6f8B", (tmp_path / "a.splat").read_bytes())
    assert fields == pytest.approx((4, -2, -1, 1, 1, 1, 199, 56, 255, 204, 128, 51, 128, 230))

    write_spz(tmp_path / "a.spz", one, FRAME)
    assert gzip.decompress((tmp_path / "a.spz").read_bytes()) == b"".join(
        [
            b"NGSP" + struct.pack("<II4B", 3, 1, 0, 20, 0, 0),
            *((value << 20).to_bytes(3, "little", signed=True) for value in (4, -2, -1)),
            bytes([204, 166, 89, 255, 160, 160, 160]),
            struct.pack("<I", 2 << 30 | (512 + 434) << 20),
        ]
    )


@every_format
def test_non_finite_splats_are_dropped_and_counted(tmp_path, suffix, caplog):
    gaussians = random_gaussians()
    WRITERS[suffix](tmp_path / "clean", gaussians.map(lambda values: values[18:]), FRAME)
    for field, values in enumerate(gaussians):
        for row, bad in enumerate((torch.nan, torch.inf, -torch.inf)):
            values.view(50, -1)[3 * field + row, -1] = bad
    assert WRITERS[suffix](tmp_path / "mended", gaussians, FRAME) == 32
    assert (tmp_path / "mended").read_bytes() == (tmp_path / "clean").read_bytes()
    assert "18 of 50" in caplog.text


def test_no_splats_make_valid_files(tmp_path):
    for suffix, write in WRITERS.items():
        assert write(tmp_path / f"a.{suffix}", random_gaussians(0), FRAME) == 0
    assert read_with_plyfile(tmp_path / "a.ply").sh_rest.shape == (0, 15, 3)
    assert (tmp_path / "a.splat").read_bytes() == b""
    assert len(gzip.decompress((tmp_path / "a.spz").read_bytes())) == 16


def test_a_zero_quaternion_is_no_rotation(tmp_path):
    write_ply(tmp_path / "a.ply", random_gaussians(1)._replace(quats=torch.zeros(1, 4)), FRAME)
    assert read_with_plyfile(tmp_path / "a.ply").quats.tolist() == [[1, 0, 0, 0]]


def test_spz_leaves_out_a_stray_splat_rather_than_blur_the_rest(tmp_path, caplog):
    gaussians = random_gaussians()
    write_spz(tmp_path / "clean", gaussians.map(lambda values: values[1:]), FRAME)
    gaussians.means[0, 1] = -1e9
    assert write_spz(tmp_path / "stray", gaussians, FRAME) == 49
    assert (tmp_path / "stray").read_bytes() == (tmp_path / "clean").read_bytes()
    assert "too far" in caplog.text


def test_a_far_scene_keeps_its_precision_through_the_offset(tmp_path):
    gaussians, path = random_gaussians(), tmp_path / "a.ply"
    write_ply(path, gaussians, SURVEY_FRAME)
    read = apply_record(read_with_plyfile(path), path)
    assert_close(read, in_input_frame(gaussians, SURVEY_FRAME), 2e-6)


@every_format
def test_a_stale_offset_is_removed(tmp_path, suffix):
    WRITERS[suffix](tmp_path / "a", random_gaussians(), SURVEY_FRAME)
    assert (tmp_path / "a.offset.json").exists()
    WRITERS[suffix](tmp_path / "a", random_gaussians(), FRAME)
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


@every_format
def test_a_failed_write_leaves_the_old_files(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    WRITERS[suffix](tmp_path / "a", random_gaussians(), SURVEY_FRAME)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(SplatlabError, match="Cannot write"):
            WRITERS[suffix](tmp_path / "a", random_gaussians(), FRAME)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.gpu
@every_format
def test_export_from_the_gpu_takes_no_memory_there(tmp_path, suffix):
    on_gpu = random_gaussians().map(torch.Tensor.cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    WRITERS[suffix](tmp_path / "gpu", on_gpu, FRAME)
    assert torch.cuda.max_memory_allocated() == before
    WRITERS[suffix](tmp_path / "cpu", random_gaussians(), FRAME)
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()


@pytest.mark.parametrize("suffix", ["ply", "spz"])
def test_reading_in_chunks_changes_nothing(tmp_path, monkeypatch, suffix):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}", random_gaussians(), FRAME)
    in_chunks = read_splats(path, FRAME).gaussians
    monkeypatch.setattr(common, "CHUNK_ROWS", 50)
    assert all(map(torch.equal, in_chunks, read_splats(path, FRAME).gaussians))


def test_gltf_refuses_too_many_splats_before_it_copies_them(tmp_path):
    many = random_gaussians().map(lambda values: values[:1].expand(10**10, *values.shape[1:]))
    with pytest.raises(SplatlabError, match="limit of 4 GiB"):
        write_glb(tmp_path / "a.glb", many, FRAME)
