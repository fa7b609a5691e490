import shutil

import pytest

from splatlab.errors import SplatlabError
from splatlab.files import Outputs, write_file


def write(folder, name, text, **options):
    with Outputs(folder, **options).writing([folder / name], "Choose another --out."):
        write_file(folder / name, text)


def test_only_what_splatlab_wrote_is_replaced(tmp_path):
    write(tmp_path / "a", "report.md", "first")
    folder = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    write(folder, "report.md", "second")
    (folder / "report.md").write_text("edited")
    (folder / "notes.md").write_text("mine")
    (folder / "link.md").symlink_to("nowhere")
    for name in ("report.md", "notes.md", "link.md"):
        with pytest.raises(SplatlabError, match=f"{name} would be replaced.* another --out"):
            write(folder, name, "third")
    assert (folder / "report.md").read_text() == "edited"

    write(folder, "notes.md", "ours", recognize=lambda path: path.read_text() == "mine")
    with pytest.raises(SplatlabError):
        write(folder, "report.md", "third", recognize=lambda path: True)


def test_only_what_splatlab_wrote_is_removed(tmp_path):
    for name in ("renders/left/a.png", "renders/right/a.png"):
        write(tmp_path, name, "ours")
    (tmp_path / "renders/right/b.png").write_text("mine")
    Outputs(tmp_path).remove(tmp_path / "renders")
    assert sorted(path.name for path in (tmp_path / "renders").rglob("*")) == ["b.png", "right"]


def test_an_edit_at_the_end_of_a_large_file_makes_it_the_users(tmp_path):
    write(tmp_path, "splats.ply", bytes(5 * 2**20) + b"a")
    (path := tmp_path / "splats.ply").write_bytes(bytes(5 * 2**20) + b"b")
    Outputs(tmp_path).remove(path)
    assert path.exists()


def test_the_longest_file_name_can_be_written(tmp_path):
    write_file(path := tmp_path / ("é" * 125 + "a.png"), "text")
    assert list(tmp_path.iterdir()) == [path]
