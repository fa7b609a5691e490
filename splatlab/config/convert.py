"""A config's three forms: plain data as it is stored, a typed `DictConfig`, and a `RunConfig`.

Text in plain data and in a `RunConfig` is literal. Only OmegaConf's forms interpolate `${...}`.
"""

import copy
import difflib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, reduce
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.errors import HydraException, InstantiationException, MissingConfigException
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from splatlab.config.schema import RunConfig
from splatlab.data.tiling import Tiling
from splatlab.errors import SplatlabError, require
from splatlab.splats.strategies.base import Strategy

Plain = dict[str, Any]

# The groups whose `_target_` names a dataclass, which then gives their keys.
VARIANTS: dict[str, type] = {"tiling": Tiling, "strategy": Strategy}
# What `${hydra:runtime.output_dir}` resolves to, so that a config holds for any run's folder.
RUN_FOLDER = "{run_folder}"


def typed(values: Mapping[str, Any]) -> DictConfig:
    """`values` over the defaults. An unknown key or a wrong type raises, now and later."""
    config = copy.deepcopy(_defaults())
    for group in VARIANTS:
        variant = variant_class(group, values)
        config[group] = OmegaConf.structured(variant)
        with open_dict(config[group]):
            config[group]._target_ = target_of(variant)
    config.merge_with(values)
    return config


def variant_class(group: str, values: Mapping[str, Any]) -> type:
    node, base = values.get(group, {}), VARIANTS[group]
    default = target_of(type(getattr(RunConfig(), group)))
    target = node.get("_target_", default) if isinstance(node, Mapping) else None
    if not isinstance(target, str):
        raise SplatlabError(f"{group} needs a _target_ that names its class.")
    try:
        variant = get_class(target)
    except (ImportError, ValueError) as error:
        raise SplatlabError(f"{group}._target_: cannot import the class {target}.") from error
    require(
        issubclass(variant, base) and not inspect.isabstract(variant),
        f"{group}._target_: {target} is not a complete subclass of {base.__name__}.",
    )
    return variant


def from_hydra(config: DictConfig) -> RunConfig:
    with explained():
        job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        values = OmegaConf.to_container(job, resolve=True, throw_on_missing=True, enum_to_str=True)
    return from_plain(cast(Plain, values))


def from_plain(values: Plain) -> RunConfig:
    """Keys that `values` lacks take their defaults, so configs of earlier releases open."""
    with explained():
        return cast(RunConfig, OmegaConf.to_object(typed(escaped(values))))


def to_plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if not is_dataclass(value):
        return value
    is_variant = isinstance(value, tuple(VARIANTS.values()))
    target = {"_target_": target_of(type(value))} if is_variant else {}
    return target | {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}


def flattened(values: Plain, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def value_at(values: Plain, key: str) -> Any:
    return reduce(lambda node, name: node[name], key.split("."), values)


def instantiate_all(key: str, nodes: Plain, *kinds: Any) -> dict[str, Any]:
    """The objects that the `_target_`s under `key` name. Each must be one of `kinds`."""
    objects = {}
    for name, node in nodes.items():
        if node is None:
            continue
        try:
            objects[name] = instantiate(escaped(node), _convert_="all")
        except InstantiationException as error:
            raise SplatlabError(f"{key}.{name}: {error.__cause__ or error}") from error
        wanted = " or ".join(kind.__name__ for kind in kinds)
        require(isinstance(objects[name], kinds), f"{key}.{name} must be of the class {wanted}.")
    return objects


def to_yaml(config: RunConfig) -> str:
    return OmegaConf.to_yaml(escaped(to_plain(config)))


def read_yaml(path: Path) -> Plain:
    try:
        values = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise SplatlabError(f"Cannot read {path}: {_first_line(error)}") from error
    require(isinstance(values, dict) and "trainer" in values, f"{path} is not a run's config.")
    return cast(Plain, values)


def escaped(value: Any) -> Any:
    """Text, also within lists and dicts, in the form that OmegaConf reads back unchanged."""
    return _with_each_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def in_run_folder(value: Any, folder: Callable[[], Path]) -> Any:
    """With the folder in the place of `RUN_FOLDER`. It is asked for only if some text needs it."""
    return _with_each_text(
        value, lambda text: re.sub(re.escape(RUN_FOLDER), lambda _: str(folder()), text)
    )


def _with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@contextmanager
def explained() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise over a bad config into one plain message."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise SplatlabError(_explanation(error)) from error
    except UnicodeDecodeError as error:
        start = error.object[:40].decode(errors="replace")
        raise SplatlabError(f"Save the config file that begins {start!r} as UTF-8.") from error


@cache  # copying takes a fifth of the time of building
def _defaults() -> DictConfig:
    return OmegaConf.structured(RunConfig)


def _explanation(error: BaseException) -> str:
    if isinstance(error.__cause__, OmegaConfBaseException):
        error = error.__cause__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group}={name}. Choose from {', '.join(error.options)}."
    if not isinstance(error, OmegaConfBaseException):
        return str(error).split("\nConfig search path")[0].strip()
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and is_dataclass(error.object_type):
        known = [field.name for field in fields(error.object_type)]
        close = difflib.get_close_matches(str(error.key), known, n=1, cutoff=0.7)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
        return f"There is no setting {error.full_key}. {hint}"
    return f"{error.full_key}: {_first_line(error)}" if error.full_key else _first_line(error)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def target_of(variant: type) -> str:
    return f"{variant.__module__}.{variant.__qualname__}"
