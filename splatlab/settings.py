"""Marks for the fields of config dataclasses, as in `field(default=3, metadata=FIXED | SPLATS)`.

A mark on a field that holds a dataclass covers all of its keys. The default of a new field must
give the behaviour from before it existed, because saved configs that lack the key take it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

FIXED = {"fixed": True}  # shapes the saved state or names the experiment: a resumed run keeps it
SPLATS = {"splats": True}  # only model=splat uses it
NERF = {"nerf": True}  # only model=nerf uses it
STEPS = {"steps": True}  # a count of steps, which `equal=pixels` stretches
INCIDENTAL = {"incidental": True}  # where and how often a run is written, and not what it learns
OPTION = {"option": True}  # tells the options of its config group apart


def yields_to(*siblings: str) -> dict[str, tuple[str, ...]]:
    """For a key that overrules those beside it: if the user sets one, no recipe sets this key."""
    return {"yields_to": siblings}


def all_settings(schema: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Each field of a dataclass, and of the dataclasses in it, with its dotted key."""
    for field in fields(schema):
        yield prefix + field.name, field
        if is_dataclass(field.type):
            yield from all_settings(field.type, f"{prefix}{field.name}.")


def marked(schema: Any, mark: Mapping[str, bool]) -> list[str]:
    return [key for key, field in all_settings(schema) if mark.keys() <= field.metadata.keys()]
