"""Values in a JSON file, from the first of several objects that has one."""

from collections.abc import Mapping, Sequence
from typing import Any

from splatlab.data import limits
from splatlab.data.readers.capture import clean_name
from splatlab.data.readers.text import to_float
from splatlab.errors import SplatlabError

Fields = Mapping[str, Any]


def find(scopes: Sequence[Fields], *keys: str) -> Any:
    values = (scope.get(key) for scope in scopes for key in keys)
    return next((value for value in values if value is not None), None)


def find_number(scopes: Sequence[Fields], *keys: str) -> float | None:
    value = find(scopes, *keys)
    return None if value is None else finite(value, keys[0])


def finite(value: Any, key: str) -> float:
    try:
        number = to_float(value) if isinstance(value, str) else value
    except SplatlabError as error:
        raise SplatlabError(f'in "{key}", {error}') from None
    if not isinstance(number, float) or not abs(number) < limits.MAX_COORDINATE:
        raise SplatlabError(f'in "{key}", {str(value)[:40]} is not a finite number')
    return number


def find_name(fields: Fields, keys: Sequence[str], where: str) -> str | None:
    name = find([fields], *keys)
    if name is not None and not isinstance(name, str):
        raise SplatlabError(f'{where}: "{keys[0]}" must be text.')
    return clean_name(name, where) if name else None


def find_flag(scopes: Sequence[Fields], key: str) -> bool:
    return find(scopes, key) in (True, "true", "True", "1")
