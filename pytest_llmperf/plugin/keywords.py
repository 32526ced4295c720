"""The keywords of the marker and of `measure()`: which exist, and how their layers merge."""

from collections.abc import Iterable, Mapping
from typing import Any

from pytest_llmperf.records.errors import unknown_name
from pytest_llmperf.records.model_spec import LOAD_KEYWORDS
from pytest_llmperf.records.workload import PROMPT_KEYWORDS, WORKLOAD_KEYWORDS

MEASURE_KEYWORDS = ("name", "tolerance", "trials", "warmup", "setup", "same_answers", *WORKLOAD_KEYWORDS)
UNDER_LOAD_KEYWORDS = tuple(name for name in MEASURE_KEYWORDS if name != "trials")
MARKER_KEYWORDS = (*LOAD_KEYWORDS, *MEASURE_KEYWORDS, "exclusive")


def check(keywords: Iterable[str], known: Iterable[str], kind: str) -> None:
    for name in keywords:
        if name not in known:
            raise unknown_name(kind, name, known)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """By keyword, and the first layer wins. The ways to give a prompt count as one keyword."""
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        given = {name: value for name, value in layer.items() if value is not None}
        if given.keys() & PROMPT_KEYWORDS:
            merged = {name: value for name, value in merged.items() if name not in PROMPT_KEYWORDS}
        merged |= given
    return merged


def select(keywords: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: keywords[name] for name in names if name in keywords}
