import logging

import numpy as np
import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.splats.formats import read_ply, read_splats, write_ply
from tests.data.captures import write_colmap
from tests.run.runs import run
from tests.splats.formats.reference import FRAME, SURVEY_FRAME, assert_close, random_gaussians

plyfile = pytest.importorskip("plyfile")


def unit_gaussians(rows=50, degree=3):
    gaussians = random_gaussians(rows, degree)
    return gaussians._replace(quats=torch.nn.functional.normalize(gaussians.quats))


def columns_of(path, degree=3):
    write_ply(path, unit_gaussians(degree=degree), FRAME)
    vertex = plyfile.PlyData.read(path)["vertex"].data
    return {name: np.array(vertex[name]) for name in vertex.dtype.names}


def element(name, columns):
    return plyfile.PlyElement.describe(np.rec.fromarrays(columns.values(), names=[*columns]), name)


def save(path, columns, **options):
    plyfile.PlyData([element("vertex", columns)], **options).write(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.ply"


@pytest.mark.parametrize("frame", [FRAME, SURVEY_FRAME])
@pytest.mark.parametrize("degree", [0, 3])
def test_our_own_file_comes_back(path, frame, degree):
    write_ply(path, unit_gaussians(degree=degree), frame)
    read = read_ply(path, frame, degree)
    assert_close(read, unit_gaussians(degree=degree))
    assert all(values.dtype == torch.float32 and values.is_contiguous() for values in read)


@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}])
def test_any_order_encoding_and_extra_properties(path, options):
    columns = columns_of(path) | {"red": np.arange(50, dtype=np.uint8)}
    save(path, {name: columns[name] for name in sorted(columns) if name != "nx"}, **options)
    assert_close(read_ply(path, FRAME, 3), unit_gaussians())


def test_doubles_keep_their_precision_far_from_the_origin(path):
    far = SURVEY_FRAME.to_input(unit_gaussians().means.numpy())
    save(path, columns_of(path) | dict(zip("xyz", far.T, strict=True)))
    assert_close(read_ply(path, SURVEY_FRAME, 3).means, unit_gaussians().means)


@pytest.mark.parametrize(("stored", "wanted", "kept"), [(1, 3, 3), (0, 1, 0), (4, 2, 8), (3, 0, 0)])
def test_sh_are_padded_or_cut_with_a_note(path, caplog, stored, wanted, kept):
    write_ply(path, unit_gaussians(degree=stored), FRAME)
    with caplog.at_level(logging.INFO):
        read = read_ply(path, FRAME, wanted)
    assert read.sh_degree == wanted
    assert_close(read.sh_rest[:, :kept], unit_gaussians(degree=stored).sh_rest[:, :kept])
    assert not read.sh_rest[:, kept:].any()
    assert f"degree {stored}" in caplog.text


def test_non_finite_splats_are_dropped_but_opaque_ones_stay(path, caplog):
    columns = columns_of(path)
    columns["scale_1"][0], columns["opacity"][1] = np.nan, np.inf
    save(path, columns)
    read = read_ply(path, FRAME, 3)
    assert_close(read.means, unit_gaussians().means[1:])
    assert 0.999 < read.logit_opacities[0].sigmoid() < 1
    assert "1 of 50" in caplog.text


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda name: name in ("x", "y", "z"), "point cloud"),
        (lambda name: name != "scale_2", "scale_2"),
        (lambda name: name != "f_rest_44", "44 f_rest"),
    ],
)
def test_missing_properties_are_explained(path, keep, message):
    save(path, {name: values for name, values in columns_of(path).items() if keep(name)})
    with pytest.raises(SplatlabError, match=rf"scene\.ply.*{message}"):
        read_ply(path, FRAME, 3)


@pytest.mark.parametrize(
    ("comments", "antialiased"),
    [
        ([], False),
        (["SplatRenderMode: mip"], True),
        (["x" * 2000] * 3 + ["splatrendermode: MIP"], True),
        (["postshot.anti_aliasing=1"], True),
        (["SplatRenderMode: mip", "postshot.anti_aliasing=0"], False),
        (["not SplatRenderMode: mip"], False),
    ],
)
def test_the_last_antialiasing_marker_counts(path, comments, antialiased):
    save(path, columns_of(path), comments=comments)
    assert read_splats(path).antialiased is antialiased


def test_linear_opacities_are_read_and_capped(path):
    columns = columns_of(path)
    del columns["opacity"]
    save(path, columns | {"opacity_linear": np.linspace(0, 1.5, 50)})
    opacities = read_splats(path).gaussians.logit_opacities.sigmoid()
    assert_close(opacities, torch.linspace(0, 1.5, 50).clamp_max(1), 1e-5)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:200],
        lambda data: data[:-1000],
        lambda data: data.replace(b"vertex 50", b"vertex 50000000000000"),
    ],
)
def test_damaged_files_are_named(path, damage, text):
    save(path, columns_of(path), text=text)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SplatlabError, match=r"scene\.ply"):
        read_ply(path, FRAME, 3)


def test_a_missing_or_empty_file_is_refused(path):
    with pytest.raises(SplatlabError, match=r"scene\.ply"):
        read_ply(path, FRAME, 3)
    write_ply(path, unit_gaussians(0), FRAME)
    with pytest.raises(SplatlabError, match="no usable splats"):
        read_ply(path, FRAME, 3)


@pytest.mark.parametrize(
    "record", ["{", "[]", '{"offset": [1, 2]}', '{"offset": [1, 2, NaN]}', '{"offset": "123"}']
)
def test_a_bad_offset_file_is_named(path, record):
    write_ply(path, unit_gaussians(), FRAME)
    path.with_name("scene.ply.offset.json").write_text(record)
    with pytest.raises(SplatlabError, match=r"offset\.json"):
        read_ply(path, FRAME, 3)


@pytest.mark.parametrize("antialiased", [False, True])
def test_training_from_an_antialiased_ply_warns_unless_it_is_too(path, caplog, antialiased):
    write_ply(path, random_gaussians(), FRAME, antialiased=True)
    scene = write_colmap(path.parent / "scene")
    settings = (f"model.init_ply={path}", f"model.antialiased={antialiased}", "trainer.max_steps=0")
    run(scene, path.parent / "run", *settings)
    assert ("Set model.antialiased=true" in caplog.text) != antialiased
