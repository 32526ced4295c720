import os
import time

from pytest_llmperf.environments import kept_releases
from pytest_llmperf.environments.linking import bytecode_of


def fetch(root, name, days_ago=None):
    (unpacked := root / f"{name}-{time.time_ns()}").mkdir()
    (unpacked / "module.py").write_text(name * 1000)
    kept = kept_releases.keep(unpacked, name, root / "releases")
    bytecode_of(kept, root / "bytecode").mkdir(parents=True, exist_ok=True)
    if days_ago is not None:
        os.utime(kept, (0, time.time() - days_ago * 24 * 3600))


def left(root, most_bytes):
    kept_releases.trim([root / "releases"], root / "bytecode", most_bytes)
    names = sorted(path.name for path in (root / "releases").iterdir())
    assert sorted(path.name for path in bytecode_of(root / "releases", root / "bytecode").iterdir()) == names
    return "".join(name[0] for name in names)


def test_those_used_longest_ago_go_with_their_bytecode(tmp_path):
    for name, days_ago in {"a": 9, "b": 8, "c": 7, "d": 6}.items():
        fetch(tmp_path, name, days_ago)
    fetch(tmp_path, "a")
    assert left(tmp_path, 4000) == "abcd"
    assert left(tmp_path, 2500) == "ad"


def test_what_a_running_command_may_need_stays(tmp_path):
    fetch(tmp_path, "a", 2)
    fetch(tmp_path, "b", 0.5)
    assert left(tmp_path, 0) == "b"
