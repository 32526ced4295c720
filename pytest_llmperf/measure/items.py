"""Which items of a callable's stream are output, and when each came."""

import gc
import io
from collections import deque
from collections.abc import Callable
from numbers import Integral
from types import CellType, FrameType

from pytest_llmperf.backends.chat_chunks import (
    Piece,
    Reasoning,
    Usage,
    is_repeat,
    read_chunk,
    usage_in,
    was_counted_in_first_edition,
)
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import probe
from pytest_llmperf.measure.chunks import is_burst
from pytest_llmperf.measure.subject import Seen
from pytest_llmperf.records.errors import TrialTimeoutError
from pytest_llmperf.records.limits import MAX_NEW_TOKENS

# A pipeline may send a few items of its own, such as its sources, before it starts the model.
_ITEMS_BEFORE_A_STREAMER = 4
_MOST_WRAPPERS = 32
_KEPT_CHARACTERS = 2**16
# The usage report is in one of this many last chunks.
_LAST_REPORTS = 3
_NO_TEXT, _EMPTY = Piece(), Piece()


class ItemClock:
    """Starts when it is made."""

    def __init__(
        self,
        subject: str,
        on_token: Callable[[], None] | None = None,
        *,
        due_s: float | None = None,
        shares_a_loop: bool = False,
    ) -> None:
        self.are_token_ids = self.is_one_call = False
        self.output: object = None
        """The finished value. For a stream that has stopped, its token ids or the start of its text."""
        self.reasoning_characters = 0
        """How many characters at the start of that text were marked as reasoning."""
        self._reports: deque[object] = deque(maxlen=_LAST_REPORTS)
        self._ids: list[object] = []
        self._text = io.StringIO()
        self._times: list[float] = []
        self._sizes: list[int | None] = []
        """The length of each item's text, or `None` for an empty item."""
        self._reasoning = Reasoning()
        self._items = 0
        self._has_streamer = self._has_chunks = self._has_begun = self._is_recounted = False
        self.subject = subject
        self._on_token = on_token
        self._wait_for_device = devices.stream_waiter()
        self._await_device = devices.async_stream_waiter() if shares_a_loop else None
        self._start = probe.now() if due_s is None else due_s

    @property
    def count(self) -> int:
        """The number of items that may each stand for a token, empty ones included."""
        return len(self._times)

    @property
    def usage(self) -> Usage:
        found: Usage = None, None
        for each in [self.output] if self.is_one_call else self._reports:
            found = usage_in(each, found)
        return found

    def tick(self, item: object, stream: object) -> None:
        if self._wait_for_device:
            self._wait_for_device()
        self._note(item, stream)

    async def tick_async(self, item: object, stream: object) -> None:
        """On a shared loop, a plain wait for the device would stall every request."""
        if self._await_device:
            await self._await_device()
            self._note(item, stream)
        else:
            self.tick(item, stream)

    def end_call(self, value: object) -> None:
        """For a finished value, in place of any item. Every stream of every device in use counts."""
        _wait_for_jax(value)
        devices.synchronize()
        self._times, self.is_one_call, self.output = [probe.now() - self._start], True, value
        if self._on_token:
            self._on_token()

    def stop(self) -> tuple[list[float], Seen]:
        if self.is_one_call:
            return self._times, Seen()
        if self._wait_for_device and not self._await_device:
            self._wait_for_device()
        end_s, part = probe.now() - self._start, self._output()
        times = self._times[part]
        if self._has_chunks and len(times) > 1 and times[-1] > times[0] and is_burst(times):
            times, self._is_recounted = times[:1] * len(times), True
        self.output = self._ids or self._text.getvalue()
        characters = sum(filter(None, self._sizes[part]))
        return times, Seen(
            end_s=end_s,
            reasoning=min(self._reasoning.count, len(times)) if characters else None,
            characters=characters or None,
            counted_so_since=2 if self._is_recounted or len(times) < self.count else 1,
        )

    def _note(self, item: object, stream: object) -> None:
        _wait_for_jax(item)
        now = probe.now() - self._start
        self._items += 1
        if self._items > MAX_NEW_TOKENS:
            raise TrialTimeoutError(
                f"A trial of {self.subject} timed out: it gave {MAX_NEW_TOKENS:,} items without ending. "
                "Limit the length of its output."
            )
        if piece := self._read(item, stream):
            self._times.append(now)
            self._text.write(piece.text[: _KEPT_CHARACTERS - self._text.tell()])
            self.reasoning_characters += len(piece.text) * piece.is_reasoning
            self._sizes.append(None if piece is _EMPTY else len(piece.text))
            if piece is not _EMPTY or self._has_streamer or self._reasoning.pieces:
                self._reasoning.read(piece)
            self._has_begun |= piece is not _EMPTY or self._has_streamer or item is None
            if self._on_token and self._has_begun:
                self._on_token()

    def _read(self, item: object, stream: object) -> Piece | None:
        """`None` is no output."""
        if isinstance(item, str):
            may_be_first = not self._has_streamer and self._items <= _ITEMS_BEFORE_A_STREAMER
            if may_be_first and (skips_prompt := _streamer_skips_prompt(stream)) is not None:
                self._has_streamer = True
                if not skips_prompt:
                    return None
            return Piece(item) if item else _EMPTY
        if item is None or isinstance(item, bytes):
            return _NO_TEXT if item else _EMPTY
        if isinstance(item, Integral) or "int" in str(getattr(item, "dtype", "")):
            self.are_token_ids = True
            self._ids.append(item)
            return _NO_TEXT
        if (pieces := read_chunk(item)) is not None:
            self._has_chunks = True
            self._reports.append(item)
            self._is_recounted |= not pieces and was_counted_in_first_edition(item)
            return pieces[0] if pieces else None
        if self._has_chunks and is_repeat(item):
            self._is_recounted = True
            return None
        return _NO_TEXT

    def _output(self) -> slice:
        """A streamer has an item for each token, with or without text, and then one to close."""
        if self._has_streamer:
            return slice(max(len(self._times) - 1, 1))
        full = [place for place, size in enumerate(self._sizes) if size is not None]
        return slice(full[0], full[-1] + 1) if full else slice(None)  # A bare `yield` can mark each token.


def _wait_for_jax(value: object) -> None:
    """JAX hands over an array before it has computed it."""
    if wait := getattr(value, "block_until_ready", None):
        wait()


def _streamer_skips_prompt(stream: object) -> bool | None:
    """`skip_prompt` of the transformers streamer that this stream is or wraps. `None` if there is no streamer."""
    found = [stream]
    for each in found:
        if isinstance(skips := getattr(each, "skip_prompt", None), bool):
            return skips
        if len(found) < _MOST_WRAPPERS:
            found += filter(_may_wrap, gc.get_referents(each))
    return None


def _may_wrap(value: object) -> bool:
    kind = type(value)
    if isinstance(value, tuple):  # As `map` and `zip` hold their iterators.
        return len(value) < _MOST_WRAPPERS
    return kind in (CellType, FrameType) or hasattr(kind, "__next__") or hasattr(kind, "__anext__")
