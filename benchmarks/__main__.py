"""Runs the module that the first arguments name. No other is imported, so a command needs only its own engine."""

import argparse
import ast
import importlib
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMANDS = ("error_rates", "verdict_cost", "accuracy", "overhead", "bisection")


def modules():
    for command in COMMANDS:
        for path in sorted(HERE.glob(f"{command}/*.py")) or [HERE / f"{command}.py"]:
            yield path.relative_to(HERE).with_suffix("").parts, ast.get_docstring(ast.parse(path.read_bytes()))


def main(arguments):
    for words, description in modules():
        if tuple(arguments[: len(words)]) == words:
            module = importlib.import_module(".".join(["benchmarks", *words]))
            parser = argparse.ArgumentParser(" ".join(["python -m benchmarks", *words]), description=description)
            module.add_arguments(parser)
            return module.main(parser.parse_args(arguments[len(words) :]))
    print("usage: python -m benchmarks COMMAND [--help]\n")
    for words, description in modules():
        print(f"  {' '.join(words):28}{description.splitlines()[0]}")
    return 0 if arguments in ([], ["-h"], ["--help"]) else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
