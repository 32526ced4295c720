import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browser import chromium
from sample_runs import HOSTILE, hostile, of_every_kind, on_prompts, outcome, paired, run, under_load

from pytest_llmperf.report import page
from pytest_llmperf.report.lines import printable

pytestmark = pytest.mark.program("chromium", install="apt-get install chromium")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def load(html, **view):
        (tmp_path / "page.html").write_text(html, "utf-8")
        browser.open(tmp_path / "page.html", **view)
        browser.unfold()

    return load


@pytest.fixture(scope="module")
def everything():
    earlier = run(outcome("tests/test_rag.py::test_long_prompt"), finished="2026-03-01T09:30:00+00:00")
    return page.render([earlier, run(*of_every_kind().tests, paired(), on_prompts(), *map(under_load, (4, 8)))], None)


def boxes(browser, selector):
    return browser.evaluate(
        f"[...document.querySelectorAll({selector!r})].map(e => e.getBoundingClientRect().toJSON())"
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 1200])
def test_it_fits_and_asks_for_nothing(browser, show, everything, width, scheme):
    show(everything, width=width, scheme=scheme)
    assert (browser.console, browser.requests) == ([], [])
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert boxes(browser, ".change")[0]["bottom"] < 400
    assert min(box["width"] for box in boxes(browser, "summary .name")) > 200
    red = browser.evaluate(r"+getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")
    assert (red < 128) == (scheme == "dark")


def test_the_check_sees_a_request_and_a_broken_plot(browser, show, everything):
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/logo.png"
        show(everything.replace("<main>", f'<main><img src="{url}">'))
        server.shutdown()
    assert browser.requests == [url]
    show(everything.replace('points="', 'points="nan', 1))
    assert "polyline" in str(browser.console)


@pytest.mark.parametrize("text", [*HOSTILE, "w" * 400])
def test_text_stays_text(browser, show, text):
    show(page.render([hostile("harmless")], None))
    elements = browser.evaluate("document.querySelectorAll(':not(.name *)').length")
    show(page.render([hostile(text)], None), width=360)
    assert (browser.console, browser.requests) == ([], [])
    assert browser.evaluate("document.querySelectorAll(':not(.name *)').length") == elements
    assert browser.evaluate("document.querySelector('.name').textContent").strip() == printable(f"{text} ({text})")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(("gap_us", "beyond"), [(20_000, False), (15_000, False), (23_000, True)])
def test_a_slow_process_is_drawn_beyond_the_tolerance(browser, show, gap_us, beyond):
    show(page.render([run(outcome(gap_us=gap_us))], None))
    decode = ".strip:nth-of-type(2)"
    [allowed] = boxes(browser, f"{decode} .allowed")
    assert [dot["left"] > allowed["right"] for dot in boxes(browser, f"{decode} .after")] == [beyond] * 3
    assert [dot["left"] > allowed["right"] for dot in boxes(browser, f"{decode} .before")] == [False] * 5


def test_a_card_opens_its_measurement(browser, tmp_path):
    (tmp_path / "page.html").write_text(page.render([of_every_kind()], None), "utf-8")
    browser.open(tmp_path / "page.html")
    is_open = "document.querySelector('details.improved').open"
    assert not browser.evaluate(is_open)
    browser.evaluate("document.querySelector('.card.improved').click()")
    assert browser.evaluate(is_open)
