"""`--llmperf-changed` leaves out what no change can have affected, and nothing else."""

import json
import shutil
import textwrap

import pytest

import support
from support import injected

APP = '''
"""An app."""
from support.injected import sleep

GAP_S = 0.02


def pause():
    """Before each token."""
    count = 1
    sleep(GAP_S)


def chat():
    for token in range(8):
        pause()  # The model.
        yield token


def search():
    sleep(0.1)


def unused():
    return 1
'''
TESTS = """
    import app

    def test_chat(llmperf):
        llmperf.measure(app.chat)
        assert "broken".upper() not in os.environ

    def test_search(llmperf):
        llmperf.measure(app.search)
"""


def edit(project, name, old, new):
    text = (project.path / name).read_text()
    assert old in text
    (project.path / name).write_text(text.replace(old, new))


def changed(project, *args, **variables):
    project.result = project.pytest("--llmperf-changed", "--llmperf-json=run.json", *args, **variables)
    return {each["id"].partition("::test_")[2]: each["verdict"] for each in project.entries}


def record(project, tests=TESTS, app=APP, **files):
    for name, text in {"app": app, **files}.items():
        (project.path / f"{name}.py").write_text(textwrap.dedent(text))
    project.write(tests)
    (project.path / "support").mkdir()
    for each in (support, injected):
        shutil.copy(each.__file__, project.path / "support")
    project.commit()
    assert project.update().ret == 0
    project.commit()


@pytest.fixture
def recorded(project):
    record(project)
    return project


def test_docs_comments_and_code_that_never_ran_start_no_worker(recorded):
    recorded.git("clean", "-xfd")
    (recorded.path / "README.md").write_text("Words.")
    edit(recorded, "app.py", "# The model.", "# It thinks.")
    edit(recorded, "app.py", "Before each token.", "More words.\n\n    And more.")
    edit(recorded, "app.py", "return 1", "return 2\n\n\ndef also_unused():\n    pass")
    verdicts = changed(recorded, "--llmperf-strict", "--junitxml=junit.log", GITHUB_ACTIONS="true")
    assert (verdicts, recorded.workers) == ({"chat": "unaffected", "search": "unaffected"}, 0)
    assert recorded.result.ret == 0
    assert recorded.result.parseoutcomes() == {"unaffected": 2}
    recorded.result.stdout.no_fnmatch_line("::*")
    assert (recorded.path / "junit.log").read_text().count("<skipped") == 2
    assert recorded.llmperf("report", "run.json", "--html=a.log", "--markdown=b.log", "--comment=c.log").ret == 0
    assert "2 measurements could not be affected" in (recorded.path / "b.log").read_text()
    assert not (recorded.path / "c.log").read_text()


def test_only_the_test_that_runs_a_function_is_measured_and_its_pass_is_kept(recorded):
    edit(recorded, "app.py", "count = 1", "count = 2")
    assert changed(recorded) == {"chat": "pass", "search": "unaffected"}
    assert changed(recorded) == {"chat": "unaffected", "search": "unaffected"}
    assert recorded.entries[0]["reason"] == "as_last_pass"
    assert changed(recorded, "--llmperf-tolerance=1%")["chat"] == "pass"


def test_a_file_that_reads_docstrings_counts_by_them_and_by_function(project):
    record(project, app=APP + "\n\nPROMPT = pause.__doc__\n")
    edit(project, "app.py", "return 1", "return 2")
    assert set(changed(project).values()) == {"unaffected"}
    edit(project, "app.py", "Before each token.", "A longer prompt.")
    assert set(changed(project).values()) == {"pass"}


@pytest.mark.slow
def test_a_red_test_stays_red_and_the_annotation_is_on_the_changed_line(project):
    record(project, app=APP.replace("count = 1", "import other"), other="def idle():\n    pass\n")
    edit(project, "app.py", "    sleep(GAP_S)", "    sleep(GAP_S)\n    import time; time.sleep(0.002); sleep(GAP_S)")
    edit(project, "other.py", "pass", "return 1")
    for _ in range(2):
        assert changed(project, GITHUB_ACTIONS="true", GITHUB_WORKSPACE=project.path)["chat"] == "regressed"
        project.commit()
    project.result.stdout.fnmatch_lines(["::error file=app.py,line=12,title=llmperf regressed*"])
    assert project.entries[-1]["code"]["files"] == ["app.py"]


def test_a_test_that_was_red_for_a_cause_that_no_record_holds_is_measured_again(recorded):
    assert recorded.check("-k", "chat", BROKEN=1).ret == 1
    assert changed(recorded) == {"chat": "pass", "search": "unaffected"}


@pytest.mark.slow
@pytest.mark.parametrize("doubt", ["a variable", "another machine", "no record"])
def test_in_doubt_it_measures(recorded, doubt):
    recorded.git("clean", "-xfd")
    if doubt == "no record":
        for path, baseline in recorded.baselines().items():
            del baseline["source"]["footprint"]
            path.write_text(json.dumps(baseline))
    flags = ["--llmperf-machine=other"] * (doubt == "another machine")
    verdicts = changed(recorded, *flags, **({"OMP_NUM_THREADS": 7} if doubt == "a variable" else {}))
    assert len(verdicts) == 2
    assert "unaffected" not in verdicts.values()


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "thread = threading.Thread(target=work); thread.start(); thread.join()",
        "subprocess.run([sys.executable, '-c', 'import app; app.work()'], check=True)",
        "child = multiprocessing.get_context('fork').Process(target=work); child.start(); child.join()",
        "exec(inspect.getsource(work) + 'work()', {})",
        "globals()['wo' + 'rk']()",
    ],
    ids=["thread", "child", "fork", "source", "computed name"],
)
def test_a_function_counts_however_it_runs(project, body):
    app = "import inspect, multiprocessing, subprocess, sys, threading\n"
    app += f"def work():\n    return 1\ndef start():\n    {body}\n"
    record(project, "import app\ndef test_chat(llmperf):\n    app.start()\n    llmperf.measure(stream)", app)
    assert changed(project) == {"chat": "unaffected"}
    edit(project, "app.py", "return 1", "return 2")
    assert changed(project) == {"chat": "pass"}


def test_work_that_an_earlier_test_has_cached_counts_for_the_later_one(project):
    app = "import functools\n@functools.cache\ndef table():\n    return size()\ndef size():\n    return 1\n"
    tests = "".join(f"def test_{each}(llmperf):\n    app.table()\n    llmperf.measure(stream)\n" for each in "ab")
    record(project, f"import app\n{tests}", app)
    edit(project, "app.py", "return 1", "return 2")
    assert changed(project) == {"a": "pass", "b": "pass"}


def test_under_xdist_too(recorded):
    edit(recorded, "app.py", "count = 1", "count = 2")
    assert changed(recorded, "-pxdist.plugin", "-n2") == {"chat": "pass", "search": "unaffected"}
