"""How far harmless changes and faults move a model's predictions."""

import os
import subprocess
import sys

from benchmarks import ROOT


def add_arguments(parser):
    parser.add_argument("model", nargs="?", help="SmolLM2 by default")
    parser.add_argument("--releases", nargs="+", help="compare these releases of transformers instead")
    parser.add_argument("--servers", nargs="+", metavar="PROGRAM", help="compare these builds of llama-server instead")


def main(asked):
    command = [sys.executable, ROOT / "tests/engines/answer_cases.py", *filter(None, [asked.model])]
    for flag, values in {"--releases": asked.releases, "--servers": asked.servers}.items():
        command += [flag, *values] if values else []
    return subprocess.call(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
