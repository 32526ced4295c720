"""Finding the baselines of tests that no longer exist. In doubt, a baseline stays."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.loop import survey
from pytest_llmperf.runner.messages import Job, Suite
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store import baseline_file
from pytest_llmperf.store.baseline_folder import Store


def dead_files(pytest_args: Sequence[str]) -> dict[Path, str]:
    """Each file that can go, with what it held. Only this machine's: elsewhere, other tests may be collected."""
    suite = _survey(pytest_args)
    root, errors = Path(suite.settings.root), suite.errors
    if errors:
        raise InputError(f"Nothing was pruned: {', '.join(errors)} failed to collect. Fix that first.")
    if not suite.collected:
        raise InputError(f"Nothing was pruned: pytest collects no test under {root}. Run it in your project.")
    store, live, complete = Store(Path(suite.settings.baselines)), set(suite.collected), set(suite.complete)
    held = {path: baseline_file.read(path).id for path in store.files(identify(suite.settings.machine))}
    live |= {test_id for test_id in held.values() if test_id.partition("[")[0] in suite.emptied}
    dead = {path: test_id for path, test_id in held.items() if _is_gone(test_id, live, complete, root)}
    return dead | dict.fromkeys(store.unused_environments(without=dead), "a package list that no baseline uses")


def _is_gone(test_id: str, live: set[str], complete: set[str], root: Path) -> bool:
    """A file that was skipped, ignored or left out of the arguments says nothing about its tests."""
    file = test_id.partition("::")[0]
    with suppress(OSError):
        return test_id not in live and (file in complete or not (root / file).exists())
    return False


def _survey(pytest_args: Sequence[str]) -> Suite:
    if any("::" in argument for argument in pytest_args):
        raise InputError("prune must see whole files. Give pytest no test id.")
    side = Side(Environment.current())
    (suite,) = survey([side], Job(tuple(pytest_args), survey=True))
    if suite is None:
        raise InputError(f"Nothing was pruned: pytest could not collect the suite.\n{side.account.why_not()}")
    return suite
