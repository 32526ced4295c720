"""xdist's `--tx` and `--px` among pytest's arguments."""

import os
import shlex
from collections.abc import Iterator, Sequence

from pytest_llmperf.records.privacy import may_be_secret
from pytest_llmperf.records.scrubbing import scrub

_FLAGS = ("--tx", "--px")


def split(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those flags, each as one word, and all other arguments."""
    ours, others, words = list[str](), list[str](), iter(args)
    for word in words:
        if word.partition("=")[0] in _FLAGS:
            ours.append(word if "=" in word else f"{word}={next(words, '')}")
        else:
            others.append(word)
    return ours, others


def with_variable(args: Sequence[str]) -> list[str]:
    return [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *args]


def shown(args: Sequence[str]) -> str:
    """The flags as they may be printed in a command, each after a space."""
    return "".join(f" {''.join(_pieces(flag))}" for flag in split(args)[0])


def _pieces(flag: str) -> Iterator[str]:
    """A secret is replaced by the variable that holds it, so that the printed command still works."""
    text = ""
    for place, part in enumerate(flag.split("//")):
        name, _, value = part.partition("env:")[2].partition("=")
        text += "//" if place else ""
        if value and may_be_secret(name, value):
            holder = next((each for each in (name, *os.environ) if os.environ.get(each) == value), None)
            yield shlex.quote(text + part.removesuffix(value)) + (f'"${holder}"' if holder else "...")
            text = ""
        else:
            text += scrub(part, is_ours=" " not in part)  # The options of ssh can hold any command.
    yield text and shlex.quote(text)
