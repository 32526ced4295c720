"""Files of prompts, by their suffix: JSON Lines or JSON, CSV, and else text with one a line."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_llmperf.machine.text_files import BadFileError, conflict_line, read_text
from pytest_llmperf.records.units import some
from pytest_llmperf.records.workload import Messages, is_chat

__tracebackhide__ = True

Entries = Iterator[tuple[str | Messages, int]]
"""Each with a mark of its place. Counting lines is left until one is to be named."""

_NAMES = ("prompt", "messages", "conversations")
_SHAREGPT_USERS = ("human", "user")
_TITLE_LINES = 20
_LINE = re.compile(r"[^\s\ufeff].*")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_NO_DELIMITER = "\x1f"
# Of a table's only column. Anything but one word is a title or the first prompt.
_ONLY_NAME = re.compile(r"\w[\w.-]*")


def read(path: Path) -> tuple[Entries, Callable[[int], int]]:
    """Also what turns a mark into its line."""
    text, suffix = read_text(path), path.suffix.lower()
    if "<<<<<<<" in text and (line := conflict_line(text)):
        raise BadFileError(path, line, "merge-conflict markers. Keep one side of the merge.")
    if "\0" in text:
        raise BadFileError(path, None, "not a text file. Save the prompts as text, CSV or JSON Lines.")

    def line_of(offset: int) -> int:
        return text.count("\n", 0, offset) + 1

    if suffix in (".csv", ".tsv"):
        return _of_table(path, text), int
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _of_json(path, text, line_of), line_of
    return ((line[0].rstrip(), line.start()) for line in _LINE.finditer(text)), line_of


def _of_json(path: Path, text: str, line_of: Callable[[int], int]) -> Entries:
    """One value after another, or one list of them."""
    decode = json.JSONDecoder().raw_decode
    at, end = _past_space(text, 0), len(text.rstrip())
    in_list = path.suffix.lower() == ".json" and text.startswith("[", at)
    if in_list and not text.endswith("]", 0, end):
        raise BadFileError(path, line_of(end), "the list is not closed. Check that the file is whole.")
    at, end = _past_space(text, at + in_list), end - in_list
    while at < end:
        try:
            value, after = decode(text, at)
            if prompt := _of_value(value):
                yield prompt, at
        except json.JSONDecodeError as error:
            raise BadFileError(path, error.lineno, f"not valid JSON ({error.msg}). Correct or remove it.") from None
        except (ValueError, RecursionError) as error:
            raise BadFileError(path, line_of(at), f"{error}.") from None
        at = _past_space(text, after)


def _past_space(text: str, at: int) -> int:
    space = _BETWEEN_VALUES.match(text, at)
    return space.end() if space else at


def _of_value(value: Any) -> str | Messages | None:
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else _named_value(value)
    if isinstance(value, str):
        return value if value.strip() else None
    if is_chat(value):  # A log or a training set goes on with the answer.
        while len(value) > 1 and value[-1]["role"] == "assistant":
            value = value[:-1]
        return list(value)
    if isinstance(value, list) and all(isinstance(turn, dict) and "from" in turn for turn in value):
        asked = (turn.get("value") for turn in value if str(turn["from"]).strip().lower() in _SHAREGPT_USERS)
        return _of_value(next(asked, ""))
    raise ValueError('the prompt is neither a text nor a chat. Write it as in {"prompt": "Hello"}')


def _named_value(fields: dict[str, Any]) -> Any:
    named = {name.strip().lower(): value for name, value in fields.items()}
    if values := [named[name] for name in _NAMES if name in named]:
        return next((value for value in values if value is not None), "")  # An export writes an empty cell as null.
    raise ValueError(f"no key is prompt or messages. Rename the right one of {_listed(list(fields))}")


def _of_table(path: Path, text: str) -> Entries:
    if not (heading := _heading(path, text)):
        return
    start, delimiter, names = heading
    column = names.index(next(name for name in (*_NAMES, *names) if name and name in names))
    rows = csv.reader(io.StringIO(text[start:]), delimiter=delimiter, skipinitialspace=True, strict=True)
    above, users_limit = text.count("\n", 0, start), csv.field_size_limit(len(text))
    line = above + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"the row has {len(cells)} cells, and the heading {len(names)}. Put the prompt in quotes"
                )
            cell = "".join(cells[column : column + 1]).strip()
            if cell and _names(cells)[: len(names)] != names:
                holds_chat = names[column] in _NAMES[1:] and cell.startswith("[")
                if prompt := _of_value(json.loads(cell) if holds_chat else cell):
                    yield prompt, line
            line = above + rows.line_num + 1
    except (csv.Error, json.JSONDecodeError) as error:
        raise BadFileError(path, line, f"the row cannot be read ({error}). Check its quotes.") from None
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, line, f"{error}.") from None
    finally:
        csv.field_size_limit(users_limit)


def _heading(path: Path, text: str) -> tuple[int, str, list[str]] | None:
    """Where it starts, its delimiter, and its names. Whatever stands above it is a title."""
    headings = []
    for line in islice(re.finditer(r"(?m)^.*\w.*", text), _TITLE_LINES):
        delimiter = max(_NO_DELIMITER + ",;\t|", key=line[0].count)
        cells = next(csv.reader([line[0][:10_000]], delimiter=delimiter, skipinitialspace=True))
        headings.append((line.start(), delimiter, _names(cells)))
    named = next((each for each in headings if {*each[2]} & {*_NAMES}), None)
    if named or not headings:
        return named
    start, _, names = headings[0]
    first, *others = [name for name in names if name] or [""]
    if others:
        problem = f"no column is prompt or messages. Rename the right one of {_listed(names)}."
    elif _ONLY_NAME.fullmatch(first):
        return headings[0]
    else:
        problem = "this is no column's name. Put a line that says prompt right above the first prompt."
    raise BadFileError(path, text.count("\n", 0, start) + 1, problem)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _listed(names: list[str]) -> str:
    """A file with no heading has a prompt in its place."""
    return some((name for name in names if name.isidentifier() and len(name) < 30), 8) or "them"
