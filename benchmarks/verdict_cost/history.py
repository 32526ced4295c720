"""What `--llmperf-changed` saves over the latest commits of a project.

It records the tests at an old commit of a copy of the clone. Then it checks each later commit twice, with and without
the flag, and each of the two keeps its own passes. The project's dependencies must be installed.
"""

import os
import shutil
from collections import Counter
from pathlib import Path

from benchmarks.project import opened

FLAGS = ("--llmperf-changed", "--llmperf")


def record(project, tests):
    project.write({"perf/test_speed.py": tests.read_text()})
    project.git("add", "perf")
    project.git("commit", "--message=Add speed tests")
    print(f"Recording took {project.pytest('perf', '--llmperf-update').seconds:.0f} s", flush=True)
    project.git("add", "baselines")
    project.git("commit", "--message=Record baselines")
    for flag in FLAGS:
        shutil.copytree(project.path / ".llmperf", project.folder / flag)
    shutil.rmtree(project.path / ".llmperf")


def check(project, flag):
    state = (project.folder / flag).rename(project.path / ".llmperf")
    run = project.pytest("perf", flag)
    state.rename(project.folder / flag)
    return run


def add_arguments(parser):
    parser.add_argument("clone", type=os.path.abspath)
    parser.add_argument("tests", type=Path, help="a file of speed tests for that project")
    parser.add_argument("--commits", type=int, default=30)


def main(asked):
    seconds, verdicts = Counter(), {flag: Counter() for flag in FLAGS}
    with opened() as project:
        project.git("clone", asked.clone, ".")
        project.import_from(source if (source := project.path / "src").is_dir() else project.path)
        history = project.git("rev-list", "--first-parent", "--reverse", f"-{asked.commits + 1}", "HEAD")
        first, *commits = history.output.split()
        project.git("checkout", first)
        record(project, asked.tests)
        for commit in commits:
            project.git("merge", "--no-edit", commit)
            collecting = project.run(project.python, "-m", "pytest", "perf", "--collect-only", exit_codes=(0, 2))
            cells = [commit[:8], f"collecting {collecting.seconds:.2f} s"]
            for flag in FLAGS:
                run = check(project, flag)
                seconds[flag] += run.seconds
                verdicts[flag].update(run.verdicts)
                cells.append(f"{flag} {run.seconds:.2f} s {run.verdicts}")
            print(*cells, sep=" | ", flush=True)
    for flag in FLAGS:
        print(f"{flag}: {seconds[flag]:.0f} s, {dict(verdicts[flag])}")
