"""The work that one trial asks of a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_BATCH_SIZE, MAX_DEPTHS, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, whole_number

Messages = Sequence[Mapping[str, Any]]
PROMPT_KEYWORDS = ("prompt", "messages", "prompt_tokens")
_DEFAULT_PROMPT_TOKENS = 512
_DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    """Exactly one of `prompt`, `messages` and `prompt_tokens` is set."""

    prompt: str | None = field(repr=False)
    messages: Messages | None = field(repr=False)
    prompt_tokens: tuple[int, ...] | None
    """One length for each row of the batch."""
    new_tokens: int
    batch_size: int
    cached_tokens: int
    """So many tokens at the start of the prompt are put in the cache before each trial."""
    generate: Mapping[str, Any]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Workload":
        prompts = [name for name in PROMPT_KEYWORDS if name in keywords]
        if len(prompts) > 1:
            raise InputError(f"Give one of prompt, messages and prompt_tokens, not {' and '.join(prompts)}.")
        batch_size = whole_number("batch_size", keywords.get("batch_size", 1), most=MAX_BATCH_SIZE)
        lengths = None
        if prompts in ([], ["prompt_tokens"]):
            lengths = _lengths(keywords.get("prompt_tokens", _DEFAULT_PROMPT_TOKENS), batch_size)
            if "batch_size" in keywords and len(lengths) != batch_size:
                raise InputError(f"batch_size is {batch_size}, but prompt_tokens lists {len(lengths)}. Leave it out.")
        return cls(
            prompt=_prompt(keywords["prompt"]) if "prompt" in keywords else None,
            messages=_messages(keywords["messages"]) if "messages" in keywords else None,
            prompt_tokens=lengths,
            new_tokens=whole_number("new_tokens", keywords.get("new_tokens", _DEFAULT_NEW_TOKENS), most=MAX_NEW_TOKENS),
            batch_size=len(lengths) if lengths else batch_size,
            cached_tokens=_cached(keywords.get("cached_tokens", 0), lengths),
            generate=_sampling(keywords.get("generate", {})),
        )

    @property
    def text(self) -> str | Messages | None:
        return self.prompt or self.messages

    @property
    def likely_length(self) -> int:
        """Tokens in the longest row once it is complete. For text, a generous guess: no tokenizer is loaded yet."""
        prompt = max(self.prompt_tokens) if self.prompt_tokens else len(str(self.text).encode(errors="replace")) // 2
        return prompt + self.new_tokens


WORKLOAD_KEYWORDS = tuple(each.name for each in fields(Workload))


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
        raise InputError("cached_tokens needs rows of one length, since padding comes first. Give prompt_tokens one.")
    return cached


def _prompt(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError("prompt must be a string with text in it. For a chat, use messages=.")
    return value


def _messages(value: object) -> Messages:
    if not (isinstance(value, list | tuple) and value and all(isinstance(m, Mapping) and "role" in m for m in value)):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    return value


def _sampling(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError('generate must be a dict such as {"temperature": 0.7, "top_p": 0.9}.')
    for name in ("max_new_tokens", "min_new_tokens", "max_tokens", "max_length"):
        if name in value:
            raise InputError(f"generate cannot set {name}. Give the length as new_tokens=.")
    return value
