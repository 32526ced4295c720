import pytest

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.store import input_file


@pytest.mark.parametrize(
    "text",
    [
        'depth,tokens_per_second\n"4,096","1,250.00"',
        "Depth;Tokens per second\n4.096;1.250,00",
        "depth\ttokens_per_second\n4\u202f096\t1\u202f250,0",
        "```csv\ndepth,tokens_per_second\n4096,1250\n```",
    ],
)
def test_a_curve_as_people_save_it(tmp_path, text):
    (tmp_path / "saved.csv").write_text(text, "utf-8")
    assert speeds_by_depth(input_file.read(tmp_path / "saved.csv").measurements[0].processes) == {4096: 1250}


def test_a_missing_column_is_named(tmp_path):
    (tmp_path / "bad.csv").write_text("depth,speed\n0,30\n")
    with pytest.raises(InputError, match="needs a heading with the columns depth and tokens_per_second"):
        input_file.read(tmp_path / "bad.csv")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("128,128,fast", "line 3: tokens_per_second is 'fast'"),
        ("128,128,0", "line 3: tokens_per_second is '0', not a number from 0.001 to"),
        ("128,128,nan", "line 3: tokens_per_second is 'nan'"),
        ("128,128,31,5", "line 3: the row has 4 cells"),
        ("0,128,30", "line 3: depth 0 comes twice"),
        ("128,999999,30", "line 3: a curve holds at most"),
    ],
)
def test_bad_row_is_named(tmp_path, row, words):
    (tmp_path / "bad.csv").write_text(f"depth,new_tokens,tokens_per_second\n0,128,30\n{row}\n")
    with pytest.raises(InputError, match=words):
        input_file.read(tmp_path / "bad.csv")


@pytest.mark.parametrize(
    "text", ["depth,tokens_per_second\n0,fast", '{\n"format": 2}', '\n{"test": "chat"}', "\nwords"]
)
def test_blank_lines_at_the_start_are_counted(tmp_path, text):
    (tmp_path / "bad").write_text("\n" * 1000 + text)
    with pytest.raises(InputError, match="line 1002: "):
        input_file.read(tmp_path / "bad")
