"""A request under load that got no answer."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple


class Failure(NamedTuple):
    reason: str
    """Holds no text of the server's, so it can be stored."""
    retry_after: str = ""
    """The Retry-After header."""

    @property
    def is_refusal(self) -> bool:
        return self.reason in ("HTTP 429", "HTTP 503") or self.wait_s > 0

    @property
    def wait_s(self) -> float:
        """How long the server asked us to wait. Retry-After holds seconds or a date."""
        with suppress(ValueError):
            return max(0.0, float(self.retry_after))
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(self.retry_after):
                return max(0.0, mktime_tz(date) - time.time())
        return 0.0


Post = Callable[[str, bytes, Callable[[bytes], None]], Awaitable[Failure | None]]
"""Takes a path, a body and a callback for each part of the answer. Returns `None` unless the request failed."""
