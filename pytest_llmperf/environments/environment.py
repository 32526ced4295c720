"""Where a worker can be started."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_llmperf.environments import bytecode, workspace
from pytest_llmperf.environments.checkouts import Checkout


@dataclass(frozen=True)
class Environment:
    command: Sequence[str]
    """A Python interpreter, or a prefix that `pytest` is run through."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Over the user's. An empty one is taken away."""
    folder: Path = field(default_factory=Path.cwd)
    is_prefix: bool = False
    sys_path: tuple[str, ...] | None = None
    """Only for the environment of this very process."""
    checkout: Checkout | None = None
    is_remote: bool = False
    """Its paths are those of another host."""
    launcher: Sequence[str] = ()
    """It goes before the command, and confines it."""

    @classmethod
    def current(cls, folder: Path | None = None) -> "Environment":
        variables = bytecode.kept_in(workspace.bytecode_folder()) if bytecode.is_never_kept() else {}
        return cls([sys.executable], variables, folder or Path.cwd(), sys_path=tuple(map(os.fspath, sys.path)))

    def with_variables(self, more: Mapping[str, str]) -> "Environment":
        return replace(self, variables={**self.variables, **more})

    def argument(self, word: str) -> str:
        """An absolute path would lead back to the working tree."""
        return self.checkout.moved(word) if self.checkout else word
