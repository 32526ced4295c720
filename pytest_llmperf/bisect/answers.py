"""What a search has found."""

from dataclasses import dataclass, field

from pytest_llmperf.bisect.search import Boundary
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.verdicts import Outcome, PackageChange

TOO_NOISY = "it is too noisy to tell"


@dataclass(frozen=True)
class Culprit:
    """One slowdown. With several boundaries, it needs them all."""

    boundaries: list[Boundary]
    outcomes: list[Outcome]
    """What regressed across the last boundary, by the plugin's rule. The first is what the search followed."""
    reasons: dict[tuple[str, str | None], str]
    """Why a release gave no answer."""
    unlisted: dict[str, str]
    """Why a package may have releases that were not searched."""
    python: str
    root: str
    """pytest's rootdir."""
    blamed: str | None = None
    """Of the packages that moved together, the one in whose own code the time grew."""

    def moves(self, boundary: Boundary) -> list[PackageChange]:
        """The guilty one first."""
        return sorted(boundary.changes, key=lambda change: change.package != self.blamed)


@dataclass
class Answer:
    changed: tuple[PackageChange, ...] = ()
    """What differs between the two ends, as they were built here."""
    left: dict[PackageChange, str] = field(default_factory=dict)
    """The changes that could not be tried, each with the reason."""
    ends: list[Outcome] = field(default_factory=list)
    """The bad end against the good one."""
    culprits: list[Culprit] = field(default_factory=list)
    suspects: list[PackageChange] = field(default_factory=list)
    """Where a confirmed slowdown led, without being confirmed there."""
    otherwise: list[tuple[Outcome, Measurement | None]] = field(default_factory=list)
    """With no package to blame: each measurement against its baseline, or against the good side as it was given."""
    against: str = "the baseline"
