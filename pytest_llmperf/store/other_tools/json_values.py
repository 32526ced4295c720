"""Another tool's JSON: one document, a list, or many that were appended to one file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.store import json_text

_T = TypeVar("_T")
Figure = Annotated[float, msgspec.Meta(ge=0, le=2**31)]
Number = Annotated[int, msgspec.Meta(ge=0, le=2**40)]

# Log lines may stand before it, where stderr went to the same file.
_START = re.compile(r"(?m)^[ \t]*(?=\{|\[\s*\{)")
# Also the marks at the seam of two joined files, and the fence around one from an issue.
_GAP = re.compile(r"[\s\ufeff`]*")


def read(path: Path, text: str, kind: type[_T], tool: str) -> Iterator[tuple[int, _T]]:
    """Each object with the line on which it, or its list, starts. No error quotes the file."""
    advice = f"Restore it, or have a current {tool} write it again."
    start = _START.search(text)
    at, counted, line = start.end() if start else 0, 0, 1
    while (at := _past_gap(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
            if isinstance(value, list):
                items = msgspec.convert(value, list[kind], strict=False)  # type: ignore[valid-type]
            else:
                items = [msgspec.convert(value, kind, strict=False)]
        except json.JSONDecodeError as error:
            raise BadFileError(path, error.lineno, f"{tool}'s result, but not valid JSON. {advice}") from None
        except msgspec.ValidationError as error:
            problem, _, place = str(error).removesuffix("`" * ("`$" in str(error))).partition(" - at `$")
            line += json_text.line_of(text[counted:at], place) - 1
            raise BadFileError(path, line, f"{problem} at {place or 'the top'}. {advice}") from None
        except (ValueError, RecursionError):
            raise BadFileError(path, line, f"a value is too long, too deep or not text. {advice}") from None
        yield from ((line, each) for each in items)


def _past_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
