"""Finding the baselines of tests that no longer exist. In doubt, a baseline stays."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.children.messages import Collected, Invocation, Job, Output
from pytest_llmperf.runner.children.process import Children, Interpreter
from pytest_llmperf.store import baseline_file
from pytest_llmperf.store.baseline_folder import Store


def dead_files(pytest_args: Sequence[str]) -> dict[Path, str]:
    """Each file that can go, with what it held. Only this machine's: elsewhere, other tests may be collected."""
    suite = _survey(pytest_args)
    if suite.errors:
        raise InputError(f"Nothing was pruned: {', '.join(suite.errors)} failed to collect. Fix that first.")
    if not suite.ids:
        raise InputError(f"Nothing was pruned: pytest collects no test under {suite.root}. Run it in your project.")
    store, live, complete = Store(Path(suite.baselines)), set(suite.ids), set(suite.complete)
    held = {path: baseline_file.read(path).id for path in store.files(identify(suite.machine))}
    live |= {test_id for test_id in held.values() if test_id.partition("[")[0] in suite.emptied}
    dead = {path: test_id for path, test_id in held.items() if _is_gone(test_id, live, complete, Path(suite.root))}
    return dead | dict.fromkeys(store.unused_environments(without=dead), "a package list that no baseline uses")


def _is_gone(test_id: str, live: set[str], complete: set[str], root: Path) -> bool:
    """A file that was skipped, ignored or left out of the arguments says nothing about its tests."""
    file = test_id.partition("::")[0]
    with suppress(OSError):
        return test_id not in live and (file in complete or not (root / file).exists())
    return False


def _survey(pytest_args: Sequence[str]) -> Collected:
    if any("::" in argument for argument in pytest_args):
        raise InputError("prune must see whole files. Give pytest no test id.")
    invocation = Invocation(tuple(pytest_args), str(Path.cwd()), tuple(sys.path))
    with Children() as children:
        children.assign(Interpreter(invocation.directory, invocation.sys_path), Job(invocation))
        said = [message for _, message in children]
    suite = next((message for message in said if isinstance(message, Collected)), None)
    if suite is None:
        output = "".join(message.text for message in said if isinstance(message, Output)).strip()
        raise InputError(f"Nothing was pruned: pytest could not collect the suite.\n{output[-2000:]}")
    return suite
