"""A user's project in a git repository, and timed runs of pytest in it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str
    entries: tuple[dict, ...] = ()
    """The run file's entry for each measurement."""

    @property
    def verdicts(self):
        return dict(Counter(entry["verdict"] for entry in self.entries))


class Project:
    """The repository is `path`. Whatever else a benchmark writes goes beside it, in `folder`."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "project"
        self.python, self.environment = sys.executable, dict(os.environ)
        self.path.mkdir(parents=True, exist_ok=True)

    def load_no_other_plugins(self):
        options = f"-p llmperf {self.environment.get('PYTEST_ADDOPTS', '')}"
        self.environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": options}

    def import_from(self, folder):
        paths = filter(None, [str(folder), self.environment.get("PYTHONPATH")])
        self.environment["PYTHONPATH"] = os.pathsep.join(paths)

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(text)

    def run(self, *command, exit_codes=(0,)):
        start_s = time.perf_counter()
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True)
        if done.returncode not in exit_codes:
            sys.exit(f"{done.stdout}{done.stderr}\n{command[0]} ended with exit code {done.returncode}.")
        return Run(time.perf_counter() - start_s, done.stdout + done.stderr)

    def pytest(self, *arguments):
        """A red test is a result. A run that measured nothing ends the benchmark."""
        results = self.folder / "run.json"
        results.unlink(missing_ok=True)
        run = self.run(self.python, "-m", "pytest", f"--llmperf-json={results}", *arguments, exit_codes=(0, 1))
        if not (results.exists() and (entries := json.loads(results.read_bytes())["tests"])):
            sys.exit(run.output)
        return Run(run.seconds, run.output, tuple(entries))

    def git(self, *arguments):
        return self.run("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid", *arguments)

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change")

    @property
    def is_recorded(self):
        return (self.path / ".git/refs/tags/recorded").exists()

    def record(self, files, *arguments):
        """Commits these files with their baselines."""
        self.write({"pytest.ini": "", ".gitignore": "__pycache__\n"} | files)
        self.git("init")
        run = self.pytest("--llmperf-update", *arguments)
        if not any(self.path.glob("baselines/*/*.json")):
            sys.exit(run.output)
        self.commit({})
        self.git("tag", "recorded")
        return run

    def restore(self):
        """Goes back to the commit of the baselines."""
        self.git("reset", "--hard", "recorded")
        shutil.rmtree(self.path / "__pycache__", ignore_errors=True)


@contextmanager
def opened(keep=None):
    """A project in the folder to keep, or in a temporary one."""
    with tempfile.TemporaryDirectory() as temporary:
        yield Project(Path(keep or temporary).resolve())
