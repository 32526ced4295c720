"""The answer of `llmperf bisect`: who did it and what to pin, or else where to look."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytest_llmperf.bisect.among import Among
from pytest_llmperf.bisect.answers import TOO_NOISY, Answer, Culprit
from pytest_llmperf.bisect.search import Boundary
from pytest_llmperf.records.measurement import Measurement, label
from pytest_llmperf.records.phases import changed_counts
from pytest_llmperf.records.units import counted, percent, some
from pytest_llmperf.records.verdicts import Outcome, PackageChange
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.report import wording
from pytest_llmperf.report.explanation import headline
from pytest_llmperf.report.lines import Rows, block

_NAMED = 8
_GRADUAL = "The slowdown is gradual, or noise hides it."
_OWN_CODE = (
    "your own code or the model's files. To find the commit: "
    "git bisect start HEAD GOOD_COMMIT && git bisect run llmperf bisect --git-step"
)


def describe(answer: Answer) -> str:
    blocks = [block(f"Culprit: {title(culprit)}", _culprit(culprit, answer)) for culprit in answer.culprits]
    if answer.suspects:
        rows = [*_measured(answer.ends), ("led to", f"{moves(answer.suspects)}, which could not be confirmed")]
        rows += [("next", "Run the search again once the machine is quiet, or with more --processes.")]
        blocks.append(block("No culprit: the slowdown is real, but could not be traced to a release.", rows))
    if not blocks:
        blocks.append(block(_acquittal(answer), _elsewhere(answer)))
    return "\n\n".join(blocks)


def describe_among(found: Among) -> str:
    names = found.names
    if found.boundary is None:
        is_fine = all(outcome.verdict in ("pass", "improved") for outcome in found.ends)
        doubts = (_row(each) for each in found.ends if each.verdict != "pass")
        return block(
            f"No culprit: {names[-1]} {'is no' if is_fine else 'could not be shown to be'} slower than {names[0]}.",
            doubts,
        )
    low, high = found.boundary
    rows = [*_measured(found.outcomes), *(("cause", cause) for cause in found.outcomes[0].causes)]
    rows += [("skipped", f"{names[place]}: {why}") for place, why in sorted(found.skipped.items())]
    if high > low + 1:
        rows.append(("range", f"The slowdown may have come with any of {some(names[low + 1 : high + 1], _NAMED)}."))
    return block(f"Culprit: number {high + 1} of {len(names)}, last good {names[low]}, first bad {names[high]}", rows)


def entries_among(found: Among) -> list[dict[str, Any]]:
    if found.boundary is None:
        return []
    (low, high), names = found.boundary, found.names
    between = {"between": names[low + 1 : high]} if high > low + 1 else {}
    return [{"number": high + 1, "last_good": names[low], "first_bad": names[high], **between}]


def entries(answer: Answer) -> list[dict[str, Any]]:
    found = []
    for culprit in answer.culprits:
        for boundary in culprit.boundaries:
            first, *others = (
                {"package": each.package, "last_good": each.old, "first_bad": each.new}
                for each in culprit.moves(boundary)
            )
            doubts = {name: getattr(boundary, name) for name in ("between", "also_slow", "untried")}
            doubts["unlisted"] = boundary.package in culprit.unlisted
            doubts["moves_with"] = others
            found.append(first | {name: doubt for name, doubt in doubts.items() if doubt})
    return found


def title(culprit: Culprit) -> str:
    return "; only together with ".join(_boundary(culprit, boundary) for boundary in culprit.boundaries)


def _boundary(culprit: Culprit, boundary: Boundary) -> str:
    first, *others = culprit.moves(boundary)
    if first.old is None or first.new is None:
        text = f"{first.package} {first.new or first.old}, by being {'added' if first.new else 'removed'}"
    elif boundary.between or boundary.package in culprit.unlisted:
        text = (
            f"{first.package}, somewhere in the range after {first.old} (last good) up to {first.new} (first known bad)"
        )
    else:
        text = f"{first.package}, last good {first.old}, first bad {first.new}"
    joint = "; the time grew in its own code, and not in" if first.package == culprit.blamed else ", or"
    return text + (f"{joint} what moves with it: {moves(others)}" if others else "")


def _culprit(culprit: Culprit, answer: Answer) -> Rows:
    yield from _measured(culprit.outcomes)
    yield from (("answers", line) for line in of_answers(culprit.outcomes[0]))
    for cause in culprit.outcomes[0].causes:
        yield "cause", cause
    for boundary in culprit.boundaries:
        name = boundary.package
        for version in boundary.skipped:
            yield "skipped", f"{name} {version}: {culprit.reasons.get((name, version), 'no answer')}"
        if crept := [each for each in boundary.between if culprit.reasons.get((name, each), TOO_NOISY) == TOO_NOISY]:
            yield (
                "range",
                f"No one release stands out among {name} {some(crept, _NAMED)}. {_GRADUAL}",
            )
        if name in culprit.unlisted:
            yield "range", f"Not every release of {name} could be listed: {culprit.unlisted[name]}"
        if slow := some(boundary.also_slow, _NAMED):
            yield "history", f"{name} {slow} measured slow too. The slowdown was fixed after that, and came back."
        if untried := some(boundary.untried, _NAMED):
            yield "untried", f"{name} {untried}. These releases are assumed to be bad, like those around them."
    yield from _left(answer)
    for index, boundary in enumerate(culprit.boundaries):
        yield "or" if index else "pin", _pin(boundary)


def _pin(boundary: Boundary) -> str:
    pins = [shlex.quote(f"{each.package}=={each.old}") for each in boundary.changes if each.old]
    gone = [each.package for each in boundary.changes if not each.old]
    return " && ".join(
        f"pip {verb} {' '.join(words)}" for verb, words in (("install", pins), ("uninstall", gone)) if words
    )


def _acquittal(answer: Answer) -> str:
    if not answer.changed:
        return f"No culprit: no package{' that can be tried here' if answer.left else ''} changed, so none is guilty."
    count = counted(len(answer.changed), "changed package")
    if all(outcome.verdict in ("pass", "improved") for outcome in answer.ends):
        return f"No culprit: no package is guilty. The tests are no slower with the {count} than without."
    return f"No culprit: no package was found guilty. No slowdown could be shown from the {count}."


def _elsewhere(answer: Answer) -> Rows:
    for outcome in answer.ends:
        hidden = [
            each.detectable
            for name, each in outcome.metrics.items()
            if each.verdict == "inconclusive" and each.detectable and name != "token_gap_s"
        ]
        if hidden:
            yield (
                "noise",
                f"{label(outcome.key)}: a slowdown under {percent(max(hidden))} could have gone unseen.",
            )
        elif outcome.verdict not in ("pass", "improved"):
            yield _row(outcome)
    yield from _left(answer)
    doubtful = [(each, old) for each, old in answer.otherwise if each.verdict not in ("pass", "improved")]
    for outcome, old in doubtful:
        yield "measured", f"{label(outcome.key)}, against {answer.against}: {headline(outcome)}"
        yield from (("cause", cause) for cause in outcome.causes)
        yield from (("look at", place) for place in _places(outcome, old, answer))
    if answer.otherwise and not doubtful:
        yield (
            "measured",
            f"Nothing is slower than {answer.against} now. An earlier slowdown may have come from a busy machine.",
        )
    if not answer.otherwise:
        yield "look at", f"the driver and the machine (llmperf doctor), or {_OWN_CODE}"


def _places(outcome: Outcome, old: Measurement | None, answer: Answer) -> Iterator[str]:
    new = outcome.measurement
    if outcome.verdict == "stale":
        yield "the test itself, which no longer declares the same work"
        return
    other_driver, other_machine = bool(old and old.driver != new.driver), bool(old and old.machine != new.machine)
    more_work = bool(old and old.work and new.work and any(changed_counts(old.work, new.work, each) for each in PHASES))
    if old and other_driver:
        yield f"the GPU's driver, which went from {old.driver or 'none'} to {new.driver or 'none'}"
    if other_machine:
        yield f"the machine, which is not that of {answer.against}"
    elif outcome.verdict == "inconclusive":
        yield f"the machine: {outcome.machine_state or 'its state is unknown'}. `llmperf doctor` checks it"
    if answer.left and outcome.verdict == "regressed":
        yield f"what could not be tried: {moves(answer.left)}"
    if more_work or (outcome.verdict == "regressed" and not (other_driver or other_machine)):
        yield _OWN_CODE
        if not more_work:
            yield "the environment's variables, system libraries and the machine's settings (llmperf doctor)"


def _measured(outcomes: Iterable[Outcome]) -> Rows:
    return (_row(each) for each in outcomes if each.verdict == "regressed")


def _row(outcome: Outcome) -> tuple[str, str]:
    return "measured", f"{label(outcome.key)}: {headline(outcome)}"


def _left(answer: Answer) -> Rows:
    return (("not tried", f"{moves([change])}: {why}") for change, why in answer.left.items())


def of_answers(outcome: Outcome) -> Sequence[str]:
    """The evidence that the answers changed."""
    return outcome.answers[1:]


def moves(changes: Iterable[PackageChange]) -> str:
    return some(map(wording.move, changes), _NAMED)
