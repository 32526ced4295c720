import errno
import json
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.store.baseline_folder import Store
from support.records import MACHINE, PACKAGES, baseline, process


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "baselines")


def test_similar_ids_do_not_collide(store):
    ids = ["t.py::t[a/b]", "t.py::t[a_b]", "t.py::t[A_b]", "x/t.py::t[a_b]", "t.py::t[../../up]", "t.py::t[日本]"]
    ids += [f"t.py::t[{'a' * 300}{end}]" for end in "12"]
    keys = [(test_id, name) for test_id in ids for name in (None, "a/b", "a_b", "A_b", "n" * 300)]
    paths = [store.save(baseline(test_id, name=name), PACKAGES) for test_id, name in keys]
    assert len({path.name.lower() for path in paths}) == len(keys)
    assert max(len(path.name) for path in paths) < 140
    assert store.files(MACHINE) == sorted(paths)
    assert [store.find(key, MACHINE).key for key in keys] == keys


def test_a_reviewer_reads_the_summary_first_and_a_trial_a_line(store):
    path = store.save(baseline(processes=(process(count=64),) * 5), PACKAGES)
    text = path.read_text()
    assert list(json.loads(text))[:3] == ["format", "id", "summary"]
    assert sum('"waits_us":[100000,20000,' in line for line in text.splitlines()) == 50
    assert len(text) < 40_000


def test_the_package_list_is_stored_once(store):
    for test_id in "abc":
        store.save(baseline(test_id), PACKAGES)
    assert len(list(store.folder.glob("_environments/*"))) == 1
    assert store.packages(baseline().environment) == PACKAGES


@pytest.mark.parametrize(
    "change", [{"gpu": "H200"}, {"gpu_count": 2}, {"gpu_memory_gib": 40}, {"cores": 8}, {"cpu": "x"}]
)
def test_other_hardware_has_another_baseline(store, change):
    store.save(baseline(), PACKAGES)
    assert store.find(baseline().key, replace(MACHINE, **change)) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_baseline_saved_on_windows_reads_the_same(store, encoding):
    path = store.save(baseline("t.py::é"), PACKAGES)
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert store.find(("t.py::é", None), MACHINE) == baseline("t.py::é")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"format": 1', '"format": 2', "format 2 is newer.*Upgrade"),
        ("[100000,", "[-1,", "Expected `int` >= 0"),
        ("[100000,", "[NaN,", "Expected `int`"),
        ('"cores": 16', '"cores": "16"', "Expected `int`"),
        ('"cores": 16', '"cores": @', "not valid JSON"),
    ],
)
def test_damage_is_named_by_file_and_line(store, old, new, problem):
    path = store.save(baseline(), PACKAGES)
    head, _, tail = path.read_text().rpartition(old)
    path.write_text(head + new + tail)
    with pytest.raises(InputError, match=f"{path.name}, line {head.count(chr(10)) + 1}: {problem}"):
        store.verify([baseline().id])


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1}', "[" * 100_000, "9" * 100_000])
def test_what_is_no_baseline_is_refused(store, text):
    store.save(baseline(), PACKAGES).write_text(text)
    with pytest.raises(InputError, match="Restore it from git"):
        store.find(baseline().key, MACHINE)


def test_a_full_disk_loses_nothing(store, monkeypatch):
    path = store.save(baseline(), PACKAGES)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match=r"No space left on device.*left as it was"):
        store.save(baseline(notes=("changed",)), PACKAGES)
    assert store.find(baseline().key, MACHINE) == baseline()
    assert list(path.parent.iterdir()) == [path]


def test_being_killed_during_a_write_loses_nothing(store):
    path = store.save(baseline(), PACKAGES)
    writer = (
        "import os, sys, pathlib; from pytest_llmperf.machine.text_files import write_atomically; "
        "os.fsync = lambda _: os.kill(os.getpid(), 9); write_atomically(pathlib.Path(sys.argv[1]), 'half')"
    )
    assert subprocess.run([sys.executable, "-c", writer, path]).returncode == -9
    assert store.find(baseline().key, MACHINE) == baseline()
    assert store.files() == [path]
