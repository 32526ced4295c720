"""Which tests use the same model, as far as that is known before any of them runs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypedDict

import pytest

from pytest_llmperf.backends import spanning
from pytest_llmperf.plugin import keywords, selection

_MODELS = "llmperf_models"


class TestPlan(TypedDict):
    """Plain data, since an xdist worker sends it."""

    by_model: list[list[str]]
    on_one_gpu: list[list[str]]
    """By model, the tests that may fit on one GPU. Only loading a fixture's model shows whether it does."""


def plan(items: Iterable[pytest.Item], id_of: Callable[[pytest.Item], str] = lambda item: item.nodeid) -> TestPlan:
    groups = by_model(items)
    return TestPlan(
        by_model=[list(map(id_of, group)) for group in groups],
        on_one_gpu=[[id_of(item) for item in group if _may_fit_on_one_gpu(item)] for group in groups],
    )


def without(plan: TestPlan, tests: Collection[str]) -> TestPlan:
    kept = [
        ([each for each in group if each not in tests] for group in both)
        for both in zip(plan["by_model"], plan["on_one_gpu"], strict=True)
    ]
    groups = [(every, on_one) for every, on_one in kept if every]
    return TestPlan(by_model=[every for every, _ in groups], on_one_gpu=[on_one for _, on_one in groups])


def tests_of(plan: TestPlan) -> list[str]:
    """With the tests of one model together, so that no model is evicted and loaded again."""
    return [test_id for group in plan["by_model"] for test_id in group]


def by_model(items: Iterable[pytest.Item]) -> list[list[pytest.Item]]:
    """Our tests. Those of no known model are grouped by file."""
    groups: dict[str, list[pytest.Item]] = {}
    for item in filter(selection.is_ours, items):
        groups.setdefault(str(marker_of(item).get("model") or _model_fixtures(item) or item.path), []).append(item)
    return list(groups.values())


def marker_of(item: pytest.Item) -> dict[str, Any]:
    """The keywords of all the test's markers, where the closest one wins."""
    return keywords.merge(*(mark.kwargs for mark in item.iter_markers(selection.MARKER)))


def _model_fixtures(item: pytest.Item) -> list[tuple[int, list[object]]]:
    """The fixtures that load models, each with its parameters."""
    # pytest has no public way to a fixture's definition. Without this one, tests are only grouped less well.
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return [
        (id(closest), [_identity(parameters[each]) for each in (name, *closest.argnames) if each in parameters])
        for name, (*_, closest) in sorted(definitions.items())
        if _MODELS in closest.argnames
    ]


def _identity(parameter: object) -> object:
    return parameter if isinstance(parameter, str | int | float) else id(parameter)


def _may_fit_on_one_gpu(item: pytest.Item) -> bool:
    marker = marker_of(item)
    device, options = marker.get("device"), marker.get("options")
    if spanning.is_placed_elsewhere(device, options if isinstance(options, Mapping) else {}):
        return False
    return device is not None or "model" in marker or _MODELS in getattr(item, "fixturenames", ())
