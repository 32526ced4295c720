"""An interpreter, and the distributions that it sees."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from pytest_llmperf.environments import programs
from pytest_llmperf.machine.distribution import Distribution, installed_in, is_site
from pytest_llmperf.records.errors import InputError

OURS = "pytest-llmperf"
_PROBE = """
import json, platform, sys, sysconfig
print("\\n" + json.dumps([
    sys.executable, getattr(sys, "_base_executable", sys.executable), platform.python_version(),
    sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_path("stdlib"), [path for path in sys.path if path],
]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    base_executable: str
    version: str
    abi: str
    sites: list[Path]
    """The folders on its import path into which distributions are installed."""
    other_paths: list[Path]
    """The rest of that path, without the standard library."""
    distributions: dict[str, Distribution]

    @classmethod
    def at(cls, executable: str) -> "Interpreter":
        ended = programs.run([executable, "-B", "-c", _PROBE])
        try:
            real, base, version, abi, library, paths = json.loads(ended.stdout.strip().rpartition("\n")[2])
        except (ValueError, TypeError):
            raise InputError(
                f"{executable} is not a Python interpreter. For a command that pytest runs through, "
                f"write cmd:{executable}"
            ) from None
        folders = [folder for folder in dict.fromkeys(Path(path).absolute() for path in paths) if folder.is_dir()]
        sites = list(filter(is_site, folders))
        others = [folder for folder in folders if folder not in sites and not folder.is_relative_to(library)]
        return cls(real, base, version, abi, sites, others, installed_in([*sites, *others]))

    @property
    def markers(self) -> dict[str, str]:
        return {"python_full_version": self.version, "python_version": ".".join(self.version.split(".")[:2])}

    def needs(self, requirement: Requirement) -> bool:
        return requirement.marker is None or requirement.marker.evaluate(self.markers | {"extra": ""})

    @property
    def python_path(self) -> list[str]:
        """The user's PYTHONPATH, less the folders whose packages would hide an environment's."""
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return [str(path) for entry in entries if (path := Path(entry).absolute()) not in self.sites]
