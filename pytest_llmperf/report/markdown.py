"""A run as GitHub's Markdown. Whatever a user named stands in code, where nothing is a tag, a link or a mention."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.units import counted
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.report.lines import printable

Describe = Callable[[Outcome], str]
_SIGNS = {"pass": "🟢", "improved": "🟢", "new": "🟡", "inconclusive": "🟡", "unaffected": "⚪"}
_RED = "🔴"
_CUT = "\n\nThe rest is left out to fit the size limit. `llmperf report --html=report.html` shows everything.\n"
# So that the table is still on the first screens. The other explanations follow it.
_ABOVE_TABLE = 5


def render(
    outcomes: Sequence[Outcome],
    *,
    describe: Describe = explain,
    failures: Mapping[str, str] | None = None,
    most_bytes: int = sys.maxsize,
) -> str:
    """`failures` holds, by id, the tests that failed for something other than a verdict, such as a limit."""
    return cut_to(most_bytes, list(_parts(wording.urgent_first(outcomes), describe, failures or {})))


def cut_to(most_bytes: int, parts: Sequence[str]) -> str:
    """The text can end after any of its parts."""
    sizes = list(accumulate(len(part.encode()) for part in parts))
    if sizes[-1] <= most_bytes:
        return "".join(parts)
    kept = [part for part, size in zip(parts, sizes, strict=True) if size + len(_CUT) <= most_bytes]
    return "".join([*kept, _CUT]) if kept else ""


def blocks(
    told: Sequence[Outcome], outcomes: Sequence[Outcome], describe: Describe, failures: Mapping[str, str]
) -> list[str]:
    """For each failure, and for those of the outcomes that are to be `told`."""
    name = _namer(outcomes)
    return [
        *(_block(f"{_RED} {_code(test)}", text) for test, text in failures.items()),
        *(_block(f"{_sign(each)} {name(each)}", describe(each)) for each in told),
    ]


def _parts(outcomes: Sequence[Outcome], describe: Describe, failures: Mapping[str, str]) -> Iterator[str]:
    yield heading(outcomes, failures)
    columns, name = wording.columns(outcomes), _namer(outcomes)
    explained = blocks([each for each in outcomes if not each.is_quiet], outcomes, describe, failures)
    yield from explained[:_ABOVE_TABLE]
    if outcomes:
        titles = " | ".join(wording.title(each, outcomes) for each in columns)
        yield f"| Verdict | Measurement |{f' {titles} |' if titles else ''}\n|:--|:--|{'--:|' * len(columns)}\n"
    for outcome in outcomes:
        # A table is split into cells before code is recognised.
        cells = [f"{_sign(outcome)}&nbsp;{outcome.verdict}", name(outcome).replace("|", r"\|")]
        yield f"| {' | '.join([*cells, *(_cell(outcome, metric) for metric in columns)])} |\n"
    yield f"\n{wording.LEGEND}\n\n" if outcomes else "\n"
    yield from explained[_ABOVE_TABLE:]


def _namer(outcomes: Sequence[Outcome]) -> Describe:
    has_several_machines = len(wording.machines(outcomes)) > 1

    def name(outcome: Outcome) -> str:
        machine = wording.machine_name(outcome.measurement.machine) if has_several_machines else ""
        return _code(label(outcome.key)) + (f" on {_code(machine)}" if machine else "")

    return name


def heading(outcomes: Sequence[Outcome], failures: Mapping[str, str]) -> str:
    sign, title = _sign(outcomes[0]) if outcomes else _SIGNS["new"], wording.conclusion(outcomes)
    if failures and sign != _RED:
        sign, title = _RED, f"{counted(len(failures), 'test')} failed"
    facts = [f"{count:,} {verdict}" for verdict, count in wording.count_verdicts(outcomes).items()]
    return f"## {sign} llmperf: {title}\n\n{' · '.join([*facts, *map(_code, wording.machines(outcomes))])}\n\n"


def _sign(outcome: Outcome) -> str:
    return _SIGNS.get(outcome.verdict, _RED)


def _cell(outcome: Outcome, metric: str) -> str:
    if not (text := changes.cell(outcome, metric)):
        return "-"
    return f"**{text}**" if outcome.metrics[metric].verdict in ("regressed", "improved") else text


def _block(title: str, text: str) -> str:
    lines = "\n".join(map(printable, text.splitlines()))
    return f"{title}\n\n{fenced('text', lines)}\n\n"


def fenced(language: str, text: str) -> str:
    fence = "``" + _longer_ticks(text)
    return f"{fence}{language}\n{text}\n{fence}"


def _code(text: str) -> str:
    ticks = _longer_ticks(text)
    return f"{ticks} {printable(text)} {ticks}"


def _longer_ticks(text: str) -> str:
    return max(re.findall("`+", text), key=len, default="") + "`"
