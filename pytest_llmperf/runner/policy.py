"""What verdicts mean for a test and for its baselines."""

from collections.abc import Sequence

from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store.baseline_file import Baseline


def fails(outcome: Outcome, settings: Settings) -> bool:
    checking, judging = settings.mode == "check", settings.mode != "accept"
    return {
        "invalid": True,
        "regressed": judging,
        "inconclusive": judging and settings.fail_inconclusive,
        "stale": checking,
        "new": checking and settings.strict,
    }.get(outcome.verdict, False)


def wants_another_process(outcomes: Sequence[Outcome], settings: Settings) -> bool:
    """A recording takes all of its processes. A check takes another only for a suspect that can change the result."""
    if not outcomes or any(outcome.verdict == "invalid" for outcome in outcomes):
        return False
    if settings.mode != "check":
        return max(len(outcome.measurement.processes) for outcome in outcomes) < settings.most_processes
    already_failed = any(fails(outcome, settings) and not outcome.suspect for outcome in outcomes)
    return not already_failed and any(outcome.suspect for outcome in outcomes)


def updated_baseline(outcome: Outcome) -> Baseline | None:
    """What an update writes, if anything."""
    if outcome.verdict in ("new", "stale"):
        return Baseline.of(outcome.measurement)
    if outcome.verdict != "improved":
        return None
    # One metric's gain must not reset another's loss, or small steps that each pass would add up unseen.
    losses = {name: metric.change for name, metric in outcome.metrics.items() if metric.change and metric.change > 0}
    return Baseline.of(outcome.measurement, carried={name: round(1 + loss, 4) for name, loss in losses.items()})
