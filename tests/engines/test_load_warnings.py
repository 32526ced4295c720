import logging
import sys
import warnings

import pytest

from pytest_llmperf.backends import ModelSpec, logged_warnings

SPEC = ModelSpec("acme/secret-model", options={"token": "hf_abcdef"})


def test_logging_warnings_and_prints_are_heard_and_still_delivered(capsys, caplog, recwarn):
    with logged_warnings(SPEC) as warned:
        logging.getLogger("engine").warning("no %s", "kernel")
        logging.getLogger("engine").info("all is well")
        warnings.warn("no fusing", stacklevel=1)
        print("INFO  fine\n\x1b[33mWARN\x1b[0m  no GIL   \n !! Warning: no window")
    assert sorted(warned) == ["no GIL", "no fusing", "no kernel", "no window"]
    assert str(recwarn.pop().message) == "no fusing"
    assert "no kernel" in caplog.text
    assert "no window" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("Weights of /home/ann/models/a were not used", "Weights of <...> were not used"),
        (r"Cannot open 'C:\Users\ann\a' and/or ~/b", "Cannot open '<...>' and/or <...>"),
        ("See https://ann:pw@host/a", "See <...>"),
        ("acme/secret-model refused hf_abcdef", "<...> refused <...>"),
        ("It is slow. Reinstall it.\nOr not.", "It is slow."),
        ("x" * 500, "x" * 157 + "..."),
    ],
)
def test_warning_is_fit_to_be_committed(message, kept):
    with logged_warnings(SPEC) as warned:
        logging.getLogger("engine").warning(message)
    assert warned == [kept]


def test_only_the_first_few_are_kept():
    with logged_warnings(SPEC) as warned:
        warned += [f"layer {number // 2}" for number in range(40)]
    assert warned == [f"layer {number}" for number in range(5)]


def test_everything_is_put_back_after_an_error():
    before = (logging.getLogRecordFactory(), warnings.showwarning, sys.stdout)
    with pytest.raises(KeyError), logged_warnings(SPEC):
        raise KeyError
    assert (logging.getLogRecordFactory(), warnings.showwarning, sys.stdout) == before
