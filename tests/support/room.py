"""A host with room for ROOM models of 10 GiB. A sample project loads this as a plugin, and calls `load()`.

Each load is logged in NOTES with the number of models that are then alive, its own included.
"""

import os
from pathlib import Path

from pytest_llmperf.machine import cores, memory
from support.processes import is_running

MODEL_BYTES = 10 * 2**30


def use(project, notes, room):
    project.configure(addopts="-p support.room")
    return {"ROOM": room, "NOTES": notes, "XDG_CACHE_HOME": notes}  # An old side can write only to a cache.


def load():
    (_notes() / f"{os.getpid()}.model").touch()
    with (_notes() / "loads").open("a") as log:
        print(len(_alive()), file=log)


def most_alive(notes):
    return max(map(int, (notes / "loads").read_text().split()))


def pids(notes):
    return [int(each.stem) for each in notes.glob("*.model")]


def pytest_addoption():
    cores.usable_cores = lambda: 4
    memory.free = lambda: {memory.HOST: round((1.3 * int(os.environ["ROOM"]) - len(_alive())) * MODEL_BYTES)}
    memory.most_held_bytes = lambda: MODEL_BYTES * (os.getpid() in _alive())


def _notes():
    return Path(os.environ["NOTES"])


def _alive():
    return list(filter(is_running, pids(_notes())))
