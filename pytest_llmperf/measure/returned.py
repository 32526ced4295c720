"""What a callable has returned: a stream, a finished value, or something whose work is still to come."""

import io
import os
import threading
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, MappingView, Set
from concurrent.futures import Future
from inspect import isasyncgen, isawaitable, isgenerator
from itertools import islice
from multiprocessing.pool import ApplyResult
from tarfile import TarFile
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import Any
from wave import Wave_read, Wave_write
from zipfile import ZipFile

from pytest_llmperf.records.errors import InputError, InvalidMeasurementError

__tracebackhide__ = True

_MOST_PARTS = 16
_FIRST_ERROR_STATUS = 400
_FILES = (os.PathLike, SpooledTemporaryFile, TemporaryDirectory, TarFile, ZipFile, Wave_read, Wave_write)


class HTTPStatusError(InvalidMeasurementError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__("server_error", message)
        self.status = status


def is_stream(value: object) -> bool:
    if _status(value) is not None or _is_file(value):
        return False
    if isinstance(value, Iterator | AsyncIterable):
        return True
    kind = type(value)  # An SDK's answer is a model of pydantic, which iterates over its fields.
    is_whole = isinstance(value, Set | MappingView) or hasattr(kind, "__getitem__") or hasattr(kind, "model_dump")
    return isinstance(value, Iterable) and not is_whole


def require_finished(value: Any, subject: str) -> None:
    """Raises if the value's work is still to come, since only its start would have been timed."""
    start = f"{subject} returned a {type(value).__name__}"
    if (status := _status(value)) is not None:
        if _is_unread(value):
            raise InputError(
                f"{start} whose body is not read yet. Read it in the callable, or yield its lines as they come."
            )
        if status >= _FIRST_ERROR_STATUS:
            raise HTTPStatusError(status, f"{start} with HTTP {status}, so an error would be timed. Fix the request.")
        return
    if _is_running(value):
        raise InputError(
            f"{start}, which may still be running. Wait for the result in the callable, as with .result() or await."
        )
    if any(hasattr(type(value), name) for name in ("__enter__", "__aenter__")) and not _is_data(value):
        raise InputError(
            f"{start}, a context manager, which works only once it is entered. Enter it in the callable, as in: with "
            "... as stream: yield from stream"
        )
    for part in islice(_parts(value), _MOST_PARTS):
        if (isinstance(part, Iterator | AsyncIterable) and not _is_file(part)) or _is_running(part):
            raise InputError(
                f"{start} that holds an unfinished {type(part).__name__}. Return the {type(part).__name__} itself, or "
                "finish it in the callable."
            )


def _is_file(value: object) -> bool:
    """Whether it is a file whose content is all there. A pipe or a socket cannot seek, and is a stream."""
    if isinstance(value, _FILES):
        return True
    is_wrapper = type(value).__module__ == "tempfile"
    file = getattr(value, "file", None) if is_wrapper else value
    return isinstance(file, io.IOBase) and (file.closed or file.seekable())


def _is_data(value: object) -> bool:
    """A file, an image or a buffer has a `with` only to be closed."""
    return _is_file(value) or hasattr(value, "__array_interface__") or hasattr(type(value), "__getitem__")


def _status(value: Any) -> int | None:
    """The status code, if `value` is a response of any HTTP client."""
    for name in ("status_code", "status") if hasattr(value, "headers") else ():
        if isinstance(status := getattr(value, name, None), int):
            return status
    return None


def _is_unread(response: Any) -> bool:
    if hasattr(response, "isclosed"):  # http.client and urllib3.
        return not response.isclosed()
    # Those of httpx, requests and aiohttp.
    flags = (getattr(response, name, None) for name in ("is_stream_consumed", "_content_consumed", "closed"))
    return any(flag is False for flag in flags) or hasattr(response, "body_iterator")


def _is_running(value: object) -> bool:
    if isinstance(value, threading.Thread):
        return value.is_alive()
    return isinstance(value, Future | ApplyResult) or isawaitable(value)


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return (each for each in getattr(value, "__dict__", {}).values() if isgenerator(each) or isasyncgen(each))
