"""The requests of one run, with as little kept of each as their figures need."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from pytest_llmperf.measure.load.chats import Question
from pytest_llmperf.measure.subject import Heard
from pytest_llmperf.records.formulas import decode_speed
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.samples import Process, Trial, to_waits_us

_TICKS_A_SECOND = 100


class RequestLog:
    def __init__(self, end_of_run: Callable[[], None] = lambda: None) -> None:
        """A sender calls `end_of_run` after the last answer, before any work of its own."""
        self.end_of_run = end_of_run
        self.is_client_bound = False
        self._numbered: dict[int, SentRequest] = {}
        self._ticks: set[int] = set()
        """The ticks in which any request received output."""

    @property
    def requests(self) -> list[SentRequest]:
        return [self._numbered[number] for number in sorted(self._numbered)]

    def note(
        self,
        question: Question,
        times: Sequence[float],
        heard: Heard,
        *,
        error: str | None = None,
        is_one_call: bool = False,
    ) -> None:
        number, due_s = question.number, question.due_s
        self._ticks.update([int((due_s + time) * _TICKS_A_SECOND) for time in times])
        if number is None:
            return
        request = SentRequest(due_s, times[-1], error=error, prompt=question.part)
        request = request._replace(prompt_tokens=heard.prompt_tokens, reused_tokens=heard.reused_tokens)
        if not (error or is_one_call):
            trial = Trial(waits_us=to_waits_us(times))
            speed = decode_speed(Process(trials=(trial,)), trial)
            gap_s = max(trial.waits_us[1:]) / 1e6 if speed else None
            request = request._replace(ttft_s=times[0], tokens=len(times), tokens_per_second=speed, token_gap_s=gap_s)
        self._numbered[number] = request

    def longest_silence_s(self) -> float:
        """The longest time in which a request was waiting and no request received output."""
        by_end = sorted((each.start_s + each.latency_s, each.start_s) for each in self._numbered.values())
        ends = [end for end, _ in by_end]
        earliest_start = [*accumulate((start for _, start in reversed(by_end)), min)][::-1]
        longest = 0.0
        for earlier, later in pairwise(tick / _TICKS_A_SECOND for tick in sorted(self._ticks)):
            if later - earlier > longest and (place := bisect_left(ends, later)) < len(ends):
                longest = max(longest, later - max(earlier, earliest_start[place]))
        return longest
