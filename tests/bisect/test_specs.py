"""The words of a SPEC, and the files that they name."""

import json
import re
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from packaging.requirements import Requirement

from pytest_llmperf.environments import specs
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.records.errors import InputError

FREEZE = "toy-a==1.0\ntoy-b==2.0\n"
TABLES = '[[package]]\nname = "toy-a"\nversion = "1.0"\n\n[[package]]\nname = "toy-b"\nversion = "2.0"\n'
OWN_PROJECT = '[[package]]\nname = "app"\nversion = "0.1"\nsource = { editable = "." }\n'


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(tmp_path):
    def run(content, name="requirements.txt", indexes=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (listed,) = specs.parse([name], indexes or Indexes()).files
        return [str(each) for each in (*listed.requirements, *listed.constraints)]

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("requirements.txt", FREEZE.replace("\n", "\r\n").encode("utf-16")),
        ("requirements.txt", FREEZE.encode("utf-8-sig")),
        ("requirements.txt", "# Für CI\n\n toy-a == 1.0  # why\n-e .\ntoy-b==2.0".encode("cp1252")),
        ("requirements.txt", "toy-a==1.0 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11\n    # via b\ntoy-b==2.0"),
        ("uv.lock", f"version = 1\n{OWN_PROJECT}{TABLES}"),
        ("poetry.lock", TABLES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("pylock.toml", TABLES.replace("package", "packages")),
        ("Pipfile.lock", '{"default": {"toy-a": {"version": "==1.0"}}, "develop": {"toy-b": {"version": "==2.0"}}}'),
        ("list.json", json.dumps({"format": 1, "packages": {"python": "3.11.7", "toy-a": "1.0", "toy-b": "2.0"}})),
    ],
)
def test_files_as_tools_and_people_save_them(read, name, content):
    assert read(content, name) == FREEZE.split()


GIT = "toy-a @ git+https://host.invalid/a@c0ffee#subdirectory=pkg"
WHEEL = "toy_a-1-py3-none-any.whl"
ENTRY = '[[package]]\nname = "toy-a"\nversion = "1"\n'
PYLOCK = '[[packages]]\nname = "toy-a"\n'


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (ENTRY + 'source = { git = "URL/a?subdirectory=pkg&rev=v1#c0ffee" }', GIT),
        (ENTRY + 'source = { type = "git", url = "URL/a", resolved_reference = "c0ffee", subdirectory = "pkg" }', GIT),
        (ENTRY + 'git = "URL/a"\nref = "v1"\nrevision = "c0ffee"\nsubdirectory = "pkg"', GIT),
        (PYLOCK + 'vcs = { type = "git", url = "URL/a", commit-id = "c0ffee", subdirectory = "pkg" }', GIT),
        ('{"default": {"toy-a": {"git": "URL/a", "ref": "c0ffee", "subdirectory": "pkg"}}}', GIT),
        (
            ENTRY + 'source = { type = "git", url = "git@host.invalid:me/a", resolved_reference = "c0ffee" }',
            "toy-a @ git+ssh://git@host.invalid/me/a@c0ffee",
        ),
        (ENTRY + f'source = {{ path = "{WHEEL}" }}', f"toy-a @ HERE/{WHEEL}"),
        (ENTRY + f'source = {{ type = "file", url = "{WHEEL}" }}', f"toy-a @ HERE/{WHEEL}"),
        (ENTRY + 'source = { directory = "lib" }', "toy-a @ HERE/lib"),
        (ENTRY + 'source = { url = "URL/a.zip" }', "toy-a @ URL/a.zip"),
        (PYLOCK + 'archive = { url = "URL/a.zip" }', "toy-a @ URL/a.zip"),
        ('{"default": {"toy-a": {"file": "URL/a.zip"}}}', "toy-a @ URL/a.zip"),
        (f"./{WHEEL}[x] ; os_name != 'none' --hash=sha256:00", f"toy-a[x] @ HERE/{WHEEL} ; os_name != 'none'"),
        (f"HERE/{WHEEL}#sha256=00", f"toy-a @ HERE/{WHEEL}#sha256=00"),
        (f"URL/{WHEEL} ; os_name != 'none'", f"toy-a @ URL/{WHEEL} ; os_name != 'none'"),
        ("git+URL/a@v1#egg=toy-a", "toy-a @ git+URL/a@v1#egg=toy-a"),
        ("-e git+URL/a@v1#egg=toy-a", "toy-a @ git+URL/a@v1#egg=toy-a"),
        ("toy-a==1 -C a=b\n.[test]\n./lib", "toy-a==1"),
        ("toy-a==1\\\n  --hash=sha256:00", "toy-a==1"),
    ],
)
def test_an_entry_keeps_its_source(read, tmp_path, content, expected):
    def filled(text):
        return text.replace("URL", "https://host.invalid").replace("HERE", tmp_path.as_uri())

    assert read(filled(content), "old.lock") == [str(Requirement(filled(expected)))]


def test_a_file_can_be_included_by_its_address(read, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/base.txt").write_text("toy-a==1.0\n-r more.txt")
    (tmp_path / "served/more.txt").write_text("toy-b==2.0")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert read(f"-r http://127.0.0.1:{server.server_port}/served/base.txt") == FREEZE.split()
        with pytest.raises(InputError, match=r"line 1: includes a file from http://127.0.0.1:\d+ that cannot be read"):
            read(f"-r http://127.0.0.1:{server.server_port}/s3cret/absent.txt")
        server.shutdown()


def test_a_file_brings_the_files_and_indexes_that_it_names(read, tmp_path, monkeypatch):
    (tmp_path / "deps/wheels").mkdir(parents=True)
    (tmp_path / "deps/base.txt").write_text("toy-a==1.0\n--find-links wheels\n-c limits.txt")
    (tmp_path / "deps/limits.txt").write_text("toy-b==2.0")
    monkeypatch.setenv("PLACE", "private")
    indexes = Indexes()

    assert (
        read("-r deps/base.txt\n--pre --extra-index-url=file:///${PLACE} --no-index", indexes=indexes) == FREEZE.split()
    )
    assert indexes == Indexes(extra_index_urls=["file:///private"], find_links=["deps/wheels"], no_index=True)


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("requirements.txt", "toy-a==1.0\n<<<<<<< HEAD", "line 2: '<<<<<<< HEAD' is not a requirement"),
        ("requirements.txt", "https://me:s3cret@index.invalid/simple", "'https://****@index.invalid/simple' is not"),
        ("requirements.txt", "-r requirements.txt", "includes itself"),
        ("requirements.txt", "-r absent.txt", "absent.txt: cannot be read"),
        ("requirements.txt", "# Nothing\n", "names no package"),
        ("uv.lock", TABLES[:-5], "not a lock file that can be read (Unterminated string"),
        ("uv.lock", PYLOCK, "it has no 'version'"),
        ("Pipfile.lock", '{"default": {"toy-a": {"git": "https://host.invalid/a"}}}', "toy-a has no commit"),
        ("requirements.txt", "--index-url", "line 1: '--index-url' is not a requirement"),
        ("pyproject.toml", "[project]", "it has no 'packages'"),
    ],
)
def test_a_bad_file_is_named(read, name, content, error):
    with pytest.raises(InputError, match=re.escape(error)):
        read(content, name)


def test_words_combine(tmp_path):
    (tmp_path / "toy_c-3-py3-none-any.whl").touch()

    spec = specs.parse(["toy-a==1 toy-b<2", "toy_c-3-py3-none-any.whl", sys.executable, "git:HEAD~2"], Indexes())

    assert [each.name for each in spec.requirements] == ["toy-a", "toy-b", "toy-c"]
    assert (spec.python, spec.ref) == (sys.executable, "HEAD~2")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["old.txt"], "There is no old.txt"),
        ([".venv/bin/python"], "There is no .venv/bin/python"),
        (["toy-a=1"], "is not a SPEC"),
        ([""], "is not a SPEC"),
        (["git:"], "takes one commit"),
        (["cmd:"], "needs a command"),
        (["cmd:'open"], "No closing quotation"),
        (["cmd:env", "toy-a==1"], "cannot be combined"),
    ],
)
def test_bad_words(words, error):
    with pytest.raises(InputError, match=error):
        specs.parse(words, Indexes())
