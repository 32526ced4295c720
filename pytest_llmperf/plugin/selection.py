"""Which tests are ours, and the names under which our plugin objects are registered."""

import pytest

MARKER = "llmperf"
WORKER = "llmperf-worker"
MEASURING = "llmperf-measuring"
VERDICT = "llmperf_verdict"
"""The attribute of a skipped report that makes it an outcome of its own."""
_FIXTURES = ("llmperf", "llmperf_models")
_MARKED_BY_US = pytest.StashKey[bool]()


def claim(item: pytest.Item) -> bool:
    """Whether the test has the marker or uses a fixture. It gets the marker, so that `-m llmperf` finds it."""
    if not is_ours(item) and any(name in getattr(item, "fixturenames", ()) for name in _FIXTURES):
        item.add_marker(MARKER)
        item.stash[_MARKED_BY_US] = True
    return is_ours(item)


def is_ours(item: pytest.Item) -> bool:
    return item.get_closest_marker(MARKER) is not None


def marked_by_user(item: pytest.Item) -> bool:
    return is_ours(item) and _MARKED_BY_US not in item.stash
