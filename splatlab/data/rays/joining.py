"""Several scenes as one, for whatever only counts, names and scores photos."""

from collections.abc import Mapping
from dataclasses import replace

from splatlab.data.scene import Photo, Scene


def join_scenes(scenes: Mapping[str, Scene]) -> tuple[Scene, dict[str, range]]:
    """A scene with every photo, named `scene/photo`, and each scene's photo ids in it.

    Cameras stay in their own scene's frame. All else is the first scene's.
    """
    first, *others = scenes.values()
    photos: list[Photo] = []
    train_ids: list[int] = []
    test_ids: list[int] = []
    ids = {}
    for name, scene in scenes.items():
        ids[name] = own = range(len(photos), len(photos) + len(scene.photos))
        prefix = f"{name}/" if others else ""
        photos += (replace(photo, name=prefix + photo.name) for photo in scene.photos)
        train_ids += (own[index] for index in scene.train_ids)
        test_ids += (own[index] for index in scene.test_ids)
    joined = replace(first, train_ids=tuple(train_ids), test_ids=tuple(test_ids))
    return replace(joined, photos=tuple(photos)), ids
