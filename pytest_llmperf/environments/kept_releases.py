"""The releases that were fetched, and the bytecode of all environments. They outlast a command, within a limit."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.records.limits import MAX_KEPT_BYTES

# Another command may still be running on what was used so lately.
_IN_USE_S = 24 * 3600


def keep(unpacked: Path, name: str, releases: Path) -> Path:
    """Moves a release there. It is filed by content, so that it gets the same path, and bytecode, each time."""
    kept = releases / f"{name}-{_content_digest(unpacked)}"
    releases.mkdir(exist_ok=True)
    with suppress(OSError):  # It is there from an earlier run.
        unpacked.rename(kept)
    with suppress(OSError):
        os.utime(kept)
    return kept


def trim(folders: Sequence[Path], bytecode: Path, most_bytes: int = MAX_KEPT_BYTES) -> None:
    """Removes the releases and builds that were used longest ago, and the bytecode of folders that are gone."""
    with suppress(OSError):  # Another command is at it too.
        used_s = {folder: folder.stat().st_mtime for each in folders for folder in each.glob("*")}
        idle = {folder for folder, then_s in used_s.items() if time.time() - then_s > _IN_USE_S}
        total = 0
        for folder in sorted(used_s, key=used_s.__getitem__, reverse=True) if idle else ():
            total += sum(path.lstat().st_size for path in folder.rglob("*"))
            if total > most_bytes and folder in idle:
                # Half of a release must never stand under its name.
                shutil.rmtree(folder.rename(folder.with_name(f"removed-{folder.name}")))
    for mirror, children, _ in os.walk(bytecode):
        if not os.path.lexists(Path(bytecode.anchor, Path(mirror).relative_to(bytecode))):
            shutil.rmtree(mirror, ignore_errors=True)
            children.clear()


def _content_digest(folder: Path) -> str:
    """Of the files themselves, since a RECORD need not hold their hashes. uv's notes differ from run to run."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name not in ("RECORD", "uv_cache.json") and path.parent != folder / "bin":
            digest.update(bytes(path.relative_to(folder)))
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()[:12]
