"""Running a program such as uv or git, so that nothing of it outlives us."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.records.errors import InputError

# A shell waits beside the program for our end of a pipe to close, as it does however we end. Then it kills their group.
_GUARD = ["/bin/sh", "-c", 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-', "sh"]


@dataclass(frozen=True)
class Ended:
    exit_code: int
    stdout: str
    stderr: str


def run(
    command: Sequence[str | Path],
    *,
    environment: Mapping[str, str] | None = None,
    directory: Path | None = None,
    timeout_s: float | None = None,
) -> Ended:
    if not shutil.which(str(command[0]), path=(environment or os.environ).get("PATH")):
        raise InputError(f"Cannot run {command[0]}. Check its name and permissions.")
    guarded = [*_GUARD, *command] if os.name == "posix" else command
    # Files and not pipes, which a helper that stays behind, such as ssh's, would hold open.
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as out,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as err,
    ):
        with subprocess.Popen(
            guarded,
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            cwd=directory,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                process.wait(timeout_s)
            finally:
                process.communicate()  # Closes the pipe and waits, so that nothing writes while we clean up.
        out.seek(0)
        err.seek(0)
        return Ended(process.returncode, out.read(), err.read())
