"""Our JSON documents: laid out for a diff, versioned, and checked when read."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pytest_llmperf.machine.text_files import BadFileError, conflict_line, read_text
from pytest_llmperf.records.limits import clamp_number
from pytest_llmperf.store import json_text

FORMAT = 1
_T = TypeVar("_T")


def render(document: dict[str, Any]) -> str:
    """A key a line, except that each trial, and each list of plain values, stays on one."""
    return _render({"format": FORMAT, **document}, "") + "\n"


def render_in_parts(key: str, items: Iterable[Any], rest: dict[str, Any]) -> Iterator[str]:
    """As `render` does, for a document that starts with a list too long to hold as text."""
    yield f'{{\n  "format": {FORMAT},\n  {_one_line(key)}: ['
    for number, item in enumerate(items):
        yield f"{',' if number else ''}\n    {_render(item, '    ')}"
    yield "\n  ]"
    yield from (f",\n  {_one_line(name)}: {_render(value, '  ')}" for name, value in rest.items())
    yield "\n}\n"


def read(path: Path, kind: type[_T], advice: str) -> _T:
    return parse(path, read_text(path), kind, advice)


def parse(path: Path, text: str, kind: type[_T], advice: str) -> _T:
    """`advice` is the next step for someone whose file is damaged."""
    return convert(path, text, load(path, text, advice), kind, advice)


def load(path: Path, text: str, advice: str) -> dict[str, Any]:
    """Valid JSON in a format that we know, of whichever kind."""
    if line := json_text.line_too_deep(text):
        raise BadFileError(path, line, f"{json_text.TOO_DEEP}. {advice}")
    try:
        document = json.loads(text, parse_float=_number, parse_constant=_number)
    except json.JSONDecodeError as error:
        if line := conflict_line(text):
            raise BadFileError(path, line, f"merge-conflict markers. Keep one side of the merge. {advice}") from None
        raise BadFileError(path, error.lineno, f"not valid JSON ({error.msg}). {advice}") from None
    except ValueError:
        raise BadFileError(path, None, f"holds a number that is too long. {advice}") from None
    found = document.get("format") if isinstance(document, dict) else None
    if type(found) is not int or found < 1:
        raise BadFileError(path, 1, f'not a file of pytest-llmperf: it has no "format" number. {advice}')
    if found > FORMAT:
        raise newer_format(path, json_text.line_of(text, ".format"), found)
    return dict(document)


def convert(path: Path, text: str, document: dict[str, Any], kind: type[_T], advice: str) -> _T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        place = place.rstrip("`")
        if problem.startswith(("Expected `float", "Expected `int")):
            problem = problem.replace("got `str`", "got text, NaN or a number that is far too large")
        if "matching regex" in problem:
            is_name = place.endswith("machine.name")
            problem = "a machine's name takes only letters, digits, '.', '_' and '-'" if is_name else "a damaged value"
        line = json_text.line_of(text, place)
        raise BadFileError(path, line, f"{problem:.200} at {place or 'the top'}. {advice}") from None
    except UnicodeError:
        raise BadFileError(path, None, f"holds a string that is not valid text. {advice}") from None


def newer_format(path: Path, line: int, found: int) -> BadFileError:
    return BadFileError(
        path, line, f"format {found!s:.20} is newer than this release's {FORMAT}. Upgrade pytest-llmperf."
    )


def _number(text: str) -> float | str:
    """As text, NaN is refused with its place wherever a number belongs, and is harmless elsewhere."""
    return clamp_number(float(text))


def _render(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value and "waits_us" not in value:
        lines = [f"{inner}{_one_line(key)}: {_render(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _render(item, inner) for item in value) + f"\n{indent}]"
    return _one_line(value)


def _one_line(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
