"""`llmperf init [MODEL]`. It asks nothing, so it behaves the same in a script."""

import os
import shlex
import shutil
import sys
import sysconfig
import textwrap
from argparse import Namespace
from pathlib import Path

from pytest_llmperf.machine.text_files import shown, write_atomically
from pytest_llmperf.report.lines import printable
from pytest_llmperf.scaffold.plan import Plan, make


def run(arguments: Namespace) -> int:
    plan = make(Path.cwd(), arguments.model, arguments.file)
    for path, text in plan.files.items():
        print(f"{'kept' if text is None else _write(path, text):<9}{printable(_from_here(path))}")
    width = min(shutil.get_terminal_size().columns, 100)
    for note in plan.notes:
        print("", *textwrap.wrap(printable(note), width, break_long_words=False, break_on_hyphens=False), sep="\n")
    print("\nNext, record a baseline and commit it:")
    for command in (_record(plan), _commit(plan)):
        print(f"  {printable(command)}")
    return 0


def _write(path: Path, text: str) -> str:
    mode = path.stat().st_mode if path.exists() else None
    write_atomically(path, text)
    if mode is None:
        return "wrote"
    path.chmod(mode)
    return "added to"


def _record(plan: Plan) -> str:
    """From another folder, pytest may not collect the test, or may take another rootdir."""
    project = plan.project
    paths = project.paths_to_collect if Path.cwd() == project.rootdir else [project.tests]
    return shlex.join([*_pytest(plan), "-m", "llmperf", "--llmperf-update", *map(_from_here, paths)])


def _pytest(plan: Plan) -> list[str]:
    """The command that runs the pytest of this environment."""
    if "UV_RUN_RECURSION_DEPTH" in os.environ:  # Then it is on PATH only until we end.
        return ["uv", "run", "pytest"]
    if plan.dependencies.installer == "poetry":
        return ["poetry", "run", "pytest"]
    found = shutil.which("pytest")
    if found and Path(found).parent == Path(sysconfig.get_path("scripts")):
        return ["pytest"]
    return [shown(Path(sys.executable)), "-m", "pytest"]


def _commit(plan: Plan) -> str:
    add = shlex.join(["git", "add", *map(_from_here, plan.to_commit)])
    return f'{"" if plan.project.tree else "git init && "}{add} && git commit -m "Guard inference speed"'


def _from_here(path: Path) -> str:
    name = Path(os.path.relpath(path)).as_posix()
    return f"./{name}" if name.startswith("-") else name
