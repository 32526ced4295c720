"""Files of prompts or conversations, by their suffix: JSON Lines or JSON, CSV, and else text with a message a line."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pytest_llmperf.machine.text_files import BadFileError, conflict_line, read_text
from pytest_llmperf.records.units import some
from pytest_llmperf.records.workload import Messages, is_chat

__tracebackhide__ = True

Entries = Iterator[tuple[str | Messages, int]]
"""Each prompt with an offset or a line number. An offset becomes a line number only when an error needs one."""

_SHAREGPT_USERS = ("human", "user")
_TITLE_LINES = 20
_LINE = re.compile(r"[^\s\ufeff].*")
_BLOCK = re.compile(r"(?:^.*\S.*\n?)+", re.MULTILINE)
_OF_MESSAGES = re.compile(r'\[\s*(?:"|\{\s*"(?:role|content|from|value)")')
_SPEAKERS = ("system", "developer", "user")
_REPLIERS = ("assistant", "ai", "model", "bot", "gpt", "chatgpt", "bing", "bard", "tool", "function", "observation")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_NO_DELIMITER = "\x1f"
# The heading of a table's only column. Anything but one word is a title or the first prompt.
_ONLY_NAME = re.compile(r"\w[\w.-]*")


class Kind(NamedTuple):
    names: tuple[str, ...]
    """The names of the keys or columns that hold a prompt of this kind."""
    of_value: Callable[[Any], str | Messages | None]
    """Makes a prompt of a value, or raises a `ValueError` that says what is wrong."""


def read(path: Path, kind: Kind) -> tuple[Entries, Callable[[int], int]]:
    """The entries, and a function that turns an entry's position into its line number."""
    text, suffix = read_text(path), path.suffix.lower()
    if "<<<<<<<" in text and (line := conflict_line(text)):
        raise BadFileError(path, line, "merge-conflict markers. Keep one side of the merge.")
    if "\0" in text:
        raise BadFileError(path, None, "not a text file. Save the prompts as text, CSV or JSON Lines.")

    def line_of(offset: int) -> int:
        return text.count("\n", 0, offset) + 1

    if suffix in (".csv", ".tsv"):
        return _of_table(path, text, kind), int
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _of_json(path, text, line_of, kind), line_of
    if kind is CONVERSATIONS:  # An empty line ends each.
        blocks = ((conversation_in(_LINE.findall(block[0])), block.start()) for block in _BLOCK.finditer(text))
        return ((chat, start) for chat, start in blocks if chat), line_of
    return ((line[0].rstrip(), line.start()) for line in _LINE.finditer(text)), line_of


def _of_json(path: Path, text: str, line_of: Callable[[int], int], kind: Kind) -> Entries:
    """One value after another, or one list of them."""
    decode = json.JSONDecoder().raw_decode
    at, end = _past_space(text, 0), len(text.rstrip())
    is_one = kind is CONVERSATIONS and _OF_MESSAGES.match(text, at)
    in_list = path.suffix.lower() == ".json" and text.startswith("[", at) and not is_one
    if in_list and not text.endswith("]", 0, end):
        raise BadFileError(path, line_of(end), "the list is not closed. Check that the file is whole.")
    at, end = _past_space(text, at + in_list), end - in_list
    while at < end:
        try:
            value, after = decode(text, at)
            if prompt := kind.of_value(_unwrapped(value, kind)):
                yield prompt, at
        except json.JSONDecodeError as error:
            raise BadFileError(path, error.lineno, f"not valid JSON ({error.msg}). Correct or remove it.") from None
        except (ValueError, RecursionError) as error:
            raise BadFileError(path, line_of(at), f"{error}.") from None
        at = _past_space(text, after)


def _past_space(text: str, at: int) -> int:
    space = _BETWEEN_VALUES.match(text, at)
    return space.end() if space else at


def _unwrapped(value: Any, kind: Kind) -> Any:
    if not isinstance(value, dict):
        return value
    return next(iter(value.values())) if len(value) == 1 else _named_value(value, kind.names)


def _prompt_in(value: Any) -> str | Messages | None:
    if isinstance(value, str):
        return value if value.strip() else None
    if is_chat(value):  # A log or a training set goes on with the answer.
        while len(value) > 1 and value[-1]["role"] == "assistant":
            value = value[:-1]
        return list(value)
    if isinstance(value, list) and all(isinstance(turn, dict) and "from" in turn for turn in value):
        asked = (turn.get("value") for turn in value if str(turn["from"]).strip().lower() in _SHAREGPT_USERS)
        return _prompt_in(next(asked, ""))
    raise ValueError('the prompt is neither a text nor a chat. Write it as in {"prompt": "Hello"}')


def conversation_in(value: Any) -> Messages | None:
    """The user's messages, with the system's before them. Answers in a log are left out, since real ones will come."""
    if not isinstance(value, list | tuple):
        if value == "":
            return None
        raise ValueError('a conversation is a list of the user\'s messages. Write it as in ["Hello", "Tell me more"]')
    chat = [
        each for each in map(_message, value) if each["role"] in _SPEAKERS and str(each.get("content") or "").strip()
    ]
    while chat and chat[-1]["role"] != "user":
        chat.pop()
    return chat or None


def _message(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"role": "user", "content": value.rstrip()}
    if not isinstance(value, Mapping) or not {"role", "from"} & value.keys():
        raise ValueError('a message is a text, or a dict such as {"role": "system", "content": "Be brief."}')
    role = str(value.get("role", value.get("from"))).strip().lower()
    if role not in (*_SPEAKERS, *_SHAREGPT_USERS, *_REPLIERS):
        raise ValueError("a message has an unknown role. Use user, assistant or system")
    fields = value if "role" in value else {"content": value.get("value")}
    return {**fields, "role": "user" if role in _SHAREGPT_USERS else role}


PROMPTS = Kind(("prompt", "messages", "conversations"), _prompt_in)
CONVERSATIONS = Kind(("conversation", "messages", "conversations", "turns"), conversation_in)


def _named_value(fields: dict[str, Any], names: Sequence[str]) -> Any:
    named = {name.strip().lower(): value for name, value in fields.items()}
    if values := [named[name] for name in names if name in named]:
        return next((value for value in values if value is not None), "")  # An export writes an empty cell as null.
    raise ValueError(f"no key is {names[0]} or messages. Rename the right one of {_listed(list(fields))}")


def _of_table(path: Path, text: str, kind: Kind) -> Entries:
    if not (heading := _heading(path, text, kind.names)):
        return
    start, delimiter, names = heading
    column = names.index(next(name for name in (*kind.names, *names) if name and name in names))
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
                holds_chat = (kind is CONVERSATIONS or names[column] in kind.names[1:]) and cell.startswith("[")
                if prompt := kind.of_value(json.loads(cell) if holds_chat else cell):
                    yield prompt, line
            line = above + rows.line_num + 1
    except (csv.Error, json.JSONDecodeError) as error:
        raise BadFileError(path, line, f"the row cannot be read ({error}). Check its quotes.") from None
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, line, f"{error}.") from None
    finally:
        csv.field_size_limit(users_limit)


def _heading(path: Path, text: str, known: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The offset, the delimiter and the names of the heading row. Whatever stands above it is a title."""
    headings = []
    for line in islice(re.finditer(r"(?m)^.*\w.*", text), _TITLE_LINES):
        delimiter = max(_NO_DELIMITER + ",;\t|", key=line[0].count)
        cells = next(csv.reader([line[0][:10_000]], delimiter=delimiter, skipinitialspace=True))
        headings.append((line.start(), delimiter, _names(cells)))
    named = next((each for each in headings if {*each[2]} & {*known}), None)
    if named or not headings:
        return named
    start, _, names = headings[0]
    first, *others = [name for name in names if name] or [""]
    if others:
        problem = f"no column is {known[0]} or messages. Rename the right one of {_listed(names)}."
    elif _ONLY_NAME.fullmatch(first):
        return headings[0]
    else:
        problem = (
            f"this line is not a column heading. Put a line that says {known[0]} right above the first {known[0]}."
        )
    raise BadFileError(path, text.count("\n", 0, start) + 1, problem)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _listed(names: list[str]) -> str:
    """Lists only plausible names, since a file without a heading has a private prompt in their place."""
    return some((name for name in names if name.isidentifier() and len(name) < 30), 8) or "them"
