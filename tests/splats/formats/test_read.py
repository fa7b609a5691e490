"""Every format that `read_splats` takes, as another tool writes it."""

import gzip
import io
import json
import struct
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from splatlab.errors import SplatlabError
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.splats.formats import read_splats, write_ply
from tests.splats.formats.reference import (
    FRAME,
    assert_close,
    needs_splat_transform,
    random_gaussians,
    read_with_plyfile,
    splat_transform,
)

AS_STORED = WorldFrame(np.zeros(3), 1.0)
FOREIGN = {
    "a.compressed.ply": (),
    "v3.spz": ("--spz-version=3",),
    "v4.spz": (),
    "v2.sog": ("--sog-version=2", "--max-workers=0"),
    "v3.sog": ("--max-workers=0",),
    "a.glb": (),
}


@pytest.fixture(scope="module", params=FOREIGN)
def foreign(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("foreign") / "source.ply"
    write_ply(source, random_gaussians(300), FRAME, antialiased=True)  # two compressed chunks
    return splat_transform(source, request.param, *FOREIGN[request.param])


def assert_read_as_splat_transform_reads(path):
    ours, theirs = read_splats(path, AS_STORED).gaussians, read_with_plyfile(splat_transform(path))
    assert_close(quat_to_matrix(ours.quats), quat_to_matrix(theirs.quats), 1e-4)
    assert_close(ours.logit_opacities.sigmoid(), theirs.logit_opacities.sigmoid(), 1e-4)
    for field in ("means", "log_scales", "sh_dc", "sh_rest"):
        assert_close(getattr(ours, field), getattr(theirs, field), 1e-4)


@needs_splat_transform
def test_splat_transforms_files_are_read_as_it_reads_them(foreign):
    assert_read_as_splat_transform_reads(foreign)
    assert read_splats(foreign).antialiased == (foreign.suffix != ".glb")


@needs_splat_transform
@pytest.mark.parametrize("kept", [0, 10, 0.5, 0.99])
def test_a_cut_off_file_is_named(foreign, tmp_path, kept):
    content, path = foreign.read_bytes(), tmp_path / foreign.name
    path.write_bytes(content[: kept if isinstance(kept, int) else int(kept * len(content))])
    with pytest.raises(SplatlabError, match=foreign.name):
        read_splats(path)


@needs_splat_transform
def test_spz_version_2(tmp_path):
    header = b"NGSP" + struct.pack("<II4B", 2, 20, 1, 20, 0, 0)
    body = np.random.default_rng(0).integers(70, 180, 20 * 28, np.uint8).tobytes()
    (tmp_path / "a.spz").write_bytes(gzip.compress(header + body))
    assert_read_as_splat_transform_reads(tmp_path / "a.spz")


@needs_splat_transform
def test_sog_version_1_zipped_or_not(tmp_path):
    rng = np.random.default_rng(0)
    names = ["means_l", "means_u", "scales", "quats", "sh0", "labels"]
    images = {name: rng.integers(70, 180, (4, 8, 4), np.uint8) for name in names}
    images["palette"] = rng.integers(1, 256, (3, 192, 4), np.uint8)
    images["quats"][..., 3] = rng.integers(252, 256, (4, 8))
    images["labels"][..., 1] = 0

    def part(width, *files):
        bounds = {"mins": [-2] * width, "maxs": [1] * width} if width else {"mins": -1, "maxs": 1}
        return {"shape": [30, 3], "files": [f"{name}.webp" for name in files], **bounds}

    meta = {"means": part(3, "means_l", "means_u"), "shN": part(0, "palette", "labels")}
    meta |= {"scales": part(3, "scales"), "quats": part(0, "quats"), "sh0": part(4, "sh0")}
    with zipfile.ZipFile(tmp_path / "a.sog", "w") as archive:
        archive.writestr("meta.json", json.dumps(meta))
        for name, pixels in images.items():
            Image.fromarray(pixels).save(encoded := io.BytesIO(), "webp", lossless=True)
            archive.writestr(f"{name}.webp", encoded.getvalue())
        archive.extractall(tmp_path)
    assert_read_as_splat_transform_reads(tmp_path / "a.sog")
    assert_close(*(read_splats(tmp_path / name).gaussians for name in ("a.sog", "meta.json")), 0)


def test_one_known_splat_in_a_splat_file(tmp_path):
    record = struct.pack("<6f8B", 1, 2, 3, 0.5, 1, 0, 255, 0, 51, 204, 128, 128, 0, 128)
    (tmp_path / "a.splat").write_bytes(record)
    one = read_splats(tmp_path / "a.splat", AS_STORED).gaussians
    assert one.means.tolist() == [[1, 2, 3]] and one.quats.tolist() == [[0, 0, -1, 0]]
    assert_close(one.log_scales.exp(), torch.tensor([[0.5, 1, 0]]))
    assert_close(0.5 + sh.DC * one.sh_dc[0, 0], torch.tensor([1, 0, 0.2]))
    assert_close(one.logit_opacities.sigmoid(), torch.tensor([0.8]))
    (tmp_path / "a.splat").write_bytes(record[:-1])
    with pytest.raises(SplatlabError, match="multiple of 32"):
        read_splats(tmp_path / "a.splat")


def test_a_later_version_is_refused_by_its_number(tmp_path):
    (tmp_path / "a.spz").write_bytes(b"NGSP" + struct.pack("<II4B", 5, 1, 0, 12, 0, 0))
    (tmp_path / "meta.json").write_text('{"version": 4}')
    for name, message in (("a.spz", "SPZ version 5"), ("meta.json", "SOG version 4")):
        with pytest.raises(SplatlabError, match=message):
            read_splats(tmp_path / name)
