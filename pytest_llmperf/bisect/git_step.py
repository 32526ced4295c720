"""One step of `git bisect run`: the checkout against a reference that git's moves cannot change."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.commit_pins import CommitPins
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.comparison import Comparison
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
        good = replace(good, ref=checkouts.first_marked("good"))
    name = good.name or f"git:{good.ref!s:.8}"
    builder, here = session.builder, checkouts.working_tree()
    reference = builder.build(good, Spec(ref="HEAD")) if good.words or good.ref else None
    if reference and reference.checkout:
        against = [reference.checkout]
    else:  # What is installed may be either end's.
        against = builder.for_their_pins([checkouts.first_marked("good"), checkouts.first_marked("bad")])
    try:
        checked_out, good = builder.with_pins(Spec(), CommitPins(here, against, builder.environments.catalogue), good)
        packages = builder.packages(checked_out, good) if checked_out.files else None
    except (InstallError, BadFileError) as error:
        return Step("cannot tell", str(error))
    try:  # The working tree still holds what was built of another commit.
        is_built = builder.how_to_build.command
        built = checkouts.export("HEAD", builder.workspace, progress=builder.progress) if is_built else here
        side = Side(builder.with_packages(packages, built))
    except InputError as error:
        return Step("cannot tell", str(error))
    if reference is None:
        return _conclude(_against_stored(session, side, here.root))
    comparison = session.compare(Side(reference, name), side)
    if comparison.outcomes:
        comparison.require_both("good", "checked-out")
    return _conclude(comparison)


def _against_stored(session: Session, side: Side, root: Path) -> Comparison:
    if not (tests := session.tests_of(side)):
        return Comparison(new=side.log)
    if Path(session.settings.baselines).resolve().is_relative_to(root):
        raise InputError(_NO_REFERENCE)
    return session.run(session.plan(), side, tests)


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
