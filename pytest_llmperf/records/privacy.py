"""What may be stored or printed of a user's arguments: only what is known to be harmless.

Credentials are dropped, so that a new key makes no baseline stale. Other text becomes a digest, so that a change shows.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from pathlib import PurePath
from typing import Any

from pytest_llmperf.records import credentials
from pytest_llmperf.records.credentials import names_an_argument
from pytest_llmperf.records.known_words import is_known

_DIGEST = re.compile("sha256:[0-9a-f]{12}")
_FREE_FORM = ("options", "generate")
# A larger number may be someone's, and more numbers than this may be the token ids of a text.
_LARGEST, _MOST_NUMBERS = 2**24, 8
_FLAG = re.compile(r"--?[a-z][a-z_.-]{0,50}|-[A-Z]")
_ASSIGNMENT = re.compile(rf"((?:{_FLAG.pattern}|[A-Z][A-Z_]{{0,50}})=)(.*)", re.DOTALL)
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|0\.0\.0\.0)?(:?\{port\})?(:\d{1,5})?")
_NUMBER = re.compile(r"-?[0-9]{1,9}")
_PATH = re.compile(r"[\w./~-]+\.(gguf|safetensors|json|ya?ml|py|sh)")


def digest(text: object) -> str:
    encoded = json.dumps(text, sort_keys=True, default=lambda other: type(other).__name__).encode()
    return f"sha256:{hashlib.sha256(encoded).hexdigest()[:12]}"


def concealed(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Safe to apply twice, so an older baseline that holds more in clear still compares equal with the same work."""
    kept = {name: _conceal(value) if name in _FREE_FORM else _name(value) for name, value in declared.items()}
    return {name: value for name, value in kept.items() if value != {}}


def of_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command as it may be shown: its program, flags, numbers and the names of its files. Also what that hides."""
    shown, hidden, last_flag = list[str](), list[str](), ""
    for place, word in enumerate(words):
        name, value = match.groups() if (match := _ASSIGNMENT.fullmatch(word)) else ("", word)
        follows_key, last_flag = names_an_argument(last_flag), word if _FLAG.fullmatch(word) else ""
        if follows_key or names_an_argument(name) or names_an_argument(value.partition(":")[0] * (":" in value)):
            kept = "***"
        elif last_flag or _LOOPBACK.fullmatch(value) or is_harmless(int(value) if _NUMBER.fullmatch(value) else value):
            kept = value
        elif not place or os.path.exists(value):  # noqa: PTH110 - which takes any text
            shown.append(name + _file_name(value))
            continue
        else:
            kept = digest(value)
        shown.append(name + kept)
        hidden += [value] if kept == "***" or (kept != value and not _PATH.fullmatch(value)) else []
    return shown, hidden + [key for word in words for key in _keys_within(word)]


def may_be_secret(name: str, value: str) -> bool:
    """Of a variable: by its name, or by a credential within its value, as in an address or a header."""
    return credentials.names_a_variable(name) or any(chain(credentials.by_shape(value), credentials.by_label(value)))


def is_harmless(value: object) -> bool:
    if isinstance(value, str):
        return is_known(value) or bool(_DIGEST.fullmatch(value))
    return abs(value) <= _LARGEST if isinstance(value, int) else value is None or isinstance(value, float)


def _name(value: Any) -> Any:
    """A model's name is what a baseline is about, but an address may hold a key anywhere."""
    return digest(value) if isinstance(value, str) and re.search(r"://|\?.*=", value) else value


def _file_name(word: str) -> str:
    """A program's word may be a whole command line, by mistake."""
    path = word if os.path.exists(word) else word.strip().partition(" ")[0]  # noqa: PTH110 - which takes any text
    return re.sub(r"\s|(?<=^python)[\d.]+$", "", PurePath(path).name)


def _keys_within(script: str) -> list[str]:
    """The secrets in one word that holds a whole command, as after `sh -c`."""
    parts = re.findall(r"[^\s='\";]+", script) if " " in script else []
    return [value for name, value in pairwise(parts) if names_an_argument(name)]


def _conceal(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if not names_an_argument(key))
        return {_conceal(key): _conceal(value[key]) for key in kept}
    if isinstance(value, list):
        items = list(map(_conceal, value))
        return digest(items) if sum(isinstance(item, int) for item in items) > _MOST_NUMBERS else items
    return value if is_harmless(value) else digest(value)
