"""Reading text however it was saved, and writing it so that a crash loses nothing."""

import io
import json
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_FILE_BYTES

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})(\s|$)", re.MULTILINE)
_CONFLICT = re.compile(r"(?ms)^<{7}[^\n]*\n(.*?)(?:^\|{7}.*?)?^={7}\n(.*?)^>{7}[^\n]*\n?")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class BadFileError(InputError):
    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{shown(path)}{f', line {line}' if line else ''}: {problem}")


def shown(path: Path) -> str:
    """Relative to the working directory where it lies within it."""
    with suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def exists(path: Path) -> bool:
    """A folder that we may not enter is no evidence that a file is missing."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise _unreadable(path, error) from None
    return True


def _unreadable(path: Path, error: OSError) -> BadFileError:
    return BadFileError(path, None, f"cannot be read ({error.strerror}). Check the path.")


def read_text(path: Path) -> str:
    return decode(path, read_bytes(path))


def read_bytes(path: Path) -> bytes:
    """Reads a file or a pipe, up to the limit on the size of files."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(content) > MAX_FILE_BYTES:
        raise BadFileError(
            path, None, f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Split or shorten the file."
        )
    return content


def decode(path: Path, content: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it, with or without a byte-order mark and with any line ends."""
    try:
        # What matters in these files is ASCII, so a stray byte of another encoding in a name is let through.
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape").read()
    except UnicodeError:
        raise BadFileError(path, None, "not valid text. Save it as UTF-8.") from None


def conflict_line(text: str) -> int | None:
    marker = _CONFLICT_MARKER.search(text)
    return text.count("\n", 0, marker.start()) + 1 if marker else None


def sides_of_conflict(text: str) -> tuple[str, str]:
    return _CONFLICT.sub(r"\1", text), _CONFLICT.sub(r"\2", text)


def without_colours(text: str) -> str:
    """Removes the escape codes from what a program wrote for a terminal."""
    return _ESCAPE.sub("", text)


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Readers, and whoever looks after a crash or a full disk, find the old file or the new one."""
    content = (part.encode("utf-8", "backslashreplace") for part in ([text] if isinstance(text, str) else text))
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_bytes(b"".join(content))
            return
        _replace(path.resolve(), content)
    except OSError as error:
        raise BadFileError(
            path, None, f"cannot be written ({error.strerror}), and was left as it was. Fix that and run again."
        ) from None


def _replace(path: Path, content: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
