"""Overrides as people type them."""

import logging
import os
import random
import re
import shlex
from collections.abc import Sequence
from dataclasses import fields
from typing import cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from splatlab.config.convert import escaped
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError
from splatlab.settings import all_settings

log = logging.getLogger(__name__)

_TEXT_KEYS = {key for key, field in all_settings(RunConfig) if field.type in (str, str | None)}
_TEXT_KEYS |= {"hydra.run.dir", "hydra.sweep.dir"}
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag)\((.*)\)")
_CHOICE = re.compile(
    r"(?P<name>choice|sort|shuffle)\((?:sweep=)?(?!list=|\[[^]]*\][,)])(?P<items>.*?)"
    r"(?:,\s*reverse\s*=\s*(?i:(?P<reverse>true)|false))?\)"
)
# One value of a list with commas. Those within quotes or `${...}` separate nothing.
_ITEM = re.compile(r"""\s*"[^"]*"(?=,|$)|\s*'[^']*'(?=,|$)|(?:\$\{[^}]*\}|[^,])+""")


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


def with_text_quoted(overrides: Sequence[str], multirun: bool = False) -> list[str]:
    """Quote paths and names, in which Hydra would reject accents and brackets, or read `007` as 7.

    Interpolations and sweep functions keep their meaning, and in a multirun so do commas.
    """
    result = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if key.lstrip("+") in _TEXT_KEYS and equals:
            override = f"{key}={_text(value, multirun)}"
        elif equals and not value.startswith("{") and not _is_readable(override):
            if value.startswith("[") and value.endswith("]"):
                override = f"{key}=[{','.join(_items(value[1:-1]))}]"
            else:
                override = f"{key}={_text(value, multirun)}"
        result.append(override)
    return result


def task_overrides(hydra: DictConfig) -> list[str]:
    """As typed, and without those of Hydra's own settings."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task))


def quoted(text: str) -> str:
    """As a value that Hydra and OmegaConf read back unchanged."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def _is_readable(override: str) -> bool:
    try:
        return bool(parse([override]))
    except SplatlabError:
        return False


def _text(value: str, multirun: bool) -> str:
    if _is_sweep_function(value):
        return ",".join(_choices(value)) or value
    return ",".join(_items(value)) if multirun and value else _item(value)


def _is_sweep_function(value: str) -> bool:
    return bool(_SWEEP_FUNCTION.fullmatch(value)) and not _exists(value)


def _choices(value: str) -> list[str]:
    """The quoted texts in `choice`, `sort` and `shuffle`, which in Hydra would drop the quotes.

    Empty for a sweep of another kind.
    """
    if not _is_sweep_function(value):
        return _items(value)
    if not (call := _CHOICE.fullmatch(value)):
        return []
    choices = _choices(call["items"])
    if call["name"] == "sort":
        choices.sort(key=lambda text: text[1:-1], reverse=bool(call["reverse"]))
    elif call["name"] == "shuffle":
        random.shuffle(choices)
    return choices


def _items(values: str) -> list[str]:
    return [_item(item.lstrip()) for item in _ITEM.findall(values)]


def _item(text: str) -> str:
    if text == "null" or (text.startswith(("'", '"')) and text.endswith(text[0])):
        return text
    return QuotedString(text, Quote.single).with_quotes() if _interpolates(text) else quoted(text)


def _interpolates(text: str) -> bool:
    """`${` is part of a name where the folder exists, or where it starts no interpolation."""
    named = re.match(r".*\$\{[^/]*", text)
    if named is None or _exists(named[0]):
        return False
    roots = {"", "hydra", *(field.name for field in fields(RunConfig))}
    for name, is_resolver in re.findall(r"\$\{\s*([^:{}]*)(:?)", text):
        if not (OmegaConf.has_resolver(name) if is_resolver else name.split(".")[0] in roots):
            log.warning("%s is taken as it stands: %s is no setting or resolver.", text, name)
            return False
    return True


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (pathlib's may raise)
