"""Unquantized weights, as transformers loads them."""

from pathlib import Path

from pytest_llmperf.backends.random_models.folder import write_folder
from pytest_llmperf.backends.random_models.shapes import Shape


def write(shape: Shape, folder: Path) -> None:
    write_folder(shape, folder, dtype=shape.dtype)
