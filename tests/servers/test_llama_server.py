import re
from pathlib import Path

import pytest
import smollm2

from support import manual
from support.project import QUICK
from support.servers import LLAMA_SERVER, llama_server

pytestmark = pytest.mark.program("llama-server", **LLAMA_SERVER)
EXAMPLE = (Path(__file__).parents[2] / "examples" / "test_server.py").read_text()
ABOUT_ANSWERS = 4  # The short requests with our own text, after the trials.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with llama_server(next(smollm2.quantized("gguf").glob("*.gguf")), log, "-t", "1") as url:
        yield url, log


def evaluated(log, since):
    """The prompt tokens that the server computed for each request, by its own log."""
    return [int(count) for count in re.findall(r"prompt eval time = .*?/ +(\d+) tokens", log.read_text()[since:])]


def test_two_runs_in_a_row_hit_no_cache(project, server):
    url, log = server
    project.configure(injected=False)
    project.write(EXAMPLE)
    since = len(log.read_text())
    project.update("-k", "cold", *QUICK, LLM_URL=url).assert_outcomes(passed=1)
    assert project.check("-k", "cold", *QUICK, LLM_URL=url).ret == 0
    process = project.entries[0]["measurement"]["processes"][0]
    # With no space before it, a tag's first word can take two tokens, as "morning" does.
    assert process["prompt_tokens"] in (128 + 4, 128 + 5)
    assert len(process["trials"][0]["waits_us"]) == 16
    both_runs = evaluated(log, since)
    counts = [count for count in both_runs if count > 64]
    assert len(both_runs) - len(counts) == 2 * ABOUT_ANSWERS
    # A tag may share its first word with an older one.
    assert len(counts) >= 10
    assert min(counts) >= 128 + 2


def test_cached_tokens_asks_for_a_hit(project, server):
    project.configure(injected=False)
    project.write(EXAMPLE)
    project.check("-k", "warm", *QUICK, LLM_URL=server[0]).assert_outcomes(passed=1)
    process = project.entries[0]["measurement"]["processes"][0]
    assert 144 <= process["cached_tokens"] < process["prompt_tokens"] - 5
    assert evaluated(server[1], 0)[-1 - ABOUT_ANSWERS] == process["prompt_tokens"] - process["cached_tokens"]


def test_sweep_grows_the_servers_cache_and_a_prompt_beyond_its_context_is_invalid(project, server):
    url, log = server
    project.configure(injected=False)
    project.write("""
        pytestmark = pytest.mark.llmperf(model="m", backend="openai", options={"base_url": os.environ["URL"]})

        def test_sweep(llmperf):
            assert llmperf.sweep(depths=[100, 200, 300], new_tokens=8)[300].tokens_per_second > 0

        def test_too_long(llmperf):
            llmperf.measure(prompt_tokens=5000)
    """)
    project.check(URL=url).assert_outcomes(passed=1, failed=1)
    assert evaluated(log, 0)[:-ABOUT_ANSWERS][-2:] == pytest.approx([100, 100], abs=3)
    assert (project.verdicts, project.entries[1]["reason"]) == (["new", "invalid"], "server_error")
    assert "context" in project.entries[1]["message"]


def test_the_example_in_the_manual(project, server):
    project.configure(injected=False)
    example = next(each for each in manual.examples("servers.md") if "base_url" in each)
    project.write(re.sub(r'http://[^"]*', server[0], example))
    project.check(*QUICK).assert_outcomes(passed=1)
