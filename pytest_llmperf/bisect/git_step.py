"""One step of `git bisect run`: the checkout against a reference that git's moves cannot change."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.comparison import Comparison
from pytest_llmperf.runner.goals import Check
from pytest_llmperf.runner.sides import Side

_NO_REFERENCE = (
    "--git-step needs a reference. Mark a commit with `git bisect good`, or give --good git:REF, "
    "or --llmperf-baselines=DIR with a folder outside the checkout."
)


@dataclass(frozen=True)
class Step:
    verdict: Literal["good", "bad", "cannot tell"]
    why: str | None = None
    comparison: Comparison | None = None


def judge_checkout(session: Session, good: Spec) -> Step:
    stored = any(word.startswith("--llmperf-baselines") for word in session.job.args)
    if not good.words and not stored:
        good = replace(good, ref=checkouts.first_good_commit())
    if not good.words and not good.ref:
        return _conclude(_against_stored(session))
    builder = session.builder
    here, checked_out, reference = checkouts.working_tree(), Spec(), builder.build(good, Spec())
    if reference.checkout:
        checked_out, good = builder.with_locks(checked_out, here, good, reference.checkout)
    try:
        packages = builder.packages(checked_out, good) if checked_out.files else None
    except InstallError as error:
        return Step("cannot tell", str(error))
    comparison = session.compare(Side(reference), Side(builder.with_packages(packages, here)))
    if comparison.outcomes:
        comparison.require_both("good", "checked-out")
    return _conclude(comparison)


def _against_stored(session: Session) -> Comparison:
    here = checkouts.working_tree()
    side = Side(session.builder.with_packages(None, here))
    if not (tests := session.tests_of(side)):
        return Comparison(new=side.account)
    if Path(session.settings.baselines).resolve().is_relative_to(here.root):
        raise InputError(_NO_REFERENCE)
    return session.run(Check(session.settings, session.tolerance), side, tests)


def _conclude(comparison: Comparison) -> Step:
    if comparison.regressed:
        return Step("bad", None, comparison)
    if not comparison.outcomes:
        return Step("cannot tell", comparison.new.why_not(), comparison)
    unsure = [each for each in comparison.outcomes if each.verdict not in ("pass", "improved", "new")]
    if unsure or all(each.verdict == "new" for each in comparison.outcomes):
        return Step("cannot tell", (unsure or comparison.outcomes)[0].reason, comparison)
    if missing := comparison.new.failures(comparison.old).keys() - comparison.old.failed.keys():
        return Step("cannot tell", f"{min(missing)} was not measured", comparison)
    return Step("good", None, comparison)
