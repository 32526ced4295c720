"""Error rates on the recorded times in tests/data, with slowdowns made by arithmetic."""

import os
import subprocess
import sys

from benchmarks import ROOT

SCRIPTS = {"baseline": "replay_traces.py", "old-code": "replay_turns.py"}


def add_arguments(parser):
    parser.add_argument("against", choices=SCRIPTS)


def main(asked):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.call([sys.executable, ROOT / "tests/judge" / SCRIPTS[asked.against]], env=environment)
