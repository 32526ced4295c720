"""A request under load that got no answer."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple


class Failure(NamedTuple):
    reason: str
    """Fit to be stored."""
    retry_after: str = ""
    """The header of that name."""

    @property
    def is_refusal(self) -> bool:
        return self.reason in ("HTTP 429", "HTTP 503") or self.wait_s > 0

    @property
    def wait_s(self) -> float:
        """As the server asked, in seconds or with a date."""
        with suppress(ValueError):
            return max(0.0, float(self.retry_after))
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(self.retry_after):
                return max(0.0, mktime_tz(date) - time.time())
        return 0.0


Post = Callable[[str, bytes, Callable[[bytes], None]], Awaitable[Failure | None]]
"""From a path, a body and what to call with each part of the answer, to why it failed."""
