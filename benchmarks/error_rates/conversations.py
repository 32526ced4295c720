"""Verdicts on three ways for a conversation to lose its prefix cache.

Each fault is a commit, and should be red in every test. The commit `none` is innocent. The tests are those of
samples/conversations.py. All four together need transformers, llama-cpp-python and llama-server.
"""

from pathlib import Path

import smollm2_gguf

from benchmarks import ROOT
from benchmarks.project import opened

FAULTS = ("none", "no-cache", "rewrite", "clock")
TESTS = ("transformers", "llama_cpp", "server", "server_under_load")


def add_arguments(parser):
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=TESTS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--model", default=smollm2_gguf.REPOSITORY, help="for transformers")
    parser.add_argument("--gguf", type=Path, help="for the other tests; by default, SmolLM2 is converted to Q8_0")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the baselines for a later call with the same tests")


def main(asked):
    with opened(asked.keep) as project:
        gguf = (asked.gguf or project.folder / "smollm2.gguf").resolve()
        if not asked.gguf and not gguf.exists() and set(asked.tests) != {"transformers"}:
            smollm2_gguf.write(gguf, "Q8_0")
        tests = [f"test_chat.py::test_{name}" for name in asked.tests]
        if not project.is_recorded:
            files = {
                "test_chat.py": (ROOT / "benchmarks/samples/conversations.py").read_text(),
                "weights.py": f"MODEL, GGUF = {asked.model!r}, {str(gguf)!r}\n",
                "app.py": "FAULT = None\n",
            }
            print(f"recorded in {project.record(files, *tests).seconds:.0f} s", flush=True)
        for fault in asked.faults:
            project.restore()
            project.commit({"app.py": f"FAULT = {fault!r}\n"})
            for entry in project.pytest("--llmperf", *tests).entries:
                print(f"{fault}, {entry['id']}: {entry['verdict']}. {entry['message']}")
                print("".join(f"  {cause}\n" for cause in entry["causes"]), end="", flush=True)
