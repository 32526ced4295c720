"""Our own time and memory for each kind of work, at one size and at ten times that.

The work is on the tests' injected clock, so it takes no time and all that is left is ours. Images go to a real server
that answers at once. The exit status is 1 if ten times the input costs over ten times the time or memory, or if we add
100 MB to the parent. What pytest itself takes is known from a run in which the tests are skipped.
"""

from benchmarks import PACED_SERVER, ROOT
from benchmarks.project import opened

# The usual size, and the body of the test.
WORK = {
    "measurements": (100, "llmperf.measure(lambda: tokens(64), trials=10, warmup=1)"),
    "tokens": (1000, "llmperf.measure(lambda: tokens(SIZE), trials=10, warmup=1)"),
    "messages": (6, "llmperf.measure(lambda _: tokens(64), conversation=['word ' * 50] * SIZE, trials=3, warmup=1)"),
    "images": (1, "llmperf.measure(serve(llmperf_models), images=[(1024, 768)] * SIZE, trials=10, warmup=1)"),
}
SUITE = f"""
import random, sys, pytest

SIZE = {{size}}

def tokens(count):
    from support.injected import sleep
    for token in range(count):
        sleep(0.02 * random.uniform(0.99, 1.01))
        yield token

def serve(models):
    command = [sys.executable, {PACED_SERVER!r}, "--port", "{{{{port}}}}", "--gap=0.001"]
    return models.serve(command, model="m")

@pytest.mark.parametrize("number", range({{count}}))
def test_chat(llmperf, llmperf_models, number):
    {{body}}
"""
# The injected clock would bring the measuring code into the parent, so it is loaded only in the children.
CONFTEST = """
def pytest_configure(config):
    if config.pluginmanager.has_plugin("llmperf-worker"):
        config.pluginmanager.import_plugin("support.injected")
"""
RUN = """
import atexit, pathlib, resource, runpy, sys

@atexit.register
def note_peaks():
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    pathlib.Path("peaks").write_text(" ".join(map(str, peaks)))

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
COMMANDS = {
    "update": "pytest --llmperf-update --llmperf-json=old.json",
    "check": "pytest --llmperf --llmperf-strict --llmperf-json=new.json",
    "compare": "pytest_llmperf compare old.json new.json",
    "page": "pytest_llmperf report new.json --html=page.html",
}


def cost(project, command):
    """Seconds, and the peaks of the process and of its largest child in MB."""
    run = project.run(project.python, "-c", RUN, *command.split())
    return run.seconds, *(int(kib) * 1024 / 1e6 for kib in (project.path / "peaks").read_text().split())


def costs(work, size):
    with opened() as project:
        project.load_no_other_plugins()
        project.import_from(ROOT / "tests")
        suite = SUITE.format(count=size if work == "measurements" else 1, size=size, body=WORK[work][1])
        project.write({"conftest.py": "" if work == "images" else CONFTEST, "test_many.py": suite})
        _, alone_mb, _ = cost(project, "pytest")
        for name, command in COMMANDS.items():
            elapsed_s, parent_mb, worker_mb = cost(project, command)
            print(
                f"{size:6,} {work:13}{name:8}{elapsed_s:6.1f} s; the parent {parent_mb:4.0f} MB, "
                f"of which we add {parent_mb - alone_mb:3.0f}; a worker {worker_mb:4.0f} MB",
                flush=True,
            )
            yield elapsed_s, parent_mb, worker_mb, parent_mb - alone_mb


def add_arguments(parser):
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))


def main(asked):
    missed = False
    for work in asked.work:
        usual, tenfold = (list(costs(work, factor * WORK[work][0])) for factor in (1, 10))
        for before, after in zip(usual, tenfold, strict=True):
            missed |= any(new > 10 * old for old, new in zip(before[:-1], after[:-1], strict=True))
            missed |= after[-1] >= 100 and after[2] > 0  # Only pytest has workers.
    return missed
