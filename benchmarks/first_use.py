"""From an empty project to a committed baseline and a workflow: `llmperf init`, and the two commands that it names.

python benchmarks/first_use.py [MODEL]

It installs this checkout's last commit from a wheel and from a git URL, with pip and with uv. Each environment sees the
running interpreter's packages through a .pth file, so that torch is not installed four times. It needs actionlint.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import product
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
AUTHOR = {"NAME": "First use", "EMAIL": "first-use@example.invalid"}


def run(command, folder, environment=None):
    """Its output and its seconds. Text is a command for the shell."""
    start = time.perf_counter()
    done = subprocess.run(
        command, shell=isinstance(command, str), cwd=folder, env=environment, input="", capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout, time.perf_counter() - start


def install(installer, source, project):
    """Only the plugin is new there, so the seconds leave its dependencies out."""
    venv = project / ".venv"
    run([sys.executable, "-m", "venv", "--without-pip", venv], project)
    pip = [sys.executable, "-m", "pip", f"--python={venv}", "install"]
    command = pip if installer == "pip" else [find_uv_bin(), "pip", "install", f"--python={venv}"]
    _, seconds = run([*command, "--no-deps", source], project)
    sites = [path for path in sys.path if Path(path).name == "site-packages"]
    Path(sysconfig.get_path("purelib", vars={"base": venv}), "engine.pth").write_text("\n".join(sites))
    return venv / "bin", seconds


def walk(installer, source, project):
    programs, install_s = install(installer, source, project)
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    environment |= {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in AUTHOR.items()}
    said, init_s = run([programs / "llmperf", "init", *sys.argv[1:]], project, environment)
    record_s, commit_s = (run(command, project, environment)[1] for command in said.splitlines()[-2:])

    committed = run(["git", "ls-tree", "-r", "--name-only", "HEAD"], project)[0]
    assert all(name in committed for name in ("test_llmperf-test_speed", ".github/workflows/llmperf.yml")), committed
    assert "in its place" not in " ".join(said.split()), said
    assert ("uv pip install" in (project / ".github/workflows/llmperf.yml").read_text()) == (installer == "uv")
    run(["actionlint"], project)
    return install_s, init_s, record_s, commit_s, init_s + record_s + commit_s


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    run(["git", "clone", ROOT, "clone"], folder)
    run([find_uv_bin(), "build", "--wheel", f"--python={sys.executable}", f"--out-dir={folder}"], folder / "clone")
    sources = {"wheel": next(folder.glob("*.whl")), "git URL": f"git+{(folder / 'clone').as_uri()}"}
    print(f"{'seconds':<14}", *(f"{title:>9}" for title in ("install", "init", "record", "commit", "the three")))
    for (kind, source), installer in product(sources.items(), ("pip", "uv")):
        times_s = walk(installer, source, Path(tempfile.mkdtemp(dir=folder)))
        print(f"{f'{kind}, {installer}':<14}", *(f"{each:9.1f}" for each in times_s), flush=True)
