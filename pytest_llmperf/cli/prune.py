"""`llmperf prune`."""

from argparse import Namespace

from pytest_llmperf.machine.text_files import BadFileError, shown
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner.pruning import dead_files


def run(arguments: Namespace) -> int:
    dead = dead_files(arguments.pytest_args)
    for path, held in dead.items():
        try:
            if not arguments.dry_run:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise BadFileError(path, None, f"cannot be deleted ({error.strerror}). Check its permissions.") from None
        print_as_text(f"{'would delete' if arguments.dry_run else 'deleted'} {shown(path)}: {printable(held)}")
    if not dead:
        print("Nothing to prune.")
    return 0
