"""The lines of a log that GitHub's runner obeys. The syntax is that of ActionCommand.cs in actions/runner."""

import re
from typing import TextIO

_IN_DATA = {ord(each): f"%{ord(each):02X}" for each in "%\r\n"}
_IN_PROPERTY = _IN_DATA | {ord(each): f"%{ord(each):02X}" for each in ":,"}
# The runner looks for "::" at the start of a line, after any space, and for the older "##[" anywhere in it.
_COMMAND = re.compile(r"(?:^|(?<=[\r\n]))[^\S\r\n]*:(?=:)|##\[")


def command(name: str, data: str, **properties: object) -> str:
    pairs = (f"{key}={str(value).translate(_IN_PROPERTY)}" for key, value in properties.items() if value is not None)
    return f"::{name} {','.join(pairs)}::{data.translate(_IN_DATA)}"


def escape_commands(text: str) -> str:
    r"""With the one character that would make a command of it written as an escape: `##\x5b`."""
    return _COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", text)


def print_as_text(text: str, file: TextIO | None = None) -> None:
    """For what holds a name or an error from a test or a file."""
    print(escape_commands(text), file=file)
