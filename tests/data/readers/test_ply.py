import numpy as np
import pytest

from splatlab.data.readers.ply import read_ply_points
from splatlab.errors import SplatlabError
from tests.data.captures import COLORS, POINTS

plyfile = pytest.importorskip("plyfile")

GEOREFERENCED = POINTS + np.array([500_000, 4_000_000, 0])


def write(path, color_type="u1", color_scale=1, **options):
    layout = [(name, "f8") for name in ("nx", "x", "y", "z")]
    layout += [(name, color_type) for name in ("red", "green", "blue")]
    rows = [(0, *xyz, *rgb) for xyz, rgb in zip(GEOREFERENCED, COLORS * color_scale, strict=True)]
    faces = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = {"vertex": np.array(rows, layout), "face": faces}
    described = [plyfile.PlyElement.describe(data, name) for name, data in elements.items()]
    plyfile.PlyData(described, comments=["a mesh"], **options).write(path)
    return path


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
@pytest.mark.parametrize("colors", [("u1", 1), ("u2", 257), ("f4", 1 / 255)])
def test_it_reads_what_plyfile_writes(tmp_path, colors, options):
    points = read_ply_points(write(tmp_path / "a.ply", *colors, **options))
    np.testing.assert_array_equal(points.xyz, GEOREFERENCED)
    np.testing.assert_array_equal(points.rgb, COLORS)


@pytest.mark.parametrize("text", [True, False])
def test_a_count_larger_than_the_file_is_refused(tmp_path, text):
    path = write(tmp_path / "a.ply", text=text)
    path.write_bytes(path.read_bytes().replace(b"vertex 12", b"vertex 99999999999"))
    with pytest.raises(SplatlabError, match=r"a\.ply: the file is cut off"):
        read_ply_points(path)
