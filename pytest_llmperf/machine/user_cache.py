"""Where we keep what outlasts a project: random models, and fetched releases."""

from pathlib import Path

from platformdirs.unix import Unix


def folder(name: str) -> Path:
    """Under ~/.cache on every system, as the models of Hugging Face are."""
    return Unix("pytest-llmperf").user_cache_path / name


def is_at(real_path: Path) -> bool:
    return real_path == folder("").resolve()
