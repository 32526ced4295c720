"""What a file says of the deployment that it measured, as settings that are fit to be shown."""

import re
from collections.abc import Mapping

from pytest_llmperf.records import privacy
from pytest_llmperf.records.known_words import words_of

# These tell the runs of one deployment apart, which are to be pooled.
_COUNTER = "run|trial|rep|repeat|repetition|round|iter|iteration|attempt|seed"
_OF_A_RUN = re.compile(
    rf"((start|end|random|ci) )?({_COUNTER}|job|date|time|timestamp)( (id|number|num|no|n|index|idx))?"
)
_NUMBERED = re.compile(rf"[\W_]*(?<![a-z])({_COUNTER})[\W_]?\d+|[\W_]*\d{{8}}[-_T]\d{{4,6}}", re.IGNORECASE)
_PLAIN = re.compile(r"-?[0-9]{1,7}|v?[0-9]{1,3}(\.[0-9]{1,3}){1,2}|label|(openai|vllm)(-chat)?")


def settings(described: Mapping[str, object]) -> dict[str, str]:
    """From labels, metadata and options, whose names and values may be any text."""
    kept = {shown(name): _without_runs(value) for name, value in described.items() if _is_setting(name)}
    return {name: shown(value) for name, value in kept.items() if value not in (None, "", {}, [])}


def shown(value: object) -> str:
    text = str(value) if isinstance(value, str | int | float) else privacy.digest(value)
    return text if _PLAIN.fullmatch(text) or privacy.is_harmless(text) else privacy.digest(text)


def _is_setting(name: str) -> bool:
    return not (_OF_A_RUN.fullmatch(" ".join(words_of(name))) or privacy.may_be_secret(name, ""))


def _without_runs(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_runs(each) for name, each in value.items() if _is_setting(name)}
    if isinstance(value, list):
        return list(map(_without_runs, value))
    return _NUMBERED.sub("", value) if isinstance(value, str) else value
