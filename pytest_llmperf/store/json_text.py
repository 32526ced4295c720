"""What Python's parser does not tell about JSON text: how deep it nests, and on which line a value stands."""

import json
import re

from pytest_llmperf.records.limits import MAX_FILE_NESTING

TOO_DEEP = f"nested more than the limit of {MAX_FILE_NESTING} levels"
_SPACE = re.compile(r"[\s,:]*")
# The closing quote is optional, or each quote of a string that was cut off would start another scan to the end.
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]')
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1}


def line_too_deep(text: str) -> int | None:
    """The line on which the nesting passes the limit. Ask before parsing, which recurses."""
    if text.count("[") + text.count("{") <= MAX_FILE_NESTING:
        return None
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if (depth := depth + _STEP.get(token[0], 0)) > MAX_FILE_NESTING:
            return text.count("\n", 0, token.start()) + 1
    return None


def line_of(text: str, place: str) -> int:
    """The line of a place such as `.processes[0].trials[3]` in valid JSON, or of the nearest place above it."""
    decode = json.JSONDecoder().raw_decode

    def past_space(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    at = past_space(0)
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", place.partition("[...]")[0]):
        inside = past_space(at + 1)
        if text[at] != ("[" if index else "{"):  # A key came twice, and the parser took the other one.
            break
        try:
            for _ in range(int(index or 0)):
                inside = past_space(decode(text, inside)[1])
            while key:
                name, end = decode(text, inside)
                inside = past_space(end)
                if name == key:
                    break
                inside = past_space(decode(text, inside)[1])
        except ValueError:
            break
        at = inside
    return text.count("\n", 0, at) + 1
