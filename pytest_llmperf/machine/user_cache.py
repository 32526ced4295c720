"""Where we keep what outlasts a project: random models, and fetched releases."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-llmperf", name)
