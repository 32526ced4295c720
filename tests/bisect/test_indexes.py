"""What uv is told of the user's indexes, and what it then finds. Each index is a folder, or a server of our own."""

import base64
import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_llmperf.environments import indexes
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.installer import Installer, InstallError


class WithPassword(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:s3cret').decode()}":
            return self.send_error(401)
        return self.send_error(400) if "broken" in self.path else super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def index(shop):
    """Releases 1 to 6, of which 2 is yanked, 4 needs a later Python and 5 is for another platform."""
    shop.history("toy-engine", 0, 0, 0, 0, 0, 1)
    shop.release("toy-engine", "3rc1")
    (shop.wheels / "toy_engine-5-py3-none-any.whl").rename(shop.wheels / "toy_engine-5-py3-none-win32.whl")
    notes = {"2": "data-yanked", "4": 'data-requires-python="&gt;=3.99"'}
    links = [
        f'<a href="../../wheels/{wheel.name}" {notes.get(wheel.name.split("-")[1], "")}>{wheel.name}</a>'
        for wheel in shop.wheels.iterdir()
    ]
    (shop.folder / "simple/toy-engine").mkdir(parents=True)
    (shop.folder / "simple/toy-engine/index.html").write_text("\n".join(links))
    return (shop.folder / "simple").as_uri()


@pytest.fixture
def server(shop, index):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(WithPassword, directory=shop.folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def installer(shop, monkeypatch):
    """With an empty folder as the default index, and no settings but the variables given."""

    def make(asked=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return Installer(sys.executable, asked or Indexes(), shop.folder)

    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (shop.folder / "empty").mkdir()
    monkeypatch.chdir(shop.path)
    nowhere = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "UV_CACHE_DIR"), shop.folder / "home")
    make(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=(shop.folder / "empty").as_uri(), UV_HTTP_RETRIES=0, **nowhere)
    return make


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX"])
def test_yanked_releases_and_pre_releases_are_left_out_and_unfit_ones_are_not(installer, index, variable):
    assert installer(**{variable: index}).releases("toy-engine", "1", "6") == ["3", "4", "5"]


def test_a_package_that_no_index_has_is_not_taken_to_have_no_releases(installer):
    with pytest.raises(InstallError, match="no index"):
        installer().releases("toy-engine", "1", "6")


def test_local_builds_are_kept_to(shop, installer):
    for version in ("1+cpu", "2", "2+cpu", "2+cu128", "3", "4+cpu"):
        shop.release("toy-torch", version)

    assert installer(Indexes(find_links=[str(shop.wheels)])).releases("toy-torch", "1+cpu", "4+cpu") == ["2+cpu", "3"]


def test_a_uv_project_gives_its_index_for_one_package_and_not_its_taste(shop, installer, index):
    (shop.path / "pyproject.toml").write_text(f"""
        [tool.uv]
        resolution = "lowest"
        pip = {{ require-hashes = true }}
        sources = {{ Toy_Engine = [{{ index = "own", marker = "python_version > '3'" }}] }}
        index = [{{ name = "own", url = "{index}", explicit = true }}]
    """)

    assert installer().releases("toy-engine", "1", "6") == ["3", "4", "5"]
    installer().unpack("toy-engine==3", shop.folder / "target")
    assert (shop.folder / "target/toy_engine-3.dist-info").exists()


def test_pips_settings_are_read_in_pips_order(shop, installer):
    (shop.folder / "pip.conf").write_text(
        "[install]\nindex_url = file:///install\ntrusted-host =\n[download]\ntrusted-host = download\n"
        "[global]\nindex-url = file:///global\ntrusted-host =\n  a\n  b\nextra-index-url = file:///file\n"
    )
    installer(PIP_CONFIG_FILE=shop.folder / "pip.conf", PIP_INDEX_URL="", PIP_EXTRA_INDEX_URL="file:///variable")

    _, variables = indexes.for_uv(Indexes())

    assert [variables[f"UV_{name}"] for name in ("DEFAULT_INDEX", "EXTRA_INDEX_URL", "INSECURE_HOST")] == [
        "file:///install",
        "file:///variable",
        "a b",
    ]


def test_what_was_fetched_once_serves_offline(shop, installer, server):
    address = f"http://me:s3cret@127.0.0.1:{server.server_port}/simple"
    installer(PIP_INDEX_URL=address).unpack("toy-engine==3", shop.folder / "online")
    server.RequestHandlerClass = lambda *_: pytest.fail("The index was asked.")

    installer(Indexes(offline=True)).unpack("toy-engine==3", shop.folder / "offline")

    assert (shop.folder / "offline/toy_engine").exists()
    with pytest.raises(InstallError):
        installer(Indexes(offline=True)).unpack("toy-engine==1", shop.folder / "never")


def test_local_wheels_serve_when_the_index_does_not_answer(shop, installer, server):
    server.RequestHandlerClass = lambda *_: None
    hung_up = installer(PIP_INDEX_URL=f"http://127.0.0.1:{server.server_port}/simple", PIP_FIND_LINKS=shop.wheels)

    assert hung_up.releases("toy-engine", "1", "4") == ["2", "3"]
    assert hung_up.unreachable


@pytest.mark.parametrize(
    "address", ["me:s3cret@HOST/broken/t0ken/", "me:s3cret-t0ken@HOST/simple", "t0ken@HOST/simple"]
)
def test_no_credentials_are_printed(shop, server, address):
    address = address.replace("HOST", f"127.0.0.1:{server.server_port}")

    ended = shop.llmperf(
        "ab", "--old=toy-engine==1", PIP_NO_INDEX="", PIP_FIND_LINKS="", PIP_INDEX_URL=f"http://{address}"
    )

    assert "toy-engine 1 cannot be installed" in ended.stderr
    assert not any(secret in ended.stdout + ended.stderr for secret in ("s3cret", "t0ken"))
