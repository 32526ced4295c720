"""A test that no longer matches its baseline. It must not pass, and an update must not hide a slowdown in it."""

from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.judge import comparability
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.measurement import Machine, Measurement, Problem, label
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.orphans import Orphans, kinship
from pytest_llmperf.store import baseline_file
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store


def without_baseline(outcome: Outcome, orphans: Orphans, *, update: bool) -> Outcome:
    """A `new` outcome stays so, unless the test was renamed, moved or run from another folder."""
    run = outcome.measurement
    if elsewhere := orphans.under_another_root(run):
        root, path = map(shown, elsewhere)
        message = (
            f"This test's baseline is {path}, for another rootdir. Run pytest in {root}, and keep a pytest.ini there."
        )
        return judge(replace(run, problem=Problem("other_rootdir", message), processes=()), None, outcome.tolerances)
    if not (alike := orphans.like(run)):
        return outcome
    gone = some(dict.fromkeys(label(each.key) for each in alike))
    message = f"This test has no baseline, but {gone} has one and no longer exists. " + (
        "`llmperf prune` deletes the old baseline."
        if update
        else "If you renamed the test, record its baseline again. If not, run `llmperf prune`."
    )
    stale = replace(outcome, verdict="stale", reason="test_renamed", message=message)
    likeliest = [each for each in alike if kinship(each.id, run.id) == kinship(alike[0].id, run.id) > 0]
    is_sure = len({each.id for each in likeliest}) == 1 and likeliest[0].machine == run.machine
    return before_replacing(stale, likeliest[0]) if update and is_sure else stale


def before_replacing(stale: Outcome, baseline: Baseline) -> Outcome:
    """`regressed` if a metric that can still be compared has regressed. Otherwise `stale`, with the old figures."""
    run = stale.measurement
    if tolerances := comparability.still_comparable(baseline, run, stale.tolerances):
        counted_alike = tuple(replace(each, counting=run.processes[0].counting) for each in baseline.processes)
        outcome = judge(run, replace(baseline, declared=run.declared, processes=counted_alike), tolerances)
        if outcome.verdict == "regressed":
            return replace(
                outcome,
                notes=(stale.message, *outcome.notes),
                changed=stale.changed,
                code=stale.code,
                tolerances=stale.tolerances,
            )
    metrics = {
        name: replace(each, baseline=METRICS[name].value(baseline.processes)) for name, each in stale.metrics.items()
    }
    return replace(stale, metrics=metrics)


def not_measured(test_id: str, measured: Collection[Outcome], store: Store, machine: Machine) -> Iterator[Outcome]:
    """For each baseline of a test that has passed without taking that measurement."""
    taken: set[Path] = {store.path(each.key, machine) for each in measured}
    for path in sorted(store.of_test(test_id, machine) - taken):
        message = f"The test no longer takes this measurement. Restore the measurement, or delete {shown(path)}."
        name = baseline_file.read(path).name
        yield judge(
            Measurement(id=test_id, name=name, machine=machine, problem=Problem("not_measured", message)), None, {}
        )
