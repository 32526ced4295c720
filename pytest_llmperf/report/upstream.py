"""A culprit as a short report in Markdown, for the package's maintainers."""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_llmperf.bisect.answers import Culprit
from pytest_llmperf.machine.text_files import read_text
from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.privacy import is_harmless
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import culprits
from pytest_llmperf.report.explanation import headline
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.markdown import fenced

_CONTEXT = ("torch", "transformers", "accelerate", "numpy")
_LEFT_OUT = "<...>"


def markdown(culprit: Culprit) -> str:
    outcome, boundary = culprit.outcomes[0], culprit.boundaries[-1]
    file, _, name = outcome.id.partition("::")
    guilty = {change.package for each in culprit.boundaries for change in each.changes}
    versions = [f"{each} {boundary.slow[each]}" for each in _CONTEXT if each in boundary.slow and each not in guilty]
    setting = [f"Python {culprit.python}", *versions, *_hardware(outcome)]
    sides = (
        f"--{flag} {shlex.quote(f'{package}=={packages[package]}')}"
        for flag, packages in (("old", boundary.fast), ("new", boundary.slow))
        for package in sorted(guilty & packages.keys())
    )
    test = shlex.quote(f"{Path(file).name}::{name}")
    command = f"llmperf ab {' '.join(sides)} {test}"
    if not guilty <= boundary.fast.keys() & boundary.slow.keys():
        command = f"pytest --llmperf-update {test}  # Before the change.\npytest --llmperf {test}  # After it."
    source = _test_source(Path(culprit.root, file), re.split(r"::|\[", name)[0], outcome.measurement.declared.values())
    saving = f"To reproduce it, save this as {_code(Path(file).name)}, with any text in place of {_code(_LEFT_OUT)}."
    found = [headline(outcome), *culprits.of_answers(outcome), *(f"cause: {each}" for each in outcome.causes)]
    parts = [
        f"### {'Changed answers' if outcome.reason == CHANGED else 'Slowdown'} in {_code(culprits.title(culprit))}",
        fenced("text", "\n".join(map(printable, found))),
        f"Measured with pytest-llmperf in {len(outcome.measurement.processes)} alternating fresh processes a side, "
        f"with all other packages the same: {_code(', '.join(setting))}.",
        *([saving, fenced("python", source)] if source else []),
        fenced("sh", command),
    ]
    return scrub("\n\n".join(parts), is_ours=True)


def _hardware(outcome: Outcome) -> Iterator[str]:
    machine, driver = outcome.measurement.machine, outcome.measurement.driver
    if machine:
        yield f"{machine.cpu} with {machine.cores} cores"
        yield from [f"{machine.gpu}, driver {driver or 'unknown'}"] if machine.gpu else ()


def _test_source(path: Path, name: str, declared: Iterable[object]) -> str | None:
    """The test's file without its other tests, its comments, and all text that is not known to be harmless."""
    try:
        module = ast.parse(read_text(path))
    except (InputError, SyntaxError, ValueError):
        return None
    module.body = [node for node in module.body if not _is_other_test(node, name)]
    arguments = {node.arg for node in ast.walk(module) if isinstance(node, ast.arg)}
    shown = {each for each in declared if isinstance(each, str)}
    for node in ast.walk(module):
        if isinstance(node, ast.Constant) and not (is_harmless(node.value) or node.value in (..., *shown)):
            names_arguments = isinstance(node.value, str) and arguments >= set(re.split(", *", node.value))
            node.value = node.value if names_arguments else _LEFT_OUT
    return ast.unparse(module)


def _is_other_test(node: ast.stmt, name: str) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    return node.name != name and node.name.lower().startswith("test")


def _code(text: str) -> str:
    return "`" + printable(text).replace("`", "'") + "`"
