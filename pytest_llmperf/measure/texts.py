"""From the keywords of a workload to its prompts or conversations, with their images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pytest_llmperf.backends.words import WORDS
from pytest_llmperf.measure import conversations, images, pictures, prompts
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.workload import Messages, Workload

__tracebackhide__ = True

LISTS: dict[str, Callable[[object, Path], list[Prompt]]] = {"prompts": prompts.read, "conversation": conversations.read}
_ABOUT_AN_IMAGE = "Describe the image."


def listed(given: Mapping[str, Any], root: Path) -> tuple[list[Prompt], str]:
    """The prompts or the conversations, and which keyword gave them."""
    keyword = next((name for name in LISTS if name in given), "")
    return LISTS[keyword](given[keyword], root) if keyword else [], keyword


def with_images(
    given: Mapping[str, Any], workload: Workload, all_listed: Sequence[Prompt], root: Path
) -> tuple[str | Messages | None, list[Prompt]]:
    """The workload's own text and the listed ones, each with its images read and with those of `images=`."""
    more = pictures.read(given["images"], root) if "images" in given else []

    def of_text(text: str | Messages | None) -> Any:
        chat = [{"role": "user", "content": text}] if more and isinstance(text, str) else text
        if chat is None or isinstance(chat, str):
            return chat
        found = images.within(chat, root, more, at=0 if "conversation" in given else -1)
        if workload.cached_tokens and images.of(found):
            raise InputError("cached_tokens= cannot cut a prompt with images. Time a conversation= instead.")
        return found

    def of_prompt(prompt: Prompt) -> Prompt:
        with prompt.naming_itself():
            return replace(prompt, text=of_text(prompt.text))

    made_up = None
    if more and workload.prompt_tokens:
        count = max(workload.prompt_tokens)
        made_up = " ".join(islice(cycle(WORDS), count)) if "prompt_tokens" in given else _ABOUT_AN_IMAGE
    return of_text(made_up or workload.text), list(map(of_prompt, all_listed))
