"""What an engine warns of while it loads. Every warning still goes where it would have gone."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from pytest_llmperf.machine.text_files import without_colours
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.scrubbing import scrub

_MOST, _LONGEST = 5, 160
_PRINTED_WARNING = re.compile(r"^\W*warn(?:ing)?\b\W*(\w.*)", re.IGNORECASE | re.MULTILINE)
_LOCATION = re.compile(r"""(?<![\w.])(?:\w+://|[A-Za-z]:\\|~?/(?=[\w.]))[^\s'"`,)]*""")
_NOT_ABOUT_THE_MODEL = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)


@contextmanager
def logged_warnings(spec: ModelSpec) -> Iterator[list[str]]:
    """After the block, the list holds the first few warnings, fit to be committed: short, and with no path.

    with logged_warnings(spec) as warned:
        model = engine.load(spec.model)

    A warning that reaches neither `logging`, `warnings` nor stdout can be appended inside the block.
    """
    found: list[str] = []
    heard: list[str] = []
    with _watch_logging(heard.append), _watch_warnings(heard.append), _watch_stdout(heard.append):
        yield found
    shortened = (_shorten(message, spec) for message in (*found, *heard))
    found[:] = list(dict.fromkeys(filter(None, shortened)))[:_MOST]


def _shorten(message: str, spec: ModelSpec) -> str:
    text = scrub(message, spec.model, spec.tokenizer, spec.options).strip().partition("\n")[0]
    text = " ".join(_LOCATION.sub("<...>", text).split())
    first_sentence = re.split(r"(?<=[a-z]\.) (?=[A-Z])", text, maxsplit=1)[0]
    return first_sentence if len(first_sentence) <= _LONGEST else first_sentence[: _LONGEST - 3] + "..."


@contextmanager
def _watch_logging(note: Callable[[str], None]) -> Iterator[None]:
    # A handler on the root would miss the loggers that do not propagate, and silence logging's last resort.
    create = logging.getLogRecordFactory()
    records: list[logging.LogRecord] = []

    def create_and_keep(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = create(*arguments, **keywords)
        if (record.levelno or 0) >= logging.WARNING:
            records.append(record)
        return record

    logging.setLogRecordFactory(create_and_keep)
    try:
        yield
    finally:
        logging.setLogRecordFactory(create)
    for record in records:
        try:
            note(record.getMessage())
        except (TypeError, ValueError):  # The engine's arguments do not fit its own format.
            note(str(record.msg))


@contextmanager
def _watch_warnings(note: Callable[[str], None]) -> Iterator[None]:
    show = warnings.showwarning

    def note_and_show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, _NOT_ABOUT_THE_MODEL):
            note(str(message))
        show(message, category, *place, **more)

    warnings.showwarning = note_and_show
    try:
        yield
    finally:
        warnings.showwarning = show


@contextmanager
def _watch_stdout(note: Callable[[str], None]) -> Iterator[None]:
    """Some engines print their warnings."""
    tee = _Tee(sys.stdout)
    with redirect_stdout(cast(TextIO, tee)):
        yield
    for message in _PRINTED_WARNING.findall(without_colours("".join(tee.written)).replace("\r", "\n")):
        note(message)


class _Tee:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.written: list[str] = []

    def write(self, text: str) -> int:
        self.written.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
