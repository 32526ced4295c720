"""What may be stored or printed of a user's arguments: only what is known to be harmless.

Credentials are dropped, so that a new key makes no baseline stale. Other text becomes a digest, so that a change shows.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from pytest_llmperf.records.known_words import is_known, words_of

_DIGEST = re.compile("sha256:[0-9a-f]{12}")
_FREE_FORM = ("options", "generate")
_CREDENTIAL = re.compile(
    r"\b(secrets?|pass(word|wd|phrase)|pwd|cookies?|auth(orization)?|credentials?|bearer|jwt|signature|apikey"
    r"|access key|session id)\b|(?<!\b[be]os )(?<!\bpad )(?<!\bunk )(?<!\bcache )\b(token|key)$"
)
# A larger number may be someone's, and more numbers than this may be the token ids of a text.
_LARGEST, _MOST_NUMBERS = 2**24, 8
_SHORTEST_QUOTE = 4
_FLAG = re.compile(r"--?[a-z][a-z_.-]{0,50}|-[A-Z]")
_ASSIGNMENT = re.compile(rf"((?:{_FLAG.pattern}|[A-Z][A-Z_]{{0,50}})=)(.*)", re.DOTALL)
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|0\.0\.0\.0)?(:?\{port\})?(:\d{1,5})?")
_NUMBER = re.compile(r"-?[0-9]{1,9}")
_PATH = re.compile(r"[\w./~-]+\.(gguf|safetensors|json|ya?ml|py|sh)")


def digest(text: object) -> str:
    encoded = json.dumps(text, sort_keys=True, default=lambda other: type(other).__name__).encode()
    return f"sha256:{hashlib.sha256(encoded).hexdigest()[:12]}"


def concealed(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Twice gives the same as once, so a baseline that holds more in clear compares equal with the same work."""
    kept = {name: _conceal(value) if name in _FREE_FORM else _name(value) for name, value in declared.items()}
    return {name: value for name, value in kept.items() if value != {}}


def of_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command as it may be shown: its program, flags, numbers and the names of its files. Also what that hides."""
    shown, hidden, last_flag = list[str](), list[str](), ""
    for place, word in enumerate(words):
        name, value = match.groups() if (match := _ASSIGNMENT.fullmatch(word)) else ("", word)
        follows_key, last_flag = _is_credential(last_flag), word if _FLAG.fullmatch(word) else ""
        if follows_key or _is_credential(name) or _is_credential(value.partition(":")[0] * (":" in value)):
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
    """Of a variable: by its name, or by a password or a query in an address."""
    return _is_credential(name) or bool(re.search(r"://[^/\s]*@|://\S*\?", value))


def is_harmless(value: object) -> bool:
    if isinstance(value, str):
        return is_known(value) or bool(_DIGEST.fullmatch(value))
    return abs(value) <= _LARGEST if isinstance(value, int) else value is None or isinstance(value, float)


def without_quotes(message: str, *arguments: object) -> str:
    """For what an engine or a server says, which may repeat any part of the `arguments` that it was given."""
    for text in sorted(_private_texts(arguments), key=len, reverse=True):
        for form in (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]):
            if len(form) < _SHORTEST_QUOTE:  # It can be a part of any word.
                message = re.sub(rf"(?<![\w<.]){re.escape(form)}(?!\w)", "<...>", message)
            else:
                message = message.replace(form, "<...>")
    return message


def _private_texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _private_texts([*value, *value.values()])
    elif isinstance(value, list | tuple | set | frozenset):
        yield from (text for item in value for text in _private_texts(item))
    elif isinstance(value, str | int) and not is_harmless(value) and str(value).strip():
        yield str(value)


def _name(value: Any) -> Any:
    """A model's name is what a baseline is about, but an address may hold a key anywhere."""
    return digest(value) if isinstance(value, str) and re.search(r"://|\?.*=", value) else value


def _file_name(word: str) -> str:
    """A program's word may be a whole command line, by mistake."""
    path = word if os.path.exists(word) else word.strip().partition(" ")[0]  # noqa: PTH110 - which takes any text
    return re.sub(r"\s|(?<=^python)[\d.]+$", "", PurePath(path).name)


def _keys_within(script: str) -> list[str]:
    """Of one word that holds several, as after `sh -c`."""
    parts = re.findall(r"[^\s='\";]+", script) if " " in script else []
    return [value for name, value in pairwise(parts) if _is_credential(name)]


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(" ".join(words_of(name))))


def _conceal(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if not _is_credential(key))
        return {_conceal(key): _conceal(value[key]) for key in kept}
    if isinstance(value, list):
        items = list(map(_conceal, value))
        return digest(items) if sum(isinstance(item, int) for item in items) > _MOST_NUMBERS else items
    return value if is_harmless(value) else digest(value)
