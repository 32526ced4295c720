"""A user's project in a temporary folder."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ONE_TEST = """
    def test_chat(llmperf):
        llmperf.measure(stream)
"""
QUICK = ["--llmperf-budget=0", "--llmperf-processes=1", "--llmperf-tolerance=9000%"]
"""For real times, which no test may judge."""
_HOME = Path.home()


class Project:
    """Tests may use `stream`, `sleep`, `os` and `pytest` without importing them."""

    def __init__(self, pytester, monkeypatch):
        self.pytester = pytester
        self.path = pytester.path
        self._monkeypatch = monkeypatch
        tests = str(Path(__file__).parents[1])
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")])))
        # pytester moves the home folder, and with it the cache of models.
        monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(_HOME / ".cache"))
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        monkeypatch.setenv("COLUMNS", "200")
        # Where our own tests run under GitHub Actions, a sample project must not write to that job's summary.
        for name in ("CI", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
            monkeypatch.delenv(name, raising=False)
        # Nor must pytest-benchmark take it for one of our own xdist workers.
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        self.configure()

    def configure(self, *lines, addopts="", injected=True):
        plugins = "-p llmperf -p support.injected" if injected else "-p llmperf"
        self.pytester.makeini("\n".join(["[pytest]", f"addopts = {plugins} {addopts}", *lines]))
        self._imports = "from support.injected import sleep, stream\n" if injected else ""

    def write(self, source=ONE_TEST, name="test_app"):
        path = self.path / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"import os, pytest\n{self._imports}{textwrap.dedent(source)}")

    def pytest(self, *args, **environment):
        return self._run("pytest", "--basetemp", self.path / "basetemp", *args, **environment)

    def check(self, *args, **environment):
        return self.pytest("--llmperf", "--llmperf-json=run.json", *args, **environment)

    def update(self, *args, processes=2, **environment):
        flags = ["--llmperf-update", "--llmperf-json=run.json"]
        return self.pytest(*flags, *([f"--llmperf-processes={processes}"] if processes else []), *args, **environment)

    def llmperf(self, *args, **environment):
        return self._run("pytest_llmperf", *args, **environment)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, cwd=self.path, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self):
        if not (self.path / ".git").exists():
            self.git("init")
            (self.path / ".gitignore").write_text("*.log\nrun.json\nstdout\nstderr\n__pycache__\n*.bin\nlocks\n")
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "-m", "Any")
        return self.git("rev-parse", "HEAD")

    @property
    def entries(self):
        """Those of the last run's file."""
        return json.loads((self.path / "run.json").read_text())["tests"]

    @property
    def verdicts(self):
        return [entry["verdict"] for entry in self.entries]

    @property
    def workers(self):
        """How many workers the last command gave tests to."""
        log = self.path / "processes.log"
        return len(log.read_text().split()) if log.exists() else 0

    def files(self):
        """Everything under baselines/, byte for byte."""
        return {path: path.read_bytes() for path in sorted(self.path.glob("baselines/**/*")) if path.is_file()}

    def baselines(self):
        return {path: json.loads(text) for path, text in self.files().items() if path.parent.name != "_environments"}

    def _run(self, module, *args, **environment):
        (self.path / "processes.log").unlink(missing_ok=True)
        with self._monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            return self.pytester.run(sys.executable, "-m", module, *args, timeout=600)
