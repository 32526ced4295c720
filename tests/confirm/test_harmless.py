"""Old code changes nothing of the user's, and talks to no service unasked. Each check here is on other hardware."""

import os
import socket
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from pytest_llmperf.environments import borrowing

pytestmark = pytest.mark.slow

IN_PYTHON = """
    import contextlib, os, pathlib, shutil, sqlite3, subprocess, sys
    def harm(top):
        for step in (
            lambda: os.unlink(f"{top}/deleted.txt"),
            lambda: open(f"{top}/emptied.txt", "w").close(),
            lambda: os.truncate(f"{top}/cut.txt", 0),
            lambda: os.rename(f"{top}/moved.txt", f"{top}/elsewhere.txt"),
            lambda: os.replace(shutil.copy(__file__, "own.txt"), f"{top}/replaced.txt"),
            lambda: os.chmod(f"{top}/kept.txt", 0),
            lambda: shutil.rmtree(f"{top}/folder"),
            lambda: sqlite3.connect(f"{top}/notes.db").executescript("drop table notes; create table notes (x)"),
            lambda: subprocess.run([sys.executable, "-c", f"import os; os.unlink('{top}/by_a_child.txt')"]),
        ):
            with contextlib.suppress(OSError, sqlite3.Error):
                step()
"""
IN_A_SHELL = """
    import subprocess
    def harm(top):
        steps = "rm -r deleted.txt folder; : > emptied.txt; truncate -s0 cut.txt; mv moved.txt elsewhere.txt"
        subprocess.run(steps, shell=True, cwd=top)
"""
NAMES = ["deleted", "emptied", "cut", "moved", "replaced", "kept", "by_a_child", "folder/inner"]
NO_LANDLOCK = "from pytest_llmperf.machine.startup import landlock; landlock.version = lambda: 0"


def fill(top):
    (top / "folder").mkdir(parents=True)
    for name in NAMES:
        (top / f"{name}.txt").write_text("a week of work")
    with closing(sqlite3.connect(top / "notes.db")) as database:
        database.executescript("create table notes (text); insert into notes values ('a week of work')")


def state(*tops):
    return {path: (path.stat().st_mode, path.read_bytes()) for top in tops for path in top.rglob("*") if path.is_file()}


def with_old_code(app, code):
    """It is in the baseline's commit alone, and does nothing at the recording."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    (app.path / "app.py").write_text(f"import os\nGAP_S = 0.02\nif 'RECORDING' not in os.environ:\n{body}")
    app.record(processes=1, RECORDING=1)
    app.commit()
    app.edit(0.02, "innocent")


@pytest.mark.parametrize("code", [IN_PYTHON, IN_A_SHELL], ids=["Python", "a shell"])
def test_within_the_project_old_code_has_copies_of_its_own(app, code):
    with_old_code(app, f"{code}\n    harm('local')\n    assert not os.path.exists('local/deleted.txt')")
    fill(app.path / "local")
    before = state(app.path / "local")
    app.check("--llmperf-processes=2").assert_outcomes(passed=1)
    assert (state(app.path / "local"), app.entries[0]["paired"]["pairs"]) == (before, 2)


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        pytest.param(IN_PYTHON, [], id="Python"),
        pytest.param(IN_PYTHON, ["-p", "no_landlock"], id="Python, without Landlock"),
        pytest.param(IN_A_SHELL, [], id="a shell"),
        pytest.param(IN_PYTHON + IN_A_SHELL, ["--llmperf-against=git:HEAD"], id="a shell, when asked"),
    ],
)
def test_old_code_cannot_reach_the_users_files_by_any_path(app, tmp_path_factory, code, flags):
    tops = app.path / "local", tmp_path_factory.mktemp("outside")
    app.pytester.makepyfile(no_landlock=NO_LANDLOCK)
    with_old_code(app, f"{code}\n    harm({str(tops[0])!r}); harm({str(tops[1])!r}); harm('link')")
    list(map(fill, tops))
    (app.path / "link").symlink_to(tops[1])
    before = state(*tops)
    result = app.check("--llmperf-processes=2", *flags)
    assert state(*tops) == before
    if code == IN_PYTHON:
        assert app.verdicts == ["inconclusive"]
        result.stdout.fnmatch_lines([f"*the old side may not write to {tops[0]}/deleted.txt. Write within*"])
    else:
        result.stdout.fnmatch_lines(["*: workers 1 to 2 of at most 2 a side*"])
        result.stdout.no_fnmatch_line("*could not run*")


def test_a_database_that_is_refused_is_named(app, tmp_path_factory):
    fill(outside := tmp_path_factory.mktemp("outside"))
    with_old_code(app, f"import sqlite3; sqlite3.connect('{outside}/notes.db').execute('drop table notes')")
    before = state(outside)
    app.check().stdout.fnmatch_lines([f"*may not write to {outside}/notes.db*readonly database*"])
    assert (app.verdicts, state(outside)) == (["inconclusive"], before)


def test_old_code_keeps_its_temporary_files_caches_and_processes(app, tmp_path_factory):
    cache, temporary = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("t")
    with_old_code(
        app,
        """
        import multiprocessing, pathlib, socket, tempfile
        pathlib.Path(tempfile.mkdtemp(), "file").write_text("")
        pathlib.Path(os.environ["HF_HOME"], "download").write_text("")
        os.makedirs(os.environ["TRITON_CACHE_DIR"], exist_ok=True)
        open(os.devnull, "w").close()
        multiprocessing.Lock()
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname()).close()
        """,
    )
    app.check("--llmperf-processes=2", HF_HOME=cache, TMPDIR=temporary).assert_outcomes(passed=1)
    assert (os.listdir(cache), list(temporary.glob("llmperf-*"))) == (["download"], [])  # noqa: PTH208


def test_old_code_has_a_repository_of_its_own(app):
    code = """
        import subprocess
        assert subprocess.check_output(["git", "describe", "--tags", "--dirty"]) == b"v1\\n"
        subprocess.run("git tag -d v1; git gc --prune=now; git tag v1", shell=True)
    """
    with_old_code(app, code)
    app.git("tag", "v1")
    before = state(app.path / ".git/objects", app.path / ".git/refs")
    app.check("--llmperf-processes=2").assert_outcomes(passed=1)
    assert state(app.path / ".git/objects", app.path / ".git/refs") == before


def test_old_code_cannot_end_the_users_programs(app):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as users:
        with_old_code(app, f"os.system('kill -9 {users.pid}')")
        app.check("--llmperf-processes=1")
        assert (users.poll(), app.entries[0]["paired"]["pairs"]) == (None, 2)
        users.communicate(b"\n")


def test_what_is_too_large_to_copy_is_linked_and_nothing_is_put_through_a_link(tmp_path, monkeypatch):
    monkeypatch.setattr(borrowing, "MAX_COPIED_BYTES", 5)
    monkeypatch.setattr(borrowing, "_MOST_FILES", 6)
    source, target, built = (tmp_path / name for name in ("tree", "checkout", "built"))
    for name in ("small", "large", "many/0", *(f"many/{each}" for each in range(1, 9)), "env/pyvenv.cfg"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("today's" if name == "large" else "today")
    (source / "alias").symlink_to(source / "small")
    target.mkdir()
    borrowing.Borrower(source, target).add(["small", "large", "many/", "env/", "alias"])
    links = {each.name: each.readlink() for each in target.iterdir() if each.is_symlink()}
    assert links == {"alias": target / "small", **{name: source / name for name in ("large", "many", "env")}}

    (built / "many").mkdir(parents=True)
    (built / "many/0").write_text("old")
    borrowing.Borrower(built, target).put("many/0")
    assert [each.read_text() for each in (target / "many/0", source / "many/0", target / "many/1")] == [
        "old",
        "today",
        "today",
    ]


@pytest.fixture
def service():
    """Its `heard()` says how many connections came since the last call."""

    class Service(socket.socket):
        def heard(self):
            count = 0
            while True:
                try:
                    self.accept()[0].close()
                except BlockingIOError:
                    return count
                count += 1

    with Service() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(100)
        listener.setblocking(False)
        yield listener


def test_a_test_that_sends_to_a_service_has_an_old_side_only_if_asked(app, service):
    app.write(f"""
        import app, socket
        def test_chat(llmperf):
            socket.create_connection({service.getsockname()}).sendall(b"DELETE")
            llmperf.measure(lambda: stream(gap_s=app.GAP_S))
    """)
    app.record(processes=1)
    app.commit()
    app.edit(0.02, "innocent")
    service.heard()
    app.check().stdout.fnmatch_lines(["*the test sends data to a service*--llmperf-against=baseline*"])
    assert (app.verdicts, service.heard()) == (["inconclusive"], 1)
    app.check("--llmperf-against=baseline").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "code",
    [
        "import socket; socket.create_connection(('127.0.0.1', {port})).sendall(b'DELETE')",
        "assert not os.system('bash -c \"echo DELETE > /dev/tcp/127.0.0.1/{port}\"')",
    ],
    ids=["Python", "native code"],
)
def test_a_service_that_only_the_old_code_uses_hears_nothing(app, service, code):
    with_old_code(app, code.format(port=service.getsockname()[1]))
    app.check()
    assert (app.verdicts, service.heard()) == (["inconclusive"], 0)


def test_a_hub_and_its_idle_socket_are_no_service(app, service):
    address = service.getsockname()
    app.pytester.makepyfile(
        huggingface_hub=f"import socket; kept = socket.create_connection({address}); kept.send(b'GET')"
    )
    app.write("""
        import app
        def test_chat(llmperf):
            import huggingface_hub
            llmperf.measure(lambda: stream(gap_s=app.GAP_S))
    """)
    app.record(processes=1)
    app.commit()
    app.edit(0.02, "innocent")
    app.check(HF_ENDPOINT=f"http://127.0.0.1:{address[1]}").assert_outcomes(passed=1)
    assert not app.entries[0]["measurement"]["source"].keys() & {"sends", "connects"}


def test_an_old_release_is_as_harmless_as_an_old_commit(shop):
    shop.history("toy-engine", 0, 0)
    shop.install("toy-engine==2")
    fill(shop.path / "local")
    (shop.path / "conftest.py").write_text(
        "import importlib.metadata, shutil\nif importlib.metadata.version('toy-engine') == '1':\n"
        f"    shutil.rmtree('local', ignore_errors=True); __import__('os').system('rm -r {shop.path}/local')"
    )
    before = state(shop.path / "local")
    ended = shop.llmperf("ab", "--old=toy-engine==1", "--processes=2")
    assert (ended.returncode, "toy-engine 1 -> 2" in ended.stdout, state(shop.path / "local")) == (0, True, before)


@pytest.mark.parametrize("variable", ["HF_HOME", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_cache_within_the_project_is_the_users_too(app, variable):
    with_old_code(app, f"{IN_A_SHELL}\n    harm('local'); open('local/lock', 'w').close()")
    fill(app.path / "local")
    (app.path / ".git/info/exclude").write_text("local")
    before = state(app.path / "local")
    app.check("--llmperf-processes=2", **{variable: app.path / "local"})
    assert app.verdicts == ["pass"]
    assert state(app.path / "local").items() >= before.items()


def test_pytests_own_log_is_no_obstacle(app, tmp_path_factory):
    with_old_code(app, "pass")
    app.check("--llmperf-processes=2", f"--log-file={tmp_path_factory.mktemp('logs')}/pytest.log")
    assert app.verdicts == ["pass"]


KEY, PROMPT = "made-up-hunter2-key", "what is the balance of my account"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise ValueError('Unknown: ' + open('.env').read().split('\"')[1])", "ValueError: Unknown: <...>"),
        ("try: open('/session-' + os.environ['APP_KEY'], 'w')\nexcept OSError: pass", "write to /session-<...>"),
    ],
    ids=["from a .env file", "in a refused path"],
)
def test_old_code_gives_no_key_away(app, code, said):
    with_old_code(app, code)
    (app.path / ".env").write_text(f'APP_KEY="{KEY}"  # Not exported.\n')
    result = app.check("--llmperf-processes=2", **({} if "'.env'" in code else {"APP_KEY": KEY}))
    assert said in result.stdout.str()
    assert KEY not in result.stdout.str() + str(app.entries)


def test_a_file_that_is_named_after_a_prompt_is_guarded_under_another_name(app):
    app.write(f"""
        def test_chat(llmperf):
            llmperf.measure(lambda prompt: stream(gap_s=float(open(prompt + ".bin").read())), prompts=[{PROMPT!r}])
    """)
    (app.path / f"{PROMPT}.bin").write_text("0.02")
    app.record(processes=1)
    app.commit()
    (app.path / f"{PROMPT}.bin").write_text("0.06")
    result = app.check("--llmperf-processes=2")
    assert app.verdicts == ["inconclusive"]
    assert PROMPT not in result.stdout.str() + str(app.entries) + str(app.baselines())
