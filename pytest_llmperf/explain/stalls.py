"""Work that one token does. The counting pass averages it over the few tokens that it follows."""

from dataclasses import dataclass

import numpy as np

from pytest_llmperf.records.formulas import waits_by_position
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.phases import count_changes
from pytest_llmperf.records.units import amount
from pytest_llmperf.records.work import Work

# Of the time that the counted tokens gained, and of the prompt's arithmetic.
_MOST = 2 / 3


@dataclass(frozen=True)
class Stall:
    where: str
    """Such as "before token 2"."""
    spread_over: int

    def totals(self, old: Work, new: Work) -> list[str]:
        gains = [(self.spread_over * (now - was), word) for was, now, word in count_changes(old, new, "decode")]
        more = ", ".join(f"{amount(gain)} more {word}" for gain, word in gains if gain > 0)
        return [f"work {self.where}: {more}"] if more else []

    def in_plain_words(self, old: Work, new: Work) -> list[str]:
        gain = self.spread_over * ((new.decode.flops or 0) - (old.decode.flops or 0))
        share = gain / new.prefill.flops if new.prefill.flops and old.decode.flops else 0
        said = f"the prompt seems to be computed again {self.where}: that token does as much arithmetic as the first"
        return [said] if _MOST < share < 1 / _MOST else []


def find(old: Measurement, new: Measurement, work: Work) -> Stall | None:
    """The timed trials tell whether one of the counted tokens has most of their growth, and twice its old time."""
    was, now = (np.median(waits_by_position(each.trials), axis=0)[1 : work.decoded_tokens + 1] for each in (old, new))
    if len(now) < 2 or len(was) != len(now):
        return None
    gains = np.maximum(now - was, 0)
    at = int(gains.argmax())
    is_alone = gains[at] > max(_MOST * gains.sum(), was[at])
    return Stall(f"before {new.unit.removesuffix('s')} {at + 2}", work.decoded_tokens) if is_alone else None
