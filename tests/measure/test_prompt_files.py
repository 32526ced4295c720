import json

import pytest

from pytest_llmperf import InputError
from pytest_llmperf.measure import conversations, prompts
from pytest_llmperf.records.limits import MAX_PROMPTS_IN_FILE

TEXTS = ["Où est la gare, s'il vous plaît?", 'Say "hi"; twice']
CHAT = [{"role": "user", "content": "Hello"}]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
SHAREGPT = [
    {"id": "a", "conversations": [{"from": "human", "value": TEXTS[0]}, {"from": "gpt", "value": "Là."}]},
    {"id": "b", "conversations": []},
    {"id": "c", "conversations": [{"from": "gpt", "value": "Hi."}, {"from": "Human ", "value": TEXTS[1]}]},
]


def read(folder, name, text, encoding="utf-8", newline="\n"):
    (folder / name).write_text(text, encoding=encoding, newline=newline)
    return prompts.read(name, folder)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\n  {TEXTS[0]} \n\n{TEXTS[1]}"),
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "Prompt": text}) for text in TEXTS)),
        ("a.jsonl", "\n".join(json.dumps({"question": text}) for text in TEXTS)),
        ("a.jsonl", "\n".join(json.dumps({"prompt": text, "messages": None}) for text in (None, *TEXTS))),
        ("a.json", json.dumps(TEXTS, indent=1)),
        ("a.JSON", json.dumps(SHAREGPT, indent=1)),
        ("a.csv", f"id,PROMPT\n1,{QUOTED[0]}\n,\n2,{QUOTED[1]}\n"),
        ("a.csv", f"Exported on Monday\n\n Prompt ;id\n{TEXTS[0]};1\n{QUOTED[1]};2\n"),
        ("a.csv", f"question\n{TEXTS[0]}\n{QUOTED[1]}\n"),
        ("a.tsv", f"id\tprompt\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n"),
    ],
)
def test_every_form_gives_the_same_prompts(tmp_path, name, text, encoding, newline):
    found = read(tmp_path, name, text, encoding, newline)
    assert [(each.number, each.text) for each in found] == list(enumerate(TEXTS, 1))


def test_a_chat_ends_before_its_recorded_answer(tmp_path):
    logged = json.dumps([*CHAT, {"role": "assistant", "content": "Hi"}])
    cell = logged.replace('"', '""')
    for name, text in (("a.jsonl", f'{{"id": 1, "messages": {logged}}}'), ("a.csv", f'id,Messages\n1,"{cell}"')):
        assert [each.text for each in read(tmp_path, name, text)] == [CHAT]


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("a.txt", " \n", r"a.txt, line 1: holds no prompt"),
        ("a.csv", "prompt\n", r"a.csv, line 1: holds no prompt"),
        ("a.csv", "What is the time?\nAnd the date?\n", r"a.csv, line 1: this line is not a column heading"),
        ("a.csv", "Sales report\nid,question\n1,Hi\n", r"a.csv, line 1: this line is not a column heading"),
        ("a.json", "[]", r"a.json, line 1: holds no prompt"),
        ("a.csv", "\nid,question\n1,Hi\n", r"a.csv, line 2: no column is prompt or messages.*id, question"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,Hi, you\n', r"line 4: the row has 3 cells"),
        ("a.csv", 'id,prompt\n1,Hi\n2,"open\n3,Hi\n', r"line 3: .*Check its quotes"),
        ("a.jsonl", '{"prompt": "a"}\n{"id": 1, "text": "b"}', r"line 2: no key is prompt or messages.*id, text"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": 3}', r"line 3: the prompt is neither"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', r"line 2: not valid JSON"),
        ("a.json", '["a",\n"b"', r"line 2: the list is not closed"),
        ("a.txt", "a\n<<<<<<< HEAD\nb\n", r"line 2: merge-conflict"),
        pytest.param("a.txt", "a\n" * (MAX_PROMPTS_IN_FILE + 1), r"line 200001: past the limit of 200,000", id="many"),
    ],
)
def test_an_error_names_the_file_and_the_line(tmp_path, name, text, error):
    with pytest.raises(InputError, match=error):
        read(tmp_path, name, text)


def test_another_encoding_is_refused_at_its_line(tmp_path):
    with pytest.raises(InputError, match=r"line 2: not valid text\. Save the file as UTF-8"):
        read(tmp_path, "a.txt", "Hello\nOù?\n", "cp1252")


def test_a_large_file_gives_a_fixed_sample_with_its_longest_prompt(tmp_path):
    lines = [f"Question {number}?" for number in range(5000)]
    lines[1234] = "long " * 99 + "one"
    sample = read(tmp_path, "a.txt", "\n".join(lines))
    assert len(sample) == 32
    assert sample[prompts.longest(sample)].number == 1235
    assert all(each.text == lines[each.number - 1] for each in sample)
    moved = read(tmp_path, "a.txt", "\n".join(["A new one", *lines]))
    assert [each.text for each in moved] == [each.text for each in sample]


@pytest.mark.parametrize("given", [[], ["a", ""], ["a", 3], CHAT, {"a", "b"}, 3, ["a"] * 1001], ids=range(7))
def test_a_bad_list_is_refused(tmp_path, given):
    with pytest.raises(InputError, match="prompts"):
        prompts.read(given, tmp_path)


def test_the_names_of_a_data_frames_columns_are_not_taken_for_prompts(tmp_path):
    class Frame(list):
        columns = ("id", "prompt")

    with pytest.raises(InputError, match="Give one column"):
        prompts.read(Frame(Frame.columns), tmp_path)


SYSTEM = {"role": "system", "content": "Be brief."}
LOGGED = [[*CHAT, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": text}] for text in TEXTS]
AS_SHAREGPT = [
    [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": ""}, {"from": "human", "value": text}]
    for text in TEXTS
]
CELLS = ['"' + json.dumps(["Hello", text]).replace('"', '""') + '"' for text in TEXTS]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\nHello \n{TEXTS[0]}\n \n\nHello\n{TEXTS[1]}"),
        ("a.json", json.dumps([["Hello", text] for text in TEXTS], indent=1)),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "Messages": chat}) for chat in LOGGED)),
        ("a.jsonl", "\n".join(json.dumps({"question_id": 1, "turns": ["Hello", text]}) for text in TEXTS)),
        ("a.json", json.dumps([{"id": 1, "conversations": chat} for chat in AS_SHAREGPT])),
        ("a.json", json.dumps(LOGGED).replace('"user"', '" User "', 1).replace('"user"', '"human"', 1)),
        ("a.csv", f"id,conversation\n1,{CELLS[0]}\n2,{CELLS[1]}\n"),
    ],
)
def test_every_form_gives_the_same_conversations(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    found = [each.text for each in conversations.read(name, tmp_path)]
    assert found == [[*CHAT, {"role": "user", "content": text}] for text in TEXTS]


def test_a_file_may_be_one_conversation_whose_system_prompt_goes_with_the_first_message(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([SYSTEM, *LOGGED[0]]))
    (only,) = conversations.read("a.json", tmp_path)
    assert conversations.script_of(only.text) == [[SYSTEM, *CHAT], LOGGED[0][2:]]
