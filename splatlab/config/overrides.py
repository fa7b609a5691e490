"""Overrides as people type them."""

import os
import shlex
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from splatlab.config.convert import escaped
from splatlab.errors import SplatlabError

_TEXT_KEYS = (
    *("out", "resume", "repeat", "data.path", "data.images", "data.reconstruction"),
    *("model.init_ply", "hydra.sweep.dir", "hydra.run.dir", "logger.name", "logger.group"),
)


def parse(overrides: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(overrides))
    except OverrideParseException as error:
        if os.path.isdir(error.override):  # noqa: PTH112, since `Path` raises over a long name
            path = shlex.quote(error.override)
            raise SplatlabError(f"Settings are key=value. Did you mean data.path={path}?") from None
        raise SplatlabError(
            f"Cannot read the override {error.override}. The form is key=value; text with unusual "
            "characters needs quotes that reach Hydra, as in key='\"a (b)\"'."
        ) from error


def with_literal_paths(overrides: Sequence[str], multirun: bool = False) -> list[str]:
    """Quote paths and names, in which Hydra would reject accents and brackets, and expand `${`.

    A value in quotes of its own is left to Hydra. In a multirun, commas still separate values.
    """
    result = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if equals and key.lstrip("+") in _TEXT_KEYS and not value.startswith(("'", '"')):
            texts = value.split(",") if multirun else [value]
            override = f"{key}={','.join(t if t == 'null' else quoted(t) for t in texts)}"
        result.append(override)
    return result


def asks_for_several_runs(override: Override) -> bool:
    return override.key_or_group == "sweeps" or override.is_sweep_override()


def quoted(text: str) -> str:
    return QuotedString(escaped(text), Quote.single).with_quotes()
