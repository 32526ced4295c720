"""Simulated hosts: each has a copy of the project, and is reached by execnet's local transport.

A sample project loads this as a plugin.
"""

import json
import shutil
from pathlib import Path


def use(project, addopts=""):
    project.configure(addopts=f"-p xdist -p support.hosts {addopts}")


def folder(project, name):
    return Path(f"{project.path}-hosts", name, "app")


def copy(project, name):
    shutil.rmtree(folder(project, name), ignore_errors=True)
    left_out = shutil.ignore_patterns("baselines", ".llmperf", "__pycache__", "basetemp", "locks", "*.log")
    return shutil.copytree(project.path, folder(project, name), ignore=left_out)


def tx(project, name, **variables):
    """The flag for a host with a fresh copy."""
    settings = [f"env:{key}={value}" for key, value in {"HOST_NAME": name, **variables}.items()]
    return "//".join([f"--tx=popen//id={name}", f"chdir={copy(project, name)}", *settings])


def measured(project, name):
    """The tests that ran there, once for each process."""
    log = folder(project, name) / "tests.log"
    return log.read_text().split() if log.exists() else []


def recorded(folder, *, variables=True):
    """A folder of baselines, less real times, the host's own name, and the footprint, which no other host makes."""
    found = {each.relative_to(folder): json.loads(each.read_text()) | {"work": None} for each in folder.glob("*/*")}
    for each in found.values():
        for figures in (each.get("summary", {}), *each.get("processes", ())):
            figures.pop("import_s", None)
            figures.pop("tests_before", None)  # It says when two times of imports are alike.
        each.get("source", {}).pop("footprint", None)
        each.get("source", {}).get("variables", {}).pop("HOST_NAME", None)
        if not variables:
            each.get("source", {}).pop("variables", None)
    return found


def pytest_runtest_call(item):
    with Path("tests.log").open("a") as log:
        print(item.name, file=log)
