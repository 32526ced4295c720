"""What a measuring process notes of the project. An audit hook cannot be removed, so each test has a process."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from pytest_llmperf.machine import source

SCRIPT = """
import os, subprocess, sys
from pathlib import Path
import msgspec
from pytest_llmperf.machine.inputs import connections, record, watching
root = Path.cwd()
watch = watching.Watch(root, os.environ, whole_tree=True)
began = connections.now(watch)
{code}
found = record.of(watch, root / "baselines", None, 0)
found = msgspec.structs.replace(found, sends=connections.any_since(watch, began))
print(msgspec.json.encode(found).decode())
"""


@pytest.fixture
def root(tmp_path):
    """pytest's rootdir, one folder down in a work tree."""
    (tmp_path / "tree/.git").mkdir(parents=True)
    (tmp_path / "tree/app").mkdir()
    return tmp_path / "tree/app"


def write(root, *names, text="\n"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        os.utime(root / name, (0, 0))


def noted(root, code="", key="files", **more):
    script = SCRIPT.format(code=textwrap.dedent(code))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root, env=variables | more)).get(
        key, {}
    )


def test_what_was_imported_or_read_is_noted_with_or_without_bytecode(root):
    write(root, "model.py", "by_path.py", "unused.py", "data/prompts.txt", "../common/lib.py", "../../outside.txt")
    code = """
        import importlib.util
        sys.path.append(str(root / "../common"))
        import model, lib
        spec = importlib.util.spec_from_file_location("by_path", root / "by_path.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        open("../../outside.txt").close()
        os.chdir("data")
        os.close(os.open(b"prompts.txt", os.O_RDONLY))
    """

    names = ["../common/lib.py", "by_path.py", "data/prompts.txt", "model.py"]
    assert noted(root, code) == noted(root, code) == {name: source.digest(root / name) for name in names}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_that_native_code_mapped_is_noted(root):
    shutil.copy(np.random.mtrand.__file__, root / "my kernel.so")
    assert list(noted(root, "import ctypes; kept = ctypes.CDLL('./my kernel.so')")) == ["my kernel.so"]


def test_a_link_keeps_its_name_in_the_project(root, tmp_path):
    write(tmp_path, "disk/config.json")
    write(root, "prompts.txt")
    (root / "models").symlink_to(tmp_path / "disk")
    (tmp_path / "alias").symlink_to(root)
    code = f"open('models/config.json'); open({str(tmp_path / 'alias/prompts.txt')!r})"
    assert list(noted(root, code)) == ["models/config.json", "prompts.txt"]


def test_what_is_no_input_of_the_project_is_left_out(root):
    others = [
        ".git/HEAD",
        ".ruff_cache/x",
        "secrets.toml",
        "server.pem",
        ".llmperf/run.json",
        "env/pyvenv.cfg",
        "env/bin/x",
        "lib/site-packages/x.py",
        "a.egg-info/x",
    ]
    others += ["baselines/x.json", "log.txt", "saved.txt"]
    write(root, "kept.txt", *others)
    code = f"""
        for name in {["kept.txt", *others]}:
            open(name).close()
        print(file=open("log.txt", "a"), flush=True)
        open("partial", "w").close()
        os.replace("partial", "saved.txt")
        os.mkfifo("pipe")
        os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        open(os.dup(0)).close()
        os.open("env", os.O_RDONLY)
    """
    assert list(noted(root, code)) == ["kept.txt"]


def test_dot_files_and_what_any_child_reads_or_runs_are_noted(root):
    write(root, ".settings", "by_cat.txt", "by_python.py", "by_isolated.txt", "unread.txt")
    write(root, "bin/tool", text="#!/bin/sh\n")
    (root / "bin/tool").chmod(0o755)
    code = """
        open(".settings").close()
        os.system("cat by_c*; bin/to*; echo > by_shell.txt; cat by_shell.txt")
        subprocess.run([sys.executable, "-c", "import by_python"])
        subprocess.run([sys.executable, "-I", "-c", "open('by_isolated.txt')"])
        with watch.waiting():
            os.system("cat unr* > /dev/null")
    """
    assert list(noted(root, code)) == [".settings", "bin/tool", "by_cat.txt", "by_isolated.txt", "by_python.py"]
    assert noted(root, code, "programs") == ["bin/tool"]


@pytest.mark.parametrize(
    ("how", "is_followed"), [("", True), (", env={}", False), (", env={**os.environ, 'PYTHONPATH': 'src'}", False)]
)
def test_the_packages_of_a_child_are_noted_or_known_to_be_unseen(root, how, is_followed):
    code = f"subprocess.run([sys.executable, '-c', 'import iniconfig']{how}, check=True)"
    assert ("iniconfig" in noted(root, code, "used"), not noted(root, code, "unseen_imports")) == (is_followed,) * 2


@pytest.mark.parametrize("command", ["env PYTHONPATH=src {python}", "{python} -I", "./start.sh"])
def test_a_python_that_a_command_keeps_us_from_following_is_known_to_be_unseen(root, command):
    write(root, "start.sh", text=f"#!/bin/sh\nPYTHONPATH=src {sys.executable} -c pass")
    (root / "start.sh").chmod(0o755)
    words = [*command.format(python=sys.executable).split(), "-c", "pass"]
    for code in (f"subprocess.run({words})", f"os.system({' '.join(words)!r})"):
        assert noted(root, code, "unseen_imports") is True
    assert not noted(root, "subprocess.run(['grep', '-i', 'a', os.devnull], env={})", "unseen_imports")


def test_a_child_keeps_its_path_and_its_own_sitecustomize_and_is_not_followed_on_the_clock(root, tmp_path):
    write(tmp_path, "lib/sitecustomize.py", text="OWN = True")
    code = """
        script = "import sitecustomize, sys; assert sitecustomize.OWN; print(sys.path, 'llmperf_audit' in sys.modules)"
        def child(variables=None):
            return subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).rsplit(None, 1)
        kept, followed = dict(os.environ), child()
        with watch.timing():
            assert child() == child(kept) == [followed[0], "False"], followed
        assert child() == followed and followed[1] == "True"
    """
    assert noted(root, code, PYTHONPATH=os.pathsep.join([str(tmp_path / "lib"), *filter(None, sys.path)])) == {}


def test_variables_are_those_that_its_files_name_and_the_engines_know_and_never_a_secret(root):
    write(root, "app.py", text='NAMES = "APP_MODE", "MY_API_KEY", "DATABASE", "CONF_", "UNSET", "HOME"')
    names = "APP_MODE", "MY_API_KEY", "CONF_SIZE", "CONF_PASSWORD", "UNNAMED", "GGML_THREADS"
    variables = dict.fromkeys(names, "value") | {"DATABASE": "postgres://me:value@host/db", "OMP_NUM_THREADS": "1"}
    found = noted(root, "import app", "variables", **variables)
    assert found.keys() & {*variables, "HOME", "UNSET"} == {"APP_MODE", "CONF_SIZE", "GGML_THREADS", "OMP_NUM_THREADS"}
    assert "value" not in found.values()


def test_the_keys_in_a_dotenv_file_have_no_part_in_its_digest(tmp_path):
    def digest(text):
        (tmp_path / ".env").write_text(text)
        return source.digest(tmp_path / ".env")

    assert digest("BATCH=1\nexport HF_TOKEN=a\n") == digest("# Mine\nHF_TOKEN=b\nBATCH=1") != digest("BATCH=2")
    assert digest("OPENAI_API_KEY=a\n") is None


@pytest.mark.parametrize(
    ("code", "sends"),
    [
        ("connect(ADDRESS).close()", True),
        ("subprocess.run([sys.executable, '-c', f'import socket; socket.create_connection({ADDRESS})'])", True),
        ("kept = connect(ADDRESS); time.sleep(0.05); began = connections.now(watch)", False),
        (
            "kept = connect(ADDRESS); began = connections.now(watch); time.sleep(0.02); kept.send(b'x')",
            True,
        ),
        ("own = socket.create_server(('127.0.0.1', 0)); kept = connect(own.getsockname())", False),
    ],
    ids=["itself", "a child", "an idle socket", "a kept socket", "its own server"],
)
def test_only_traffic_with_a_service_outside_its_processes_counts(root, code, sends):
    with socket.create_server(("127.0.0.1", 0)) as service:
        start = f"import socket, time; connect, ADDRESS = socket.create_connection, {service.getsockname()}"
        assert bool(noted(root, f"{start}; {code}", "sends")) == sends


def test_past_the_limit_code_is_kept(root):
    write(root, "a.txt", "b.txt", "z.py")
    assert list(noted(root, "record.MAX_SOURCE_FILES = 2; open('a.txt'); open('b.txt'); import z")) == ["a.txt", "z.py"]


def test_a_digest_follows_the_text_and_not_its_line_ends(tmp_path):
    for name, content in {"unix": b"a\nb\n", "windows": b"a\r\nb\r\n", "edited": b"a\nc\n"}.items():
        (tmp_path / name).write_bytes(content)
    assert source.digest(tmp_path / "unix") == source.digest(tmp_path / "windows") != source.digest(tmp_path / "edited")
    assert source.digest(tmp_path / "missing") is source.digest(tmp_path) is None


def test_a_model_counts_by_its_size_and_samples(tmp_path):
    digests = set()
    for size, last in [(2**30, b"a"), (2**30, b"b"), (2**30 + 1, b"b")]:
        with (tmp_path / "model").open("wb") as file:
            file.seek(size - 1)
            file.write(last)
        digests.add(source.digest(tmp_path / "model"))
    assert len(digests) == 3


def test_origins_hold_no_credentials_and_no_path_of_this_machine(root, tmp_path):
    git = {"vcs_info": {"vcs": "git", "commit_id": "c0ffee", "requested_revision": "main"}}
    cases = [
        ("https://me:s3cret@host.invalid/a.git", git, "git+https://host.invalid/a.git@c0ffee"),
        ("https://git@s3cret@host.invalid/a", git, "git+https://host.invalid/a@c0ffee"),
        ("ssh://git@h.invalid/a", git | {"subdirectory": "b"}, "git+ssh://git@h.invalid/a@c0ffee#subdirectory=b"),
        ("https://s3cret@host.invalid/a.whl?signature=s3cret#s3cret", {}, "https://host.invalid/a.whl"),
        (root.as_uri(), {"dir_info": {"editable": True}}, "."),
        ((root / "my wheels/a.whl").as_uri(), {}, "./my wheels/a.whl"),
        ((root.parent / "lib").as_uri(), {"dir_info": {}}, "../lib"),
        ((tmp_path / "s3cret/a.whl").as_uri(), {}, "a.whl"),
        ((tmp_path / "s3cret/fork").as_uri(), git, "git+fork@c0ffee"),
        (7, {}, None),
    ]
    for number, (url, more, _) in enumerate(cases):
        write(tmp_path, f"site/toy{number}-1.dist-info/METADATA", text=f"Name: toy{number}\nVersion: 1\n")
        write(tmp_path, f"site/toy{number}-1.dist-info/direct_url.json", text=json.dumps({"url": url, **more}))
    write(root, "src/developed.egg-info/PKG-INFO", text="Name: developed\nVersion: 1\n")

    origins = noted(root, f"sys.path += ['src', {str(tmp_path / 'site')!r}]", key="origins")

    assert [origins.get(f"toy{number}") for number in range(len(cases))] == [address for *_, address in cases]
    assert origins["developed"] == "./src"
    assert "pytest" not in origins
