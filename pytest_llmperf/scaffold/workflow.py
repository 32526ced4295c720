"""The workflow that checks each pull request on GitHub's own runners."""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.machine import packages
from pytest_llmperf.machine.text_files import read_text
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.scaffold.dependencies import Dependencies, pip_install
from pytest_llmperf.scaffold.model_choice import ChosenModel
from pytest_llmperf.scaffold.own_source import OwnSource
from pytest_llmperf.scaffold.project import Project

_HEAD = """\
# Checks what each pull request can affect, and everything once it is merged. The baselines may come from any machine.
name: {name}

on:
  pull_request:
  push:
    branches: [main, master]

permissions:
  contents: read

concurrency:
  group: ${{{{ github.workflow }}}}-${{{{ github.ref }}}}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
"""
_COMMENT = """
  # The only job that may write. It runs none of the pull request's code.
  comment:
    needs: check
    if: ${{{{ !cancelled() && github.event_name == 'pull_request' }}}}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pull-requests: write
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          name: llmperf-check
          path: check
      - uses: {action}
        with:
          mode: report
          runs: check
          comment: true
"""
_IS_PULL_REQUEST = "github.event_name == 'pull_request'"
_SET_UP = {"uv": "astral-sh/setup-uv@v7", "pip": "actions/setup-python@v7", "poetry": "actions/setup-python@v7"}


def path_in(project: Project) -> Path:
    """Each project of a repository has its own."""
    words = re.findall(r"\w+", project.folder.relative_to(project.top).as_posix())
    return project.top / ".github" / "workflows" / f"{'-'.join(['llmperf', *words])}.yml"


def pins(model: ChosenModel, dependencies: Dependencies) -> list[str]:
    """Pins for the engine's packages that the project does not list, without a suffix such as `+cpu`."""
    installed = packages.installed()
    versions = {name: Version(installed[name]) for name in model.packages if name in installed}
    return [
        name if version.is_devrelease else f"{name}=={version.public}"
        for name, version in versions.items()
        if name not in dependencies.names
    ]


def text(project: Project, model: ChosenModel, dependencies: Dependencies, source: OwnSource) -> str:
    steps = [
        *_checkout(project, model),
        f"- uses: {_SET_UP[dependencies.installer]}",
        "  with:",
        f'    python-version: "{sys.version_info.major}.{sys.version_info.minor}"',
        *_install(project, model, dependencies, source),
        *_check(project, dependencies, source),
    ]
    comment = _COMMENT.format(action=_scalar(source.action)) if source.action else ""
    return _HEAD.format(name=path_in(project).stem) + "".join(f"      {line}\n" for line in steps) + comment


def _checkout(project: Project, model: ChosenModel) -> Iterator[str]:
    yield from ("- uses: actions/checkout@v7", "  with:", "    persist-credentials: false")
    yield from ("    # The commit of the baseline is run too.", "    fetch-depth: 0")
    if (project.top / ".gitmodules").is_file():
        yield "    submodules: recursive"
    attributes = project.top / ".gitattributes"
    if model.path and attributes.is_file() and "filter=lfs" in read_text(attributes):
        yield "    lfs: true"


def _install(project: Project, model: ChosenModel, dependencies: Dependencies, source: OwnSource) -> Iterator[str]:
    installer, install = dependencies.installer, pip_install(dependencies.installer)
    script = ["pipx install poetry"] * (installer == "poetry") + [
        f'{"uv" if installer == "uv" else "python -m"} venv "$RUNNER_TEMP/venv"',
        'source "$RUNNER_TEMP/venv/bin/activate"',
        'echo "$VIRTUAL_ENV/bin" >>"$GITHUB_PATH"',
    ]
    if unlisted := pins(model, dependencies):
        # They come first. Afterwards, they would undo a bump that the project makes one day.
        script += ["# The versions that `llmperf init` found. Remove each one once your project lists that package."]
        for_cpu = ["--torch-backend=cpu"] * (installer == "uv" and not model.engine.cuda_only)
        script += [shlex.join([*install, *for_cpu, *unlisted])]
    script += [shlex.join(each) for each in dependencies.commands] or ["# Install your own dependencies here."]
    script += [f"{shlex.join(install)} {arguments}" for arguments in source.installs]
    yield "- name: Install the project and its engine"
    yield from (f"  {line}" for line in _working_directory(project, project.folder))
    if source.secret:
        yield from ("  env:", f"    {source.secret}: ${{{{ secrets.{source.secret} }}}}")
    yield "  run: |"
    yield from (f"    {_inert(line)}" for line in script)


def _check(project: Project, dependencies: Dependencies, source: OwnSource) -> Iterator[str]:
    paths = [f"./{path.relative_to(project.rootdir).as_posix()}" for path in project.paths_to_collect]
    folder = _working_directory(project, project.rootdir)
    if source.action:
        inputs = [*folder, *(f"args: {_scalar(shlex.quote(path))}" for path in paths)]
        inputs += [f"changed: ${{{{ {_IS_PULL_REQUEST} }}}}", *['install: "false"'] * (OURS in dependencies.names)]
        yield from (
            "- name: Check",
            f"  uses: {_scalar(source.action)}",
            "  with:",
            *(f"    {line}" for line in inputs),
        )
    else:
        passes = (project.rootdir.relative_to(project.top) / ".llmperf/passes").as_posix()
        key = f"{path_in(project).stem}-passes-"
        yield from ("- uses: actions/cache@v5", "  with:", f"    path: {_scalar(passes)}")
        yield from (f"    key: {key}${{{{ github.run_id }}}}-${{{{ github.run_attempt }}}}", f"    restore-keys: {key}")
        command = ["python", "-m", "pytest", "-m", "llmperf", "--llmperf-strict", *paths]
        yield from (
            "- name: Check",
            *(f"  {line}" for line in folder),
            "  run: >-",
            f"    {_inert(shlex.join(command))}",
        )
        yield f"    ${{{{ {_IS_PULL_REQUEST} && '--llmperf-changed' || '--llmperf' }}}}"


def _working_directory(project: Project, folder: Path) -> list[str]:
    place = _scalar(f"./{folder.relative_to(project.top).as_posix()}")
    return [f"working-directory: {place}"] * (folder != project.top)


def _scalar(value: str) -> str:
    is_plain = re.fullmatch(r"[\w.][\w ./@-]*\w", _inert(value))
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _inert(value: str) -> str:
    """GitHub evaluates an expression even in quotes."""
    if "${{" in value or not value.isprintable():
        raise InputError(f"A workflow cannot hold {value!r:.80} as text. Rename what has ${{{{ or a control character.")
    return value
