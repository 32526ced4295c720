"""What a run is for. Every command is the same loop, with a plan of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_llmperf.judge.decide import OldCode
from pytest_llmperf.records.metrics import Tolerances, override_tolerances
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.settings import Settings, Tolerance


@dataclass(frozen=True)
class Plan:
    """By default a check against the stored times."""

    settings: Settings
    records: bool = False
    """It takes a whole baseline's workers and trials, however soon the verdict is clear."""
    uses_baselines: bool = True
    old_code: OldCode = "never"
    """When the code of a baseline is run."""
    tolerance: Tolerance | None = None
    """It overrules the tests' own."""
    only: Tolerances | None = None
    """No other metric is judged, and the generations that others take are spared."""
    trials: int | None = None
    """A fixed number of trials with no warm-up, for a run whose times are not used."""
    first_workers: int | None = None
    """How many workers of each side start first, where fewer than usual are likely to be enough."""
    matters: Callable[[Outcome], bool] = lambda _: True
    """Only outcomes for which this holds get more workers."""
    ends_at_first_red: bool = False
    """No other test need be settled once one has regressed."""

    def gates(self, of_test: Tolerances) -> dict[str, float]:
        return dict(self.only or override_tolerances(of_test, self.tolerance))

    def fails(self, outcome: Outcome, *, is_unguarded: bool = False) -> bool:
        """`is_unguarded` says that the user's set-up has kept the old side from giving a verdict."""
        settings = self.settings
        if outcome.verdict in ("invalid", "regressed"):
            return True
        if outcome.verdict == "inconclusive" and settings.fail_inconclusive:
            return True
        if is_unguarded and (settings.strict or self.old_code == "always"):
            return True
        is_uncompared = outcome.verdict == "new" or (outcome.reason == "other_hardware" and not outcome.reference)
        return not self.records and (outcome.verdict == "stale" or (is_uncompared and settings.strict))
