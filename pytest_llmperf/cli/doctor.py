"""`llmperf doctor [MODEL]`."""

import ast
import sys
from argparse import Namespace
from typing import Any

from pytest_llmperf.machine import nvml
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report import checkup as report
from pytest_llmperf.report.progress import Display
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner import checkup
from pytest_llmperf.store import run_file
from pytest_llmperf.store.run_file import Run

_PASSED_ON = ("model", "backend", "task", "device", "revision", "file", "tokenizer", "context")
_WORKLOAD = ("prompt_tokens", "new_tokens", "batch_size")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def run(arguments: Namespace) -> int:
    if arguments.model is None:
        if arguments.json or arguments.backend or arguments.task or arguments.option or arguments.before:
            raise InputError("These flags are for a model. Name one, such as: llmperf doctor random:llama-tiny")
        print(report.of_machine(identify(None), nvml.driver_version(), checkup.of_machine(Display(sys.stderr).tell)))
        return 0
    keywords = {name: getattr(arguments, name) for name in (*_PASSED_ON, *_WORKLOAD)}
    keywords["options"] = _pairs("--option", arguments.option)
    keywords["generate"] = _pairs("--generate", arguments.generate) or None
    with Display(sys.stderr) as display:
        outcome, packages = checkup.of_model(keywords, arguments.before or "", display.tell)
    print_as_text(report.of_model(outcome))
    if arguments.json:
        run_file.write(arguments.json, Run((outcome,), {str(outcome.measurement.environment): packages}))
    return 0


def _pairs(flag: str, texts: list[str]) -> dict[str, Any]:
    """A value is a Python literal, true, false or null, and otherwise text."""
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, such as dtype=bfloat16, not {text!r:.60}.")
        try:
            pairs[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            pairs[name] = _JSON_WORDS.get(value, value)
    return pairs
