"""The first test: its place, its name and its text."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from pytest_llmperf.records.model_spec import Task
from pytest_llmperf.scaffold.model_choice import ChosenModel
from pytest_llmperf.scaffold.project import Project

_PASSAGES = {"prompt_tokens": 32, "batch_size": 4}
# A small model records these in about a minute on a CPU.
_WORKLOADS: dict[Task, dict[str, int]] = {
    "generate": {"prompt_tokens": 32, "new_tokens": 8},
    "embed": _PASSAGES,
    "rerank": _PASSAGES,
    "transcribe": {"audio_s": 5, "new_tokens": 8},
}
_TEST = """\
{imports}import pytest

MODEL = {model}


# A small workload, so that it is quick. Make it like your own, and record again.
@pytest.mark.llmperf(model=MODEL, {keywords})
def {name}(llmperf):
    # Fails if it is slower than its baseline. For a fixed limit too, add:
    # llmperf.assert_latency(max_s=10)
    llmperf.measure()
"""


def path_in(project: Project) -> Path:
    return project.tests / _fitting("test_llmperf.py", project.config.words("python_files"))


def text(project: Project, model: ChosenModel) -> str:
    imports, name = "", _literal(str(model.path or model.spec.model))
    if model.path and model.path.is_relative_to(project.top):
        # From the test's file, so that it holds in every clone and wherever pytest is run.
        up, start = next(each for each in enumerate(path_in(project).parents) if model.path.is_relative_to(each[1]))
        imports = "from pathlib import Path\n\n"
        name = f"Path(__file__).parents[{up}] / {_literal(model.path.relative_to(start).as_posix())}"
    given = {"backend": model.spec.backend, "file": model.spec.file}
    keywords = [f"{key}={_literal(value)}" for key, value in given.items() if value]
    keywords += [f"{key}={value}" for key, value in _WORKLOADS[model.task].items()]
    # For a function, pytest takes a pattern with no wildcard as a prefix.
    patterns = [each if "*" in each else f"{each}*" for each in project.config.words("python_functions")]
    return _TEST.format(
        imports=imports, model=name, keywords=", ".join(keywords), name=_fitting("test_speed", patterns)
    )


def _fitting(name: str, patterns: list[str]) -> str:
    """`name`, or one that pytest's `patterns` let through."""
    made = (pattern.replace("*", "llmperf", 1).replace("*", "") for pattern in patterns)
    plain = (each for each in (name, *made) if re.fullmatch(r"[^\W\d]\w*", each.removesuffix(".py")))
    return next((each for each in plain if any(fnmatchcase(each, pattern) for pattern in patterns)), name)


def _literal(value: str) -> str:
    """In the quotes that formatters prefer, where those need no escape."""
    return repr(value) if re.search("['\"]", value) else f'"{repr(value)[1:-1]}"'
