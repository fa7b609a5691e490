from splatlab.config.overrides import parse, with_text_quoted
from splatlab.sweep.suite import with_scenes_listed
from tests.data.captures import write_colmap


def scenes_of(path, sweep="suite"):
    lines = with_text_quoted([f"+sweeps={sweep}", f"data.path={path}"], multirun=True)
    _, override = parse(with_scenes_listed(lines))
    is_list = override.is_sweep_override()
    return [value.text for value in override.sweep_iterator()] if is_list else [override.value()]


def test_a_folder_stands_for_its_scenes(tmp_path, caplog):
    root = tmp_path / "my scènes"
    scenes = [str(write_colmap(root / name)) for name in ("a, b", "c")]
    other = str(write_colmap(tmp_path / "other"))
    (root / "notes").mkdir()
    (root / ".cache").mkdir()
    assert scenes_of(root) == scenes
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "The suite leaves out notes"
    ]
    assert scenes_of(f"{other},{root}") == [other, *scenes]
    assert scenes_of(root, "tiling") == [str(root)]
    assert scenes_of(root / "notes") == [str(root / "notes")]
