"""`llmperf ab` with each kind of SPEC."""

import json
import re

import pytest

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def slow_engine(shop):
    shop.history("toy-engine", 0, 1)
    shop.install("toy-engine==2")


def verdicts(ended):
    return ended.returncode, [test["verdict"] for test in ended.json["tests"]]


def test_a_requirement_against_the_current_environment(shop):
    shop.commit("Any")
    frozen = shop.freeze()

    ended = shop.llmperf("ab", "--old", "toy-engine==1")

    assert verdicts(ended) == (1, ["regressed"])
    assert ended.json["tests"][0]["metrics"]["tokens_per_second"]["baseline"] == pytest.approx(50)
    assert (
        len(re.findall(r"both sides: workers 1 to . of at most", ended.stderr)) == ended.stderr.count("both sides") == 1
    )
    assert "Packages that differ: toy-engine 1 -> 2" in ended.stdout
    assert ended.stdout.endswith("  next      llmperf bisect test_app.py::test_chat --good=toy-engine==1\n")
    assert (shop.freeze(), shop.git("status", "--short")) == (frozen, "")


@slow
def test_equal_sides_pass_and_are_shown_in_full(shop):
    shop.write("""
        def test_race(llmperf):
            llmperf.compare({"a": stream, "b": lambda: stream(gap_s=0.04)})

        def test_elsewhere(llmperf):
            pytest.skip("needs a GPU")

        def test_left_out(llmperf):
            assert False
    """)

    ended = shop.llmperf("ab", "--old", "toy-engine>1", "-k", "not left_out")

    assert verdicts(ended) == (0, ["pass", "pass"])
    assert re.search(r"side by side: .*\(100% slower", ended.stdout, re.DOTALL)
    assert ended.stdout.startswith("Packages that differ: none\n")
    assert "did not pass" not in ended.stdout


@slow
@pytest.mark.parametrize(
    ("name", "text"),
    [("old.txt", "toy_engine==1  # fast\n"), ("uv.lock", '[[package]]\nname = "toy-engine"\nversion = "1"\n')],
)
def test_a_file(shop, name, text):
    (shop.path / name).write_text(text)

    assert verdicts(shop.llmperf("ab", "--old", name)) == (1, ["regressed"])


@slow
def test_an_interpreter_that_lacks_the_plugin(shop):
    other = shop.make_venv("other", without=["pytest-llmperf", "msgspec"])
    shop.install("toy-engine==1", python=other)

    assert verdicts(shop.llmperf("ab", "--old", other)) == (1, ["regressed"])


@slow
def test_a_commit_of_an_editable_project_with_its_own_pins(shop):
    shop.install_project()
    (shop.path / "src/app.py").write_text("FIRST_S = 0.1")
    (shop.path / "requirements.txt").write_text("toy-engine==1")
    shop.write("import app\ndef test_chat(llmperf): llmperf.measure(lambda: stream(app.FIRST_S, 0.02 * (1 + cost())))")
    shop.commit("Fast")
    (shop.path / "src/app.py").write_text("FIRST_S = 0.25")
    (shop.path / "requirements.txt").write_text("toy-engine==2")
    status = shop.git("status", "--short")

    metrics = shop.llmperf("ab", "--old", "git:HEAD", str(shop.path / "test_app.py")).json["tests"][0]["metrics"]

    assert [metrics[name]["verdict"] for name in ("ttft_s", "tokens_per_second")] == ["regressed"] * 2
    assert shop.git("status", "--short") == status


@slow
def test_a_commit_brings_the_files_and_the_wheels_that_its_requirements_name(shop):
    (shop.path / "old").mkdir()
    (shop.wheels / "toy_engine-1-py3-none-any.whl").rename(shop.path / "old/toy_engine-1-py3-none-any.whl")
    (shop.path / "requirements.txt").write_text("-r base.txt")
    (shop.path / "base.txt").write_text("--find-links old\ntoy-engine==1")
    shop.commit("Fast")
    (shop.path / "base.txt").write_text("toy-engine==2")

    assert verdicts(shop.llmperf("ab", "--old", "git:HEAD")) == (1, ["regressed"])


@slow
def test_a_command_that_passes_on_nothing_but_its_words(shop):
    """As `docker run` does."""
    wrapper = shop.folder / "a wrapper"
    kept = f"PYTHONPATH={json.dumps(shop.environment['PYTHONPATH'])} PYTEST_CURRENT_TEST=any"
    wrapper.write_text(
        f'#!/bin/sh\necho Starting\nfactor=$1; shift\nexec env -i {kept} FIRST=$factor {shop.python} -m "$@"\n'
    )
    wrapper.chmod(0o755)

    ended = shop.llmperf("ab", "--old", f"cmd:'{wrapper}' 1", "--new", f"cmd:'{wrapper}' 3")

    assert verdicts(ended) == (1, ["regressed"])
    assert ended.json["tests"][0]["metrics"]["ttft_s"]["value"] == pytest.approx(0.3)


@slow
def test_a_test_that_dies_on_the_new_side_alone_is_red_and_a_limit_hides_nothing(shop):
    shop.write("""
        def test_dies(llmperf):
            cost() and os.abort()
            llmperf.measure(stream)

        def test_limit(llmperf):
            llmperf.measure(stream, name="a").assert_ttft(max_s=0.001)
            llmperf.compare({"b": stream, "c": stream}).assert_faster("b", than="c")
            llmperf.measure(stream, name="d")
    """)

    ended = shop.llmperf("ab", "--old", "toy-engine==1")

    assert verdicts(ended) == (1, ["pass"] * 4)
    assert re.search(r"test_dies did not pass on the new side:\n.*SIGABRT", ended.stdout)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--old", "toy-engine==7"], "toy-engine 7 cannot be installed"),
        (["--old", "git:HEAD"], "Run it inside your repository"),
        (["--old", "cmd:./absent"], "Nothing was measured on the old side|Cannot run ./absent"),
        (["--old", "toy-engine==1", "test_absent.py"], "(?s)Nothing was measured on the new side.*test_absent.py"),
    ],
)
def test_bad_input(shop, arguments, error):
    ended = shop.llmperf("ab", *arguments)

    assert ended.returncode == 2
    assert re.search(error, ended.stderr)


@slow
@pytest.mark.parametrize(
    "body",
    [
        "assert cost()",
        "cost() and pytest.skip('lacks a package')",
        "cost() or pytest.skip('lacks a package')",
        "llmperf.measure(lambda: iter(()))",
        "cost() or llmperf.measure(stream, name='dropped')",
    ],
)
def test_a_test_that_could_not_be_compared_fails(shop, body):
    shop.write(f"""
        def test_same(llmperf):
            llmperf.measure(stream)

        def test_gap(llmperf):
            {body}
            llmperf.measure(stream)
    """)
    ended = shop.llmperf("ab", "--old", "toy-engine==1")
    assert (ended.returncode, ended.json["tests"][0]["verdict"]) == (1, "pass")
