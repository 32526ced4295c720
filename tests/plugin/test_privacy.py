"""Secrets and text, planted in every argument that is stored or printed."""

import ast
import json
import shutil
import string
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.privacy import concealed
from pytest_llmperf.records.verdicts import PackageChange
from pytest_llmperf.records.workload import Workload
from pytest_llmperf.report.advice import next_step
from pytest_llmperf.report.upstream import _test_source
from pytest_llmperf.runner.settings import Settings
from support import paced_backend
from support.records import measurement
from support.servers import DONE, chunk, scripted, usage

MARK = "qzx"
"""Each secret holds it."""
CREDENTIALS = ["access_token", "api_token", "accessToken", "aws_secret_access_key", "aws_session_token", "Cookie"]
CREDENTIALS += ["X-Auth-Token", "Authorization", "api-key", "password", "client_secret", "token"]
ACCOUNT = 4_111_111_111_111_111

letters = st.text(string.ascii_letters + string.digits + "-_.@/:= 患者", max_size=12)
shapes = [
    "{}",
    "sk-{}",
    "{}@example.com",
    "https://host.invalid/{}",
    "https://me:{}@host.invalid",
    "/home/{}",
    "a {} b",
]
secrets = st.builds(lambda shape, a, b: shape.format(a + MARK + b), st.sampled_from(shapes), letters, letters)
keys = st.sampled_from([*CREDENTIALS, "user", "system", "stop", "metadata", "extra_body", "dtype"]) | secrets
values = st.recursive(
    secrets | st.just(ACCOUNT),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
arguments = st.dictionaries(keys, values, min_size=1, max_size=4)


def declared(options=None, model="org/model", **workload):
    spec = ModelSpec.from_keywords(model=model, options=options or {})
    return declaration.of_model(spec, Workload.from_keywords(workload), Path("/project"))


def assert_clean(text):
    assert MARK not in text
    assert str(ACCOUNT) not in text


@settings(max_examples=200)
@given(arguments, arguments, secrets)
def test_a_declaration_and_its_differences_hold_none(options, generate, text):
    stored = declared(options, f"https://host.invalid/m.gguf?key={text}", generate=generate, prompt=text)
    assert_clean(json.dumps(stored))
    assert concealed(stored) == stored
    assert_clean(" ".join(declaration.differences({"options": options, "generate": generate}, declared())))


@pytest.mark.parametrize("name", CREDENTIALS)
def test_a_new_key_makes_no_baseline_stale(name):
    assert declared(generate={"headers": {name: "one"}}) == declared(generate={"headers": {name: "two"}})


def test_the_next_step_does_not_repeat_a_command():
    red = replace(judge(measurement(), None, {}), verdict="regressed", changed=(PackageChange("a", "1", "2"),))
    step = next_step(red, Settings(root=".", baselines="baselines", against=(f"cmd:env KEY={MARK}",)))
    assert step.endswith("--good=cmd:...")


def test_other_text_makes_it_stale():
    assert declared(generate={"system": "one"}) != declared(generate={"system": "two"})
    assert declared(generate={"eos_token": "one"}) != declared(generate={"eos_token": "two"})


def test_settings_stay_readable():
    options = {"dtype": "float16", "attn_implementation": "flash_attention_2", "max_memory": {"0": "10GiB"}}
    generate = {"temperature": 0.7, "cache_implementation": "static", "pad_token_id": 2, "reasoning_effort": "low"}
    stored = declared(options, generate=generate)
    assert (stored["options"], stored["generate"]) == (options, generate)


def test_a_baseline_that_holds_them_in_clear_is_not_stale():
    generate = {
        "access_token": "abc",
        "user": "a@example.com",
        "system": "患者的诊断",
        "bias": {"患者": list(range(20))},
    }
    as_released = {"model": "org/model", "prompt_tokens": 512, "new_tokens": 64, "generate": generate}
    assert declaration.differences(as_released, declared(generate=generate)) == []


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(values, secrets)
def test_the_report_for_upstream_holds_none(tmp_path, value, text):
    (tmp_path / "test_a.py").write_text(
        f"{text!r}\nKEY = {value!r}  # {text}\nRAW = {text.encode()!r}\n"
        f"@pytest.mark.parametrize('a, b', [(1, f'{{KEY}}{text}')])\ndef test_a(a, b): load('org/model', 'cuda:0')\n"
    )
    source = _test_source(tmp_path / "test_a.py", "test_a", ["org/model"])
    assert_clean(source)
    assert all(kept in ast.unparse(ast.parse(source)) for kept in ("'a, b'", "'org/model', 'cuda:0'"))


@pytest.mark.slow
@settings(max_examples=2, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(arguments, secrets), min_size=8, max_size=8))
def test_no_file_or_report_holds_any(project, cases):
    def answer(request):
        if request["model"] == "echoes":
            return [400, json.dumps({"error": {"message": str(list(request.items())[::-1][1:])}}).encode()]
        return [chunk(content=f"{MARK} "), chunk("length"), usage(4), DONE]

    if not (project.path / "paced-1.0.dist-info").exists():
        paced_backend.install(project)
    shutil.rmtree(project.path / "baselines", ignore_errors=True)  # The examples share one project.
    project.write("""
        import json
        CASES = json.loads(os.environ["CASES"])

        @pytest.mark.parametrize("number", range(len(CASES)))
        @pytest.mark.parametrize("name", ["engine", "server", "echoes", "callable"])
        def test_chat(llmperf, llmperf_models, name, number):
            arguments, text = CASES[number]
            if name == "callable":
                return llmperf.measure(lambda: (text for _ in stream())) and None
            where = {"base_url": f"{os.environ['URL']}/{text[-1:].encode().hex()}qzx?key=qzx"}
            backend, options = ("paced", arguments | {"size": 1}) if name == "engine" else ("openai", where)
            model = llmperf_models.load(name, backend=backend, options=options)
            llmperf.measure(model, messages=[{"role": "user", "content": text}], new_tokens=4, generate=arguments)
    """)
    with scripted(answer) as server:
        flags = "--llmperf-budget=0", "--tb=line", "--junitxml=junit.xml"
        github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": project.path / "summary.md"}
        updated = project.update(*flags, processes=1, CASES=json.dumps(cases), URL=server.url)
        updated.assert_outcomes(passed=24, failed=8)
        checked = project.check(
            *flags, "--llmperf-confirm=never", CASES=json.dumps(cases[::-1]), URL=server.url, FIRST=3, **github
        )
    reported = project.llmperf("report", "run.json", "--html=a.html", "--markdown=a.md", "--csv=a.csv")
    assert (reported.ret, {"invalid", "regressed"} <= set(project.verdicts)) == (0, True)
    for result in (updated, checked, reported):
        assert_clean(result.stdout.str() + result.stderr.str())
    for path in project.path.rglob("*"):
        if path.suffix in (".json", ".html", ".md", ".csv", ".xml"):
            assert_clean(path.read_text())
