"""The one scrubber. Text from outside, such as a log or an error, passes it on its way to a screen or a file."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

from pytest_llmperf.records import credentials
from pytest_llmperf.records.credentials import Span
from pytest_llmperf.records.privacy import is_harmless, may_be_secret

_QUOTE, _CREDENTIAL = "<...>", "****"
# In bytes. A shorter text can be a part of any word.
_SHORTEST = 4
# So much of a private text is cut wherever it stands. Half of it is enough where it stands apart, as between quotes.
_RUN = 16
_APART = re.compile(rb"""(?<!\w)['"]|\\?['"](?!\w)|(?<=\bb)['"]|\.\.\.|\xe2\x80\xa6|: |[\n`=\[\]]""")
# Such as the number of an account, or an e-mail address.
_IDENTIFIER = re.compile(rb"(?<![\w.+@-])(?=[\w.+-]*[\d@])[\w.+@-]{5,}\w")
_PATH = re.compile(r"(https?://)(?:[^\s`]*@)?([^/\s`'\")]+)[^\s`'\")]*")
_SWITCHES = ("yes", "disabled", "null")

_kept: dict[str, None] = {}
listeners: list[Callable[[tuple[str, ...]], None]] = []
"""They hear of each text that is newly kept private."""


def keep_private(*values: object) -> None:
    """From now on this process cuts the texts within `values`, and the secrets that its variables hold now."""
    texts = (text for text in (*_texts(values), *_secrets()) if len(_encoded(text)) >= _SHORTEST)
    if new := dict.fromkeys(text for text in texts if text not in _kept):
        _kept.update(new)
        for listener in listeners:
            listener(tuple(new))


def scrub(text: str, *private: object, paths: bool = True, is_ours: bool = False) -> str:
    """Without credentials, the values of secret variables, and any recognisable part of a private text.

    Those are the texts within `private`, and the ones that were kept private. Shorten a text only afterwards.
    Without `paths` an address keeps only its host, since some indexes have their token in the path.
    A text that `is_ours`, such as a SPEC or the name of a test, loses only what has the shape of a credential.
    """
    text = text if paths else _PATH.sub(r"\1\2", text)
    if is_ours:
        return _cut(text, credentials.by_shape(text), ())
    found = [*credentials.by_shape(text), *credentials.by_label(text)]
    return _cut(text, found, _quotes(text, frozenset({*_kept, *_texts(private), *_secrets()})))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list | tuple | set | frozenset):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str | int) and not is_harmless(value) and str(value).strip():
        yield str(value)


def _secrets() -> Iterator[str]:
    for name, value in os.environ.copy().items():
        yield from secrets_in(name, value.strip())


@lru_cache(maxsize=4096)
def secrets_in(name: str, value: str) -> tuple[str, ...]:
    """Of an address or a header only the credentials, and nothing of a switch or of the path to a key's file."""
    if not may_be_secret(name, value) or os.path.exists(value) or value.lower() in _SWITCHES:  # noqa: PTH110 - any text
        return ()
    parts = [value[start:end] for start, end in (*credentials.by_shape(value), *credentials.by_label(value))]
    parts += [unquote(part.partition(":")[2]) for part in parts]
    parts += [value, *value.split(",")] if credentials.names_a_variable(name) else []
    return tuple(part for part in parts if len(part) >= _SHORTEST and not is_harmless(part.lower()))


def _quotes(text: str, private: frozenset[str]) -> Iterator[Span]:
    """It goes by bytes, so that fewer characters are enough in a script whose characters say more."""
    data = _encoded(text)
    if not (data and private):
        return
    wholes, corpus = _forms(private)
    is_cut = bytearray(len(data))
    for start, end in (*_whole_quotes(data, wholes), *_partial_quotes(data, corpus)):
        is_cut[start:end] = b"\1" * (end - start)
    start = 0
    for place, character in enumerate(text):
        end = start + len(_encoded(character))
        if any(is_cut[start:end]) and character != "\n":
            yield place, place + 1
        start = end


@lru_cache(maxsize=2)
def _forms(private: frozenset[str]) -> tuple[set[bytes], bytes]:
    """The texts and their lines as a program may print them, and all of those in one."""
    forms = {_encoded(form) for text in private for form in _printed(text)}
    lines = {_encoded(line.strip()) for text in private for line in text.splitlines()}
    return forms | {line for line in lines if len(line) >= _RUN // 2}, b"\0".join(forms)


def _printed(text: str) -> set[str]:
    data = _encoded(text)
    quoted = json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text), ascii(text), repr(data)[1:]
    once = {form[1:-1] for form in quoted}
    twice = {each for form in once for each in (json.dumps(form)[1:-1], repr(f'"{form}')[2:-1])}
    return {text, " ".join(text.split()), quote(data), quote_plus(data), *once, *twice}


def _whole_quotes(data: bytes, wholes: Iterable[bytes]) -> Iterator[Span]:
    for whole in wholes:
        if len(whole) < _RUN and whole in data:
            pattern = rb"(?<![\w<.])%b(?!\w)" if len(whole) < _SHORTEST else rb"%b"
            yield from (match.span() for match in re.finditer(pattern % re.escape(whole), data))


def _partial_quotes(data: bytes, corpus: bytes) -> Iterator[Span]:
    half = _RUN // 2
    # Each run holds one of these blocks, which spares most searches in a long corpus.
    for block in range(0, len(data) - half + 1, half):
        if data[block : block + half] in corpus:
            starts = range(max(0, block - half + 1), min(block, len(data) - _RUN) + 1)
            yield from ((start, start + _RUN) for start in starts if data[start : start + _RUN] in corpus)
    edges = [0, *(edge for match in _APART.finditer(data) for edge in match.span()), len(data)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        part = data[start:end].strip()
        if len(part) >= half and part in corpus and not is_harmless(part.decode(errors="replace")):
            yield (start := data.index(part, start)), start + len(part)
    for match in _IDENTIFIER.finditer(data):
        if match[0] in corpus and not is_harmless(match[0].decode()):
            yield match.span()


def _cut(text: str, found: Iterable[Span], quotes: Iterable[Span]) -> str:
    """Spans that touch become one mark."""
    marks = sorted([*((*span, _CREDENTIAL) for span in found), *((*span, _QUOTE) for span in quotes)])
    parts, done = list[str](), 0
    for start, end, mark in marks:
        if not parts or start > done:
            parts += [text[done:start], mark]
        elif mark == _QUOTE:
            parts[-1] = mark
        done = max(done, end)
    return "".join(parts) + text[done:]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
