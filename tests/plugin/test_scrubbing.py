"""Text from outside loses its secrets and prompts, and stays readable."""

import json
from urllib.parse import quote_plus

import pytest

from pytest_llmperf.records.privacy import may_be_secret
from pytest_llmperf.records.scrubbing import scrub

KEY = "hunter2-made-up-0123456789"
PROMPT = 'Dear Zoë, my account is 90210777.\nI said "close it" twice, and wrote to ada@example.com about the matter.'
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": PROMPT}]}]


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "PGPASSWORD", "OPENAI_KEY_2", "API_KEYS", "GH_PAT", "DB_PASS", "NGROK_AUTHTOKEN", "SENTRY_DSN"]
)
def test_the_value_of_a_secret_variable_is_cut(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    assert scrub(f"401 with {KEY}, or '{KEY[:9]}...{KEY[-8:]}'") == "401 with <...>, or '<...>...<...>'"


def test_of_an_address_in_a_variable_only_the_credentials_are_cut(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://ada:sword%21fish@db.invalid/shop")
    assert scrub("postgres://db.invalid/shop refused sword!fish") == "postgres://db.invalid/shop refused <...>"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("STORE", "Server=a;Password=swordfish", True),
        ("EXTRA", "Authorization: Basic YTpi", True),
        ("HUB", "hf_" + "aB1" * 11, True),
        ("PWD", "/home/ada", False),
        ("MAX_TOKENS", "64", False),
        ("PAD_TOKEN_ID", "2", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("HF_ENDPOINT", "https://hub.invalid/a", False),
    ],
)
def test_which_variables_may_be_secret(name, value, expected):
    assert may_be_secret(name, value) is expected


@pytest.mark.parametrize(
    "text",
    [
        "GET https://me:{}@host.invalid/a failed",
        "GET wss://host.invalid/a?sig={} failed",
        "Authorization: Basic {}",
        "{{'authorization': 'Token {}', 'accept': 'a'}}",
        "[(b'cookie', b'id={}')]",
        "sent Bearer {}",
        "x-api-key: {}",
        '{{\\"client_secret\\": \\"{}\\"}}',
        "Namespace(api_key='{}', port=1)",
        "serve --hf-token {} --port 1",
        "url: password={}",
        "refused hf_{0}{0}{0}",
        "refused sk-proj-{0}{0}{0}",
        "refused ghp_{0}{0}{0}",
        "refused eyJ{0}.{0}.{0}",
        "-----BEGIN RSA PRIVATE KEY-----\n{0}\n{0}",
    ],
)
def test_a_credential_that_no_variable_holds_is_cut(text):
    assert "qzx" not in scrub(text.format("qzx7Lm2Pq9Rt4"))


@pytest.mark.parametrize(
    "printed",
    [str, repr, ascii, json.dumps, quote_plus, lambda text: repr(json.dumps(text)), lambda text: repr(text.encode())],
)
@pytest.mark.parametrize("part", [slice(None), slice(40), slice(12), slice(18, 60), slice(-30, None)])
def test_any_part_of_a_prompt_is_cut(printed, part):
    found = scrub(f"Cannot answer: {printed(PROMPT[part])}", CHAT)
    assert found.startswith("Cannot answer: ")
    assert not any(word in found for word in ("Dear", "account", "90210777", "close", "ada", "matter"))


def test_short_parts_that_tell_much_are_cut():
    assert scrub("No user 90210777 (ada@example.com)", CHAT) == "No user <...> (<...>)"
    assert scrub("bad 诊断是晚期肺癌 input", "患者的诊断是晚期肺癌，请保密") == "bad <...> input"  # noqa: RUF001


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 20.00 MiB",
        "ModuleNotFoundError: No module named 'tokenizers'",
        "KeyError: 'user'; unexpected token 'else'; password: required",
        "Missing bearer token; eos_token='</s>', max_tokens=4096, sorted(key=lambda row: 1)",
        "Because auth-client==1.2.3 needs secretstorage>=3.3, see https://docs.invalid/a/b#c",
        "tests/test_auth.py::test_key_1 in /home/ada/project: use_auth is true",
        "bad text \ud800",
    ],
)
def test_ordinary_errors_stay_as_they_are(monkeypatch, text):
    monkeypatch.setenv("PWD", "/home/ada/project")
    monkeypatch.setenv("USE_AUTH", "True")
    assert scrub(text, CHAT) == text


def test_an_index_keeps_only_its_host():
    assert scrub("at `https://a:b@index.invalid/t0ken/simple`", paths=False) == "at `https://index.invalid`"


LEAKS = """
    import sys
    import app

    @pytest.fixture
    def key(monkeypatch):
        monkeypatch.setenv("SERVICE_API_KEY", open("key.bin").read())

    def test_it(llmperf, key):
        llmperf.measure(app.answer, prompts=[open("prompt.bin", encoding="utf-8").read()])
"""
APP = """
import os, pytest
from support.injected import stream

def answer(prompt):
    said = f"refused {{os.environ['SERVICE_API_KEY']}} for {{prompt[10:50]!r}}"
    {}
    return stream()
"""


@pytest.fixture
def leaky(project):
    (project.path / "key.bin").write_text(KEY)
    (project.path / "prompt.bin").write_text(PROMPT, "utf-8")
    project.write(LEAKS)
    return project


def assert_scrubbed(project, result, shown):
    output = result.stdout.str() + result.stderr.str()
    assert shown in output
    for text in (output, *(path.read_text() for path in project.path.rglob("*.json"))):
        assert not any(part in text for part in ("hunter2", "90210777", "my account"))


def test_the_last_output_of_a_crash_is_scrubbed(leaky):
    (leaky.path / "app.py").write_text(APP.format("os.write(2, said.encode()); os._exit(7)"))
    assert_scrubbed(leaky, leaky.update(processes=1), "refused <...> for '<...>'")


@pytest.mark.parametrize("ending", ["raise PermissionError(said)", "pytest.skip(said)"])
def test_what_the_old_side_says_is_scrubbed(leaky, ending):
    (leaky.path / "app.py").write_text(APP.format(ending))
    leaky.commit()
    (leaky.path / "app.py").write_text(APP.format(""))
    assert_scrubbed(leaky, leaky.check("--llmperf-against=git:HEAD"), "refused <...> for '<...>'")


def test_the_log_of_a_started_server_is_scrubbed(leaky):
    leaky.write(
        LEAKS
        + """
    def test_it(llmperf_models, llmperf, key):
        code = "import os; exit('refused ' + os.environ['SERVICE_API_KEY'])"
        llmperf.measure(llmperf_models.serve([sys.executable, "-c", code, "{port}"], model="m"))
    """
    )
    (leaky.path / "app.py").touch()
    assert_scrubbed(leaky, leaky.update(processes=1), "refused <...>")
