"""Finding the baselines of tests that no longer exist. In doubt, a baseline stays."""

from collections.abc import Sequence
from pathlib import Path

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.loop import survey
from pytest_llmperf.runner.messages import Job, Suite
from pytest_llmperf.runner.orphans import Orphans
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store import baseline_file
from pytest_llmperf.store.baseline_folder import Store


def dead_files(pytest_args: Sequence[str]) -> dict[Path, str]:
    """Each file that can be deleted, with what it held. Only this machine's, since others may collect other tests."""
    suite = _survey(pytest_args)
    root, errors = Path(suite.settings.root), suite.errors
    if errors:
        raise InputError(f"Nothing was pruned: {', '.join(errors)} failed to collect. Fix the collection errors first.")
    if not suite.collected:
        raise InputError(f"Nothing was pruned: pytest collects no test under {root}. Run it in your project.")
    store = Store(Path(suite.settings.baselines))
    orphans, dead = Orphans(root, store, suite), {}
    for path in store.files(identify(suite.settings.machine)):
        baseline = baseline_file.read(path)
        file = baseline.id.partition("::")[0]
        # A file that was skipped, ignored or left out of the arguments says nothing about its tests.
        if (
            orphans.is_ours(baseline)
            and orphans.is_gone(baseline)
            and (file in suite.complete or not (root / file).exists())
        ):
            dead[path] = baseline.id
    return dead | dict.fromkeys(store.unused_environments(without=dead), "a package list that no baseline uses")


def _survey(pytest_args: Sequence[str]) -> Suite:
    if any("::" in argument for argument in pytest_args):
        raise InputError("`llmperf prune` must collect whole files. Leave out the test ids.")
    side = Side(Environment.current())
    (suite,) = survey([side], Job(tuple(pytest_args), survey=True))
    if suite is None:
        raise InputError(f"Nothing was pruned: pytest could not collect the suite.\n{side.log.why_not()}")
    return suite
