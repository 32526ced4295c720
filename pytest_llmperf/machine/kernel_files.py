"""Reading what Linux tells of itself. On any other system, each file reads as empty."""

import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[1]) if match else None


def control_groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 1 or 2. A container sees its own at the root."""
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.*)$", read(PROC / "self/cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            yield from (root / part for part in (Path(path), *Path(path).parents))


def cpu_pressure_us() -> int | None:
    """The running total of the time in which some task waited for a core."""
    return number(r"some .*total=(\d+)", read(PROC / "pressure/cpu"))


def mapped_files(pid: int | None = None) -> list[str]:
    """The libraries and the weights in a process's memory. By default, in this one's."""
    return re.findall(r" (/.*)", read(PROC / f"{pid or 'self'}/maps"))
