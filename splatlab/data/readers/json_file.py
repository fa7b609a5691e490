"""JSON within limits, with the comments that Instant NGP allows."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from splatlab.data import limits
from splatlab.data.readers.text import decode_text
from splatlab.errors import SplatlabError

# Unclosed strings and comments match too, which keeps the scan linear.
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def read_json(path: Path) -> Any:
    """Every number comes back as a float."""
    limits.check_count(path.stat().st_size, limits.MAX_JSON_BYTES, "bytes", path)
    text = _STRING_OR_COMMENT.sub(_blank_comment, decode_text(path.read_bytes()))
    brackets = re.sub(r"[^][{}]+", "", _STRING_OR_COMMENT.sub("", text)).encode()
    opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
    depth = np.where(opens, np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0)
    limits.check_count(int(depth), limits.MAX_JSON_DEPTH, "levels of nesting", path)

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        for key, value in pairs if len(merged) < len(pairs) else ():
            if merged[key] != value:
                raise SplatlabError(f"{path}: {key[:40]!r} is given twice, with different values.")
        return merged

    try:
        return json.loads(text, parse_int=float, object_pairs_hook=without_conflicts)
    except json.JSONDecodeError as error:
        raise SplatlabError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None


def _blank_comment(match: re.Match[str]) -> str:
    """Keeps the length and the line breaks, so that errors name the right place."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])
