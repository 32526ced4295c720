"""A user's venv, project and folder of wheels, for `llmperf ab` and `llmperf bisect`. No index is asked.

Each wheel holds one module. The project's test adds up the COST of every such module that is installed, and makes its
stream that much slower on the injected clock.
"""

import json
import os
import subprocess
import sys
import textwrap
import zipfile
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from pytest_llmperf.environments import linking
from pytest_llmperf.environments.distributions import Interpreter

TEST = """
    def test_chat(llmperf):
        llmperf.measure(lambda: stream(gap_s=0.02 * (1 + cost())))
"""
_HEAD = """\
import importlib, os, pkgutil, sysconfig
import pytest
from support.injected import processes_so_far, stream

def cost():
    names = [each.name for each in pkgutil.iter_modules([sysconfig.get_path("purelib")])]
    return sum(importlib.import_module(name).COST for name in names if name.startswith("toy_"))
"""
_PLUGIN_AND_ITS_NEEDS = {
    *("pytest-llmperf", "filelock", "msgspec", "numpy", "nvidia-ml-py", "packaging", "psutil", "uv", "pytest"),
    *("iniconfig", "pluggy", "pygments", "exceptiongroup", "tomli", "typing-extensions", "rich", "markdown-it-py"),
    "mdurl",
    "platformdirs",
}


@cache
def _outer():
    return Interpreter.at(sys.executable)


class Shop:
    def __init__(self, folder, cache_folder):
        self.folder = folder
        self.wheels, self.path = folder / "wheels", folder / "project"
        for each in (self.wheels, self.path):
            each.mkdir()
        tests = str(Path(__file__).parents[1])
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_", "GIT_"))}
        self.environment = inherited | {
            "PYTHONPATH": os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")])),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
            "UV_NO_CONFIG": "1",
            "XDG_CACHE_HOME": str(cache_folder),
        }
        self.python = self.make_venv("venv")
        (self.path / "pytest.ini").write_text("[pytest]\naddopts = -p support.injected\n")
        self.write()

    def make_venv(self, name, without=()):
        """With the plugin and little else, so that a process starts quickly."""
        chosen = [each for key, each in _outer().distributions.items() if key in _PLUGIN_AND_ITS_NEEDS - set(without)]
        outer = Interpreter(**vars(_outer()) | {"sites": [], "other_paths": []})
        return linking.make_environment(self.folder / name, outer, chosen, self.folder / "bytecode")

    def write(self, source=TEST, name="test_app.py"):
        (self.path / name).write_text(_HEAD + textwrap.dedent(source))

    def release(self, name, version, cost=0, needs=(), code="", files=()):
        """`cost` is Python, so it can look at other packages."""
        module = name.replace("-", "_")
        info, path = f"{module}-{version}.dist-info", self.wheels / f"{module}-{version}-py3-none-any.whl"
        head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        contents = {
            f"{module}/__init__.py": f"{code}\nVERSION = {version!r}\nCOST = {cost}\n",
            f"{info}/METADATA": "\n".join([*head, *(f"Requires-Dist: {each}" for each in needs)]) + "\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            **{file.replace("INFO", info): text for file, text in dict(files).items()},
        }
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in contents.items():
                wheel.writestr(file, text)
            wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in [*contents, f"{info}/RECORD"]))
        return path

    def history(self, name, *costs):
        """Releases 1, 2 and so on."""
        for number, cost in enumerate(costs, 1):
            self.release(name, str(number), cost)

    def install(self, *requirements, python=None):
        self._uv("install", "--no-deps", "--no-index", f"--find-links={self.wheels}", *requirements, python=python)

    def install_project(self, needs=()):
        """As `pip install -e .` does, with the code in src/."""
        (self.path / "src").mkdir()
        self.release("project", "1", needs=needs, files={"project.pth": str(self.path / "src")})
        self.install("project==1")
        (info,) = self.folder.glob("venv/lib/*/site-packages/project-1.dist-info")
        (info / "direct_url.json").write_text(json.dumps({"url": self.path.as_uri(), "dir_info": {"editable": True}}))

    def uninstall(self, *names):
        self._uv("uninstall", *names)

    def freeze(self):
        return self._uv("freeze")

    def record(self, *flags):
        ended = self.run(self.python, "-B", "-m", "pytest", "--llmperf-update", "--llmperf-processes=2", *flags)
        assert ended.returncode == 0, ended.stdout

    def llmperf(self, *arguments, **variables):
        """Its `json` is what --json wrote."""
        path = self.folder / "answer.json"
        path.unlink(missing_ok=True)
        ended = self.run(*self.command(arguments[0], f"--json={path}", *arguments[1:]), **variables)
        print(ended.stderr, ended.stdout, sep="\n")
        ended.json = json.loads(path.read_text()) if path.exists() else None
        return ended

    def culprits(self, *arguments, **variables):
        """Each as its package, last good and first bad release; and the output."""
        ended = self.llmperf("bisect", *arguments, **variables)
        assert ended.returncode == 0
        assert ended.json["format"] == 1
        return [
            (each["package"], each["last_good"], each["first_bad"]) for each in ended.json["culprits"]
        ], ended.stdout

    def command(self, *arguments):
        return [self.python, "-m", "pytest_llmperf", *arguments]

    def commit(self, message):
        if not (self.path / ".git").exists():
            self.git("init")
            (self.path / ".gitignore").write_text("processes.log\n")
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD").strip()

    def git(self, *arguments):
        ended = self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    @property
    def processes(self):
        log = self.path / "processes.log"
        return len(log.read_text().split()) if log.exists() else 0

    def run(self, *command, **variables):
        (self.path / "processes.log").unlink(missing_ok=True)
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, cwd=self.path, env=environment, capture_output=True, text=True, timeout=900)

    def _uv(self, *arguments, python=None):
        ended = self.run(find_uv_bin(), "pip", *arguments, f"--python={python or self.python}")
        assert ended.returncode == 0, ended.stderr
        return ended.stdout
