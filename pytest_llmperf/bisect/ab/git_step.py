"""One step of `git bisect run`: the checkout against a reference that git's moves cannot change."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_llmperf.bisect.ab.alternating import Comparison, Tally, against_baselines
from pytest_llmperf.bisect.ab.protocol import Request
from pytest_llmperf.bisect.ab.session import Session
from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.store.baseline_folder import Store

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
    stored = any(word.startswith("--llmperf-baselines") for word in session.pytest_args)
    if not good.words and not stored:
        good = replace(good, ref=checkouts.first_good_commit())
    if not good.words and not good.ref:
        return _conclude(_against_stored(session))
    here, checked_out, reference = checkouts.working_tree(), Spec(), session.side(good, Spec())
    if reference.checkout:
        checked_out, good = session.with_locks(checked_out, here, good, reference.checkout)
    try:
        packages = session.packages(checked_out, good) if checked_out.files else None
    except InstallError as error:
        return Step("cannot tell", str(error))
    comparison = session.compare(reference, session.side_with(packages, here), ("good", "checked-out"))
    if comparison.old.samples and not comparison.old.tolerances:
        comparison.require_both("good", "checked-out")
    return _conclude(comparison)


def _against_stored(session: Session) -> Comparison:
    here = checkouts.working_tree()
    side = session.side_with(None, here)
    first = session.sample(side, Request(count_work=True))
    if first.suite is None:
        return Comparison(Tally(), Tally([first]), [])
    store = Store(Path(first.suite.baselines).resolve())
    if store.folder.is_relative_to(here.root):
        raise InputError(_NO_REFERENCE)
    return against_baselines(lambda request: session.sample(side, request), [first], store, session.rules)


def _conclude(comparison: Comparison) -> Step:
    if comparison.regressed:
        return Step("bad", None, comparison)
    if not comparison.outcomes:
        return Step("cannot tell", comparison.new.samples[0].why_not(), comparison)
    unsure = [each for each in comparison.outcomes if each.verdict not in ("pass", "improved", "new")]
    if unsure or all(each.verdict == "new" for each in comparison.outcomes):
        return Step("cannot tell", (unsure or comparison.outcomes)[0].reason, comparison)
    if missing := comparison.old.tolerances.keys() - comparison.new.tolerances.keys():
        return Step("cannot tell", f"{min(test_id for test_id, _ in missing)} was not measured", comparison)
    return Step("good", None, comparison)
