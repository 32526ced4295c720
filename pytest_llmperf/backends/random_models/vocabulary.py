"""The random models' tokenizer: one token for each byte of text, and made-up words for the remaining ids."""

from typing import Any

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
BOS_ID, EOS_ID = 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n{{ message['content'] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokens(size: int) -> list[str]:
    """In the byte-level alphabet, where bytes that do not print stand for themselves from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    alphabet = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    known = [*SPECIAL_TOKENS, *alphabet]
    return known + [f"{alphabet[ord(' ')]}w{id_}" for id_ in range(len(known), size)]


def tokenizer_files(size: int, last: str | None = None) -> dict[str, Any]:
    """The contents of the files that transformers reads, by name. `last` is a special token in place of a word."""
    listed = tokens(size)
    listed[-1] = last or listed[-1]
    special = [*enumerate(SPECIAL_TOKENS), *([(size - 1, last)] if last else [])]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": id_, "content": token, "special": True, **flags} for id_, token in special],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(listed)}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)),
            "model_input_names": ["input_ids", "attention_mask"],
            "chat_template": CHAT_TEMPLATE,
        },
    }
