"""Made-up text: of a known length where token ids cannot be given, and as a tag that no cache has seen."""

import random

from pytest_llmperf.records.workload import Messages

TAG_WORDS = 4
# The user's tests may seed the shared generator, and then every process would draw the same tags.
RANDOM = random.SystemRandom()

# Each is one token in the vocabularies in common use. Prompts of `prompt_tokens=` are drawn from them, so the list
# must never change.
WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city community name president team minute idea body information back parent face
level office door health person art war history party result change morning reason research girl moment air teacher
force education foot boy age policy music market sense nation plan college interest death experience effect class
control care field development role effort rate heart show leader light voice wife police mind price report decision
""".split()  # noqa: SIM905


def new_tag(last: str = "") -> str:
    """A tag is made of words, so that nearly all have as many tokens. Its first word differs from the `last` tag's."""
    first = RANDOM.choice([word for word in WORDS if word != last.partition(" ")[0]])
    return " ".join([first, *RANDOM.choices(WORDS, k=TAG_WORDS - 1)])


def tagged_text(text: str, tag: str) -> str:
    return f"{tag}{'' if text.startswith(' ') else ' '}{text}"


def tagged(chat: Messages, tag: str) -> Messages:
    first = chat[0].get("content") or ""
    content = [{"type": "text", "text": tag}, *first] if isinstance(first, list) else tagged_text(first, tag)
    return [{**chat[0], "content": content}, *chat[1:]]


def text_in(chat: Messages) -> str:
    contents = [message.get("content") or "" for message in chat]
    parts = (part for each in contents for part in (each if isinstance(each, list | tuple) else [each]))
    return " ".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)
