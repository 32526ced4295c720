"""Running a job on the paged generator that ExLlamaV2 and ExLlamaV3 have in common."""

from collections.abc import Callable
from typing import Any

from pytest_llmperf.backends.protocol import Request
from pytest_llmperf.records.errors import InvalidMeasurementError

PAGE = 256


def whole_pages(tokens: int) -> int:
    """The generator takes only a cache of whole pages."""
    return -(-tokens // PAGE) * PAGE


def finish(generator: Any, job: Any, request: Request, on_token: Callable[[int], None]) -> list[dict[str, Any]]:
    """Runs a job that is in the queue, and returns the generator's results."""
    results, known = [], len(request.prompts[0])
    while generator.num_remaining_jobs():
        results += generator.iterate()
        # The results hold back a token that ends in mid-character, so read the sequence itself.
        new = job.sequences[0].sequence_ids.torch()[0, known:].tolist()
        known += len(new)
        for token in new:
            on_token(token)
    for error in (each["error"] for each in results if "error" in each):
        raise error
    return results


def cached_tokens(job: Any, request: Request, page: int, draft_tokens: int) -> int:
    cached: int = job.cached_pages * page + job.cached_tokens
    # A job's last draft stays in the cache, and this prompt may happen to go on as it guessed.
    if cached > (request.cached_tokens + draft_tokens if request.cached_tokens else 0):
        raise InvalidMeasurementError(
            "cache_hit",
            "The generator took part of the prompt from its cache. Make sure that nothing else uses it while it is "
            "measured.",
        )
    return cached
