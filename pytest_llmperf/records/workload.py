"""The work that one trial asks of a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, cast

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import (
    MAX_AUDIO_S,
    MAX_BATCH_SIZE,
    MAX_DEPTHS,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    positive_number,
    whole_number,
)
from pytest_llmperf.records.model_spec import Task

Messages = Sequence[Mapping[str, Any]]
PROMPT_KEYWORDS = ("prompt", "messages", "prompt_tokens", "prompts", "conversation")
_OF_A_GENERATION = (*PROMPT_KEYWORDS, "images", "new_tokens", "batch_size", "cached_tokens", "generate")
_OF_A_PASSAGE = (*PROMPT_KEYWORDS[:-1], "batch_size")
WORKLOAD_KEYWORDS = (*_OF_A_GENERATION, "audio_s", "items")
NATURAL = "natural"
KEYWORDS_OF: dict[Task, tuple[str, ...]] = {
    "generate": _OF_A_GENERATION,
    "embed": _OF_A_PASSAGE,
    "rerank": _OF_A_PASSAGE,
    "transcribe": ("audio_s", "new_tokens", "batch_size", "generate"),
}
_DEFAULT_PROMPT_TOKENS = 512
# Many embedders hold no more.
_DEFAULT_PASSAGE_TOKENS = 128
_DEFAULT_NEW_TOKENS = 64
_DEFAULT_AUDIO_S = 30.0
_LONGEST_NATURAL = 1024
_MOST_NAMES = ("max_new_tokens", "max_tokens")


@dataclass(frozen=True)
class Workload:
    """At most one of `prompt`, `messages` and `prompt_tokens` is set. With `prompts=`, each has its own workload."""

    prompt: str | None = field(repr=False)
    messages: Messages | None = field(repr=False)
    prompt_tokens: tuple[int, ...] | None
    """One length for each row of the batch."""
    new_tokens: int
    batch_size: int
    cached_tokens: int
    """So many tokens at the start of the prompt are put in the cache before each trial."""
    generate: Mapping[str, Any]
    natural: bool = False
    """The model may stop, and `new_tokens` is only the most."""
    audio_s: float | None = None
    task: Task = "generate"

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], task: Task = "generate") -> "Workload":
        prompts = [name for name in PROMPT_KEYWORDS if name in keywords]
        if len(prompts) > 1:
            raise InputError(f"Give one of {', '.join(PROMPT_KEYWORDS)}, not {' and '.join(prompts)}.")
        batch_size = whole_number("batch_size", keywords.get("batch_size", 1), most=MAX_BATCH_SIZE)
        if "conversation" in keywords and (batch_size > 1 or keywords.get("cached_tokens")):
            raise InputError(
                "A conversation has one user, and fills its own cache. Leave out batch_size= and cached_tokens=."
            )
        lengths = None
        if prompts in ([], ["prompt_tokens"]) and task != "transcribe":
            usual = _DEFAULT_PROMPT_TOKENS if task == "generate" else _DEFAULT_PASSAGE_TOKENS
            lengths = _lengths(keywords.get("prompt_tokens", usual), batch_size)
            if "batch_size" in keywords and len(lengths) != batch_size:
                raise InputError(
                    f"batch_size is {batch_size}, but prompt_tokens lists {len(lengths)}. Drop batch_size."
                )
            batch_size = len(lengths)
        new_tokens = keywords.get("new_tokens", _DEFAULT_NEW_TOKENS)
        natural = isinstance(new_tokens, str) and new_tokens == NATURAL
        if natural and (batch_size > 1 or task != "generate"):
            raise InputError(
                'new_tokens="natural" works only for one prompt of text. For a batch or speech, give a number.'
            )
        generate = _sampling(keywords.get("generate", {}), _MOST_NAMES if natural else ())
        if natural:
            new_tokens = next((generate[name] for name in _MOST_NAMES if name in generate), _LONGEST_NATURAL)
        audio_s = keywords.get("audio_s", _DEFAULT_AUDIO_S if task == "transcribe" else None)
        return cls(
            prompt=_prompt(keywords["prompt"]) if "prompt" in keywords else None,
            messages=_messages(keywords["messages"]) if "messages" in keywords else None,
            prompt_tokens=lengths,
            new_tokens=whole_number('new_tokens, unless it is "natural",', new_tokens, most=MAX_NEW_TOKENS),
            batch_size=batch_size,
            cached_tokens=_cached(keywords.get("cached_tokens", 0), lengths),
            generate={name: value for name, value in generate.items() if name not in _MOST_NAMES},
            natural=natural,
            audio_s=None if audio_s is None else positive_number("audio_s", audio_s, most=MAX_AUDIO_S),
            task=task,
        )

    def with_text(self, text: str | Messages) -> "Workload":
        return replace(self, prompt=text) if isinstance(text, str) else replace(self, messages=text)

    @property
    def text(self) -> str | Messages | None:
        return self.prompt or self.messages

    @property
    def likely_length(self) -> int:
        """Tokens in the longest row once it is complete. For text, a generous guess: no tokenizer is loaded yet."""
        prompt = max(self.prompt_tokens) if self.prompt_tokens else len(str(self.text).encode(errors="replace")) // 2
        return prompt + self.new_tokens


def require_fit(keywords: Iterable[str], task: Task) -> None:
    for name in keywords:
        if name in WORKLOAD_KEYWORDS and name not in KEYWORDS_OF[task]:
            raise InputError(
                f"{name}= has no effect on a model whose task is to {task}. It takes {', '.join(KEYWORDS_OF[task])}."
            )


def is_chat(value: object) -> bool:
    return bool(
        isinstance(value, list | tuple) and value and all(isinstance(m, Mapping) and "role" in m for m in value)
    )


def parse_depths(value: object, new_tokens: int) -> tuple[int, ...]:
    """Those of a sweep, in rising order."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise InputError(f"depths must be numbers of tokens, such as range(0, 4096, 512), not {value!r:.60}.")
    given = list(islice(value, MAX_DEPTHS + 1))
    depths = sorted({whole_number("A depth", depth, least=0, most=MAX_PROMPT_TOKENS) for depth in given})
    if not depths or len(given) > MAX_DEPTHS or len(depths) * new_tokens > MAX_NEW_TOKENS:
        raise InputError(
            f"A sweep takes 1 to {MAX_DEPTHS:,} depths, and {MAX_NEW_TOKENS:,} new tokens in all. "
            "Change depths= or new_tokens=."
        )
    return tuple(depths)


def _lengths(value: object, batch_size: int) -> tuple[int, ...]:
    rows = value if isinstance(value, list | tuple) else [value] * batch_size
    whole_number("The number of rows in prompt_tokens", len(rows), most=MAX_BATCH_SIZE)
    lengths = tuple(whole_number("prompt_tokens", row, most=MAX_PROMPT_TOKENS) for row in rows)
    whole_number("The sum of prompt_tokens over the batch", sum(lengths), most=MAX_PROMPT_TOKENS)
    return lengths


def _cached(value: object, lengths: tuple[int, ...] | None) -> int:
    cached = whole_number("cached_tokens", value, least=0, most=MAX_PROMPT_TOKENS)
    if cached and len(set(lengths or ())) > 1:
        raise InputError("cached_tokens needs prompts of equal length. Give prompt_tokens as a single number.")
    return cached


def _prompt(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError("prompt must be a string with text in it. For a chat, use messages=.")
    return value


def _messages(value: Any) -> Messages:
    if not is_chat(value):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    return cast(Messages, value)


def _sampling(value: object, allowed: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError('generate must be a dict such as {"temperature": 0.7, "top_p": 0.9}.')
    for name in ("max_new_tokens", "min_new_tokens", "max_tokens", "max_length"):
        if name in value and name not in allowed:
            raise InputError(f"generate cannot set {name}. Give the length as new_tokens=.")
    return value
