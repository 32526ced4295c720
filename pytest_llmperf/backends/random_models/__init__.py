"""`random:` models: seeded random weights in the format that a backend loads, written once and cached.

A dense model's speed does not depend on its weights, so these time like the real ones with no download.
"""

import importlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pytest_llmperf.backends.random_models.shapes import SHAPES, Shape
from pytest_llmperf.machine import user_cache
from pytest_llmperf.records.errors import InputError, unknown_name

PREFIX = "random:"
# Part of the cache's path. Raise it whenever the files that are written change.
_REVISION = 1


def shape_of(name: str) -> Shape:
    if name.removeprefix(PREFIX) not in SHAPES:
        raise unknown_name("model", name, (PREFIX + known for known in SHAPES))
    return SHAPES[name.removeprefix(PREFIX)]


def checkpoint(name: str, file_format: str, progress: Callable[[str], None]) -> Path:
    """The folder of this model. `file_format` names a module here that has `write(shape, folder)`."""
    shape = shape_of(name)
    if shape.takes_images and file_format != "dense":
        raise InputError(f"Only the transformers backend loads {name}. Leave out backend=.")
    folder = user_cache.folder("models") / f"{name.removeprefix(PREFIX)}-{file_format}-{_REVISION}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            progress(f"writing {name} to {folder}")
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                importlib.import_module(f"{__name__}.{file_format}").write(shape, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
