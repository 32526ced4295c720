"""What confirmation fetches unasked, and from where. Each check here is on other hardware."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.servers import refusing

pytestmark = pytest.mark.slow


@pytest.fixture
def index(shop):
    """A server of the shop's wheels, which notes each request. Its `yanked` releases are marked so."""
    requests, yanked = [], set()

    class Index(SimpleHTTPRequestHandler):
        def send_head(self):
            requests.append(self.path)
            if self.path.startswith("/simple/"):
                page = shop.folder / self.path.strip("/") / "index.html"
                page.parent.mkdir(parents=True, exist_ok=True)
                wheels = shop.wheels.glob(f"{page.parent.name.replace('-', '_')}-*")
                mark = {wheel.name: "data-yanked" * (wheel.name.split("-")[1] in yanked) for wheel in wheels}
                page.write_text("".join(f'<a href="/wheels/{name}" {note}>{name}</a>' for name, note in mark.items()))
            return super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=shop.folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.requests, server.yanked = requests, yanked
        url = f"http://127.0.0.1:{server.server_port}/simple"
        shop.environment |= {"PIP_NO_INDEX": "", "PIP_FIND_LINKS": "", "PIP_INDEX_URL": url, "UV_NO_CACHE": "1"}
        yield server
        server.shutdown()


def bump(shop, old="toy-engine==1", new="toy-engine==2"):
    shop.install(old)
    shop.record("--llmperf-machine=there")
    shop.commit("Record")
    shop.install(new)


def check(shop, *flags, **variables):
    path = shop.folder / "run.json"
    ended = shop.run(shop.python, "-B", "-m", "pytest", "--llmperf", f"--llmperf-json={path}", *flags, **variables)
    print(ended.stdout, ended.stderr)
    return json.loads(path.read_text())["tests"][0]["verdict"], ended.stdout


def test_a_bump_is_judged_by_pairs_and_nothing_is_changed(shop, index):
    shop.history("toy-engine", 0, 0.25, 0)
    shop.history("unused", 0, 0)
    shop.install("unused==1")
    bump(shop)
    shop.install("unused==2")
    frozen = shop.freeze()

    verdict, output = check(shop)

    assert verdict == "regressed"
    assert "fetching toy-engine 1" in output
    assert "changed   toy-engine 1 -> 2" in output
    assert not any("unused" in path for path in index.requests)
    assert (shop.freeze(), shop.git("status", "--short")) == (frozen, "")
    shop.install("toy-engine==3")
    assert check(shop)[0] == "pass"


def test_an_added_package_is_taken_away(shop):
    shop.history("toy-engine", 0)
    shop.history("toy-tracer", 0.25)
    bump(shop, new="toy-tracer==1")
    assert check(shop)[0] == "regressed"


def test_a_removed_package_is_fetched_only_if_asked(shop):
    shop.history("toy-engine", 0.5)
    shop.history("toy-kernels", -0.5)
    shop.install("toy-kernels==1")
    bump(shop, new="toy-engine==1")
    shop.uninstall("toy-kernels")
    verdict, output = check(shop)
    assert (verdict, "toy-kernels 1 is no longer installed" in output) == ("inconclusive", True)
    assert check(shop, "--llmperf-against=baseline")[0] == "regressed"


def test_with_an_index_out_of_reach(shop, index):
    shop.history("toy-engine", 0, 0.25)
    bump(shop)
    with refusing() as url:
        verdict, output = check(shop, PIP_INDEX_URL=url, UV_HTTP_RETRIES=0)
    assert verdict == "inconclusive"
    assert "toy-engine 1 could not be fetched" in output
    assert "--llmperf-against=baseline" in output


def test_a_yanked_release_is_not_fetched(shop, index):
    shop.history("toy-engine", 0, 0.25)
    bump(shop)
    index.yanked.add("1")
    verdict, output = check(shop)
    assert (verdict, "or is yanked" in output) == ("inconclusive", True)
    assert "/wheels/toy_engine-1-py3-none-any.whl" not in index.requests


@pytest.mark.parametrize("side", ["old", "new"])
def test_what_came_from_a_path_is_never_looked_for_by_name(shop, index, side):
    paths = {"old": shop.release("toy-engine", "1"), "new": shop.release("toy-engine", "2", 0.25)}
    bump(shop, **{side: paths[side]})
    assert check(shop)[0] == "inconclusive"
    if side == "old":
        assert "which is not known here" in check(shop, "--llmperf-against=baseline")[1]
    assert index.requests == []


def test_a_namesake_on_the_index_is_not_taken_for_a_private_package(shop, index):
    shop.history("toy-engine", 0, 0.25)
    bump(shop)
    for version in "12":
        shop.release("toy-engine", version, code="raise SystemExit('the namesake ran')")
    verdict, output = check(shop)
    assert (verdict, "may be an unrelated package" in output) == ("inconclusive", True)
    assert "/wheels/toy_engine-1-py3-none-any.whl" not in index.requests


def test_a_package_from_a_folder_of_wheels_is_looked_for_only_there(shop, index):
    shop.history("toy-engine", 0, 0.25)
    bump(shop)
    private = shop.folder / "private"
    private.mkdir()
    next(shop.wheels.glob("toy_engine-2-*")).rename(private / "toy_engine-2-py3-none-any.whl")
    assert check(shop, PIP_FIND_LINKS=private)[0] == "inconclusive"
    assert index.requests == []
