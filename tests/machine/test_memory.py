"""Free memory, on made-up files of the kernel."""

from types import SimpleNamespace

import psutil
import pytest

from pytest_llmperf.machine import kernel_files, memory

GIB = 2**30
VERSION_2 = {"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"}
VERSION_1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 5 * GIB,
    "memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("line", "folder", "files", "free_gib"),
    [
        pytest.param("0::/", "", VERSION_2, 4, id="a container"),
        pytest.param("0::/jobs/ours", "jobs", VERSION_2, 4, id="a group above ours"),
        pytest.param("0::/", "", VERSION_2 | {"memory.high": 6 * GIB}, 2, id="a limit that throttles"),
        pytest.param("0::/", "", VERSION_2 | {"memory.max": "max"}, 64, id="no limit"),
        pytest.param("4:memory:/ours", "memory/ours", VERSION_1, 4, id="version 1"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, line, folder, files, free_gib):
    for path, text in {"proc/self/cgroup": line, **{f"groups/{folder}/{name}": files[name] for name in files}}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(kernel_files, "PROC", tmp_path / "proc")
    monkeypatch.setattr(kernel_files, "CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert memory.free()[memory.HOST] == free_gib * GIB


def test_memory_that_was_held_for_a_moment_counts():
    size = psutil.Process().memory_info().rss + len(b"x" * 2**27)
    assert memory.most_held_bytes() >= 0.9 * size
