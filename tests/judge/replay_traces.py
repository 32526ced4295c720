"""Replays recordings of unchanged code as checks against a baseline. Run it to print the table in docs/figures.md."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from made_up_hosts import NO_GPU, slowed
from schedule import check

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process, Trial, to_waits_us
from support.replay import Replay

DATA = Path(__file__).parents[1] / "data"
TRACES = ("h100-quiet", "h100-quiet-long", "h200-bursts", "h200-crowded", "cpu-idle", "cpu-busy")
DRIFTING, SERVED = "cpu-drift", "cpu-server"
SLOWDOWNS = {
    "decode +10%": {"decode": 1.1},
    "decode +25%": {"decode": 1.25},
    "decode +50%": {"decode": 1.5},
    "first token +10%": {"first": 1.1},
    "first token +100%": {"first": 2.0},
    "stall": {"stall": 5.0},
}


@dataclass(frozen=True)
class Rates:
    regressed: float
    improved: float
    passed: float
    processes: float

    @classmethod
    def of(cls, verdicts: Counter, processes: int) -> "Rates":
        cases = verdicts.total()
        return cls(*(verdicts[verdict] / cases for verdict in ("regressed", "improved", "pass")), processes / cases)


@cache
def read(name: str, test: str | None = None) -> list[Process]:
    """A recording's processes, in the order in which they ran."""
    trials = defaultdict(list)
    for row in map(json.loads, (DATA / f"{name}.jsonl").read_text().splitlines()):
        if test in (None, row.get("test")):
            fields = {"host_probe_s": "probe_us", "cpu_s": "cpu_us", "queued_s": "queued_us"}
            times = {field: round(row[key] * 1e6) for key, field in fields.items() if key in row}
            trials[row["process"]].append(
                Trial(turn=row.get("turn"), waits_us=to_waits_us(row["token_times_s"]), **times)
            )
    return [Process(trials=tuple(each)) for each in trials.values()]


def replay(
    old: str, new: str, slowdown: str | None = None, cases: int | None = None, *, cut=False, **keywords
) -> Rates:
    """Five processes of one recording as the baseline, and up to three others as the run.

    A baseline that is `cut` has only the trials that an update takes today. Earlier releases kept all ten.
    """
    baselines = read(f"traces/{old}")
    runs = [slowed(process, **SLOWDOWNS.get(slowdown, {})) for process in read(f"traces/{new}")]
    cases = cases or (40 if slowdown else 200)
    rng, verdicts, used = random.Random(1), Counter(), 0
    for case in range(cases):
        order = rng.sample(range(len(baselines)), len(baselines))
        if old != new:
            order[5:] = rng.sample(range(len(runs)), 3)
        elif case % 2 or old in (DRIFTING, SERVED):
            # Neighbours in time on each side, so that the host's slow drift counts as it does in use.
            start, pause = order[0], rng.randrange(len(order) - 7)
            order = [(start + step + (pause if step >= 5 else 0)) % len(order) for step in range(8)]
        baseline, run = [baselines[i] for i in order[:5]], [runs[i] for i in order[5:8]]
        if cut:
            baseline = Replay(Measurement(id="test"), {}, lambda _, left=baseline: left.pop(0)).record().processes
        judgement, processes = check(baseline, run, **keywords)
        verdicts[judgement.verdict] += 1
        used += processes
    return Rates.of(verdicts, used)


def table_row(title: str, same: Rates, slowed: list[Rates]) -> str:
    unsure = abs(1 - same.regressed - same.improved - same.passed)
    cells = " | ".join(f"{rates.regressed:.0%} / {rates.passed + rates.improved:.0%}" for rates in slowed)
    return f"| {title} | {same.regressed:.1%} | {unsure:.0%} | {same.processes:.2f} | {cells} |"


if __name__ == "__main__":
    print("| Recording | Unchanged: red | inconclusive | processes |", " | ".join(SLOWDOWNS), "|")
    print("|---" * (4 + len(SLOWDOWNS)) + "|")
    rows = [(trace, False) for trace in TRACES] + [
        (trace, each) for trace in (DRIFTING, SERVED) for each in (False, True)
    ]
    for trace, unchanged in rows:
        keywords = {"machine": None if trace in TRACES else NO_GPU, "unchanged": unchanged, "cut": True}
        same = replay(trace, trace, cases=500, **keywords)
        slow = [replay(trace, trace, slowdown, cases=100, **keywords) for slowdown in SLOWDOWNS]
        print(table_row(f"`{trace}`{', same code' * unchanged}", same, slow), flush=True)
