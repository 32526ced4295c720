"""Names that have been released. Add to these lists, and never take from them."""

import importlib.metadata
import inspect
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import pytest_llmperf
from pytest_llmperf import cli
from pytest_llmperf.backends import registry
from pytest_llmperf.backends.random_models.shapes import SHAPES
from pytest_llmperf.cli.arguments import make_parser
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import BEST_TO_WORST
from support import paced_backend

ROOT = Path(__file__).parents[2]

TYPES = {
    **dict.fromkeys(["LLMPerf", "Models", "Model", "Result"], (object,)),
    **dict.fromkeys(["Curve", "Race"], (Mapping,)),
    **dict.fromkeys(["TrialResult", "Exchange"], (object,)),
    "LoadResult": (pytest_llmperf.Result,),
    "LoadCurve": (Mapping,),
}
ERRORS = {
    "LlmperfError": Exception,
    "InputError": ValueError,
    "LimitError": AssertionError,
    **dict.fromkeys(["InvalidMeasurementError", "TrialTimeoutError", "UnavailableError"], Exception),
}
ASSERTIONS = {
    "assert_tokens_per_second": lambda min: ...,
    "assert_ttft": lambda max_s: ...,
    "assert_token_gap": lambda max_s: ...,
    "assert_latency": lambda max_s: ...,
    "assert_peak_memory": lambda max_gib: ...,
    "assert_energy": lambda max_joules_per_token: ...,
    "assert_on_gpu": lambda: ...,
}


def load(model, *, backend=None, device=None, revision=None, file=None, tokenizer=None, context=None, options=None): ...


def measure(target=None, *, name=None, tolerance=None, trials=None, warmup=None, setup=None, same_answers=None, **_):
    pass


METHODS = {
    **{f"{owner}.{name}": promised for owner in ("LLMPerf", "Result") for name, promised in ASSERTIONS.items()},
    "LLMPerf.measure": measure,
    "LLMPerf.sweep": lambda target=None, *, depths, new_tokens=128, name=None, tolerance=None: ...,
    "LLMPerf.compare": lambda targets, **_: ...,
    "LLMPerf.stage": lambda name: ...,
    "Models.load": load,
    "Models.wrap": lambda model_object, tokenizer=None: ...,
    "Models.unload": lambda handle: ...,
    "Curve.assert_tokens_per_second": lambda min: ...,
    "Curve.assert_slowdown": lambda max: ...,
    "Curve.to_csv": lambda path: ...,
    "Race.assert_faster": lambda side, *, than, by="0%", metric="latency_s": ...,
    "LLMPerf.under_load": lambda target=None, *, users=None, rate=None, requests=None, slo=None, **_: ...,
    "Models.serve": lambda command, *, model, ready_s=120, options=None: ...,
    **{f"{owner}.assert_requests_per_second": lambda min: ... for owner in ("LLMPerf", "LoadResult")},
    **{f"{owner}.assert_error_rate": lambda max: ... for owner in ("LLMPerf", "LoadResult")},
}
METRIC_NAMES = """ttft_s tokens_per_second token_gap_s peak_memory_bytes unseen_tokens_per_second latency_s
    end_to_end_tokens_per_second prefill_tokens_per_second load_s first_call_s"""
LATER_METRIC_NAMES = """answer_s call_s slow_calls_s kept_bytes items_per_second real_time_factor answer_drift
    new_input_s load_peak_bytes idle_cores import_s cpu_per_token_s joules_per_token"""
LOAD_METRIC_NAMES = """ttft_p95_s latency_p95_s requests_per_second output_tokens_per_second goodput_per_second
    error_rate token_gap_p95_s"""
TRIAL_NAMES = """ttft_s tokens_per_second token_gap_s answer_s latency_s call_s items_per_second real_time_factor
    token_times_s stages_s prompt error"""
LOAD_KEYWORDS = {
    "model": "steady",
    "backend": "paced",
    "device": "cpu",
    "revision": "main",
    "file": "weights",
    "tokenizer": "steady",
    "context": 4096,
    "options": {"pace": 1},
}
SWITCHES = "strict fail-inconclusive in-process"
SETTINGS = "baselines machine tolerance processes budget timeout shard json"
_SEARCHING = "--tolerance= --processes= --find-links= --no-index --offline --json="
# A flag that ends in = takes a value, and one that ends in =! is required.
COMMANDS = {
    "init": "MODEL? --file=",
    "compare": "OLD NEW --tolerance= --json=",
    "accept": "ID* --reason=! --processes=",
    "prune": "--dry-run",
    "doctor": """MODEL? --backend= --device= --revision= --file= --tokenizer= --context= --prompt-tokens= --new-tokens=
        --batch-size= --option= --generate= --before= --json=""",
    "ab": f"--old=! --new= {_SEARCHING}",
    "bisect": f"--good= --bad= --git-step {_SEARCHING}",
    "report": "RUN* --html= --markdown= --csv= --github-action-benchmark= --json= --baselines=",
}
BACKENDS = "transformers autoawq auto-gptq gptqmodel llama-cpp exllamav2 openai"


def missing(promised, present):
    return [name for name in promised.split() if name not in present]


def test_exports():
    assert {*TYPES, *ERRORS} <= set(pytest_llmperf.__all__)
    assert [name for name in dir(pytest_llmperf) if not name.startswith("_")] == sorted(pytest_llmperf.__all__)
    for name, bases in TYPES.items():
        assert issubclass(getattr(pytest_llmperf, name), bases)
    for name, base in ERRORS.items():
        assert {base, pytest_llmperf.LlmperfError} <= set(getattr(pytest_llmperf, name).__mro__)


@pytest.mark.parametrize("method", METHODS)
def test_every_call_that_worked_still_does(method):
    def described(function):
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
        return {
            "**" if each.kind is each.VAR_KEYWORD else each.name: (
                position if each.kind is each.POSITIONAL_OR_KEYWORD else None,
                None if each.kind is each.VAR_KEYWORD else each.default,
            )
            for position, each in enumerate(parameters)
        }

    promised, now = described(METHODS[method]), described(operator.attrgetter(method)(pytest_llmperf))
    assert {name: now.get(name) for name in promised} == promised
    assert [name for name in now.keys() - promised.keys() if now[name][1] is inspect.Parameter.empty] == []


def test_attributes(project):
    paced_backend.install(project)
    project.write(f"""
        import pytest_llmperf

        def has(instance, kind, names):
            assert isinstance(instance, getattr(pytest_llmperf, kind))
            assert [name for name in names if not hasattr(instance, name)] == []

        def test_it(llmperf, llmperf_models):
            model = llmperf_models.load("steady", backend="paced")
            has(model, "Model", ["model", "tokenizer"])
            curve = llmperf.sweep(model, depths=[0, 1000], new_tokens=8, name="sweep")
            has(curve, "Curve", ["base_s", "per_1000_s", "cliff", "out_of_memory_at"])
            race = llmperf.compare(dict(one=stream, other=stream), name="race")
            has(race, "Race", [])
            for result in (llmperf.measure(stream), curve[0], race["one"]):
                has(result, "Result", {[*METRIC_NAMES.split(), "token_times_s", "stages_s"]})
            with pytest.raises(pytest_llmperf.InvalidMeasurementError) as raised:
                llmperf.measure(lambda: iter(()), name="empty")
            assert raised.value.reason == "no_output"
            open("reached the end", "w").close()
    """)
    checked = project.check()
    assert (project.path / "reached the end").exists(), checked.stdout.str()


def test_keywords(project):
    paced_backend.install(project)
    project.write(f"""
        USUAL = dict(name="n", tolerance="9%", trials=3, warmup=0, setup=lambda: None, new_tokens=4, batch_size=1)
        EACH = [
            dict(USUAL, prompt="Hello", generate=dict(temperature=0)),
            dict(USUAL, messages=[dict(role="user", content="Hello")]),
            dict(USUAL, prompt_tokens=200, cached_tokens=100),
        ]
        LOAD = {LOAD_KEYWORDS}

        @pytest.mark.parametrize("keywords", EACH)
        def test_calls(llmperf, llmperf_models, keywords):
            llmperf.measure(llmperf_models.load(**LOAD), **keywords)

        @pytest.mark.parametrize("_", [pytest.param(0, marks=pytest.mark.llmperf(**LOAD, **each)) for each in EACH])
        def test_marker(llmperf, _):
            llmperf.measure()
    """)
    project.check().assert_outcomes(passed=6)


@pytest.mark.parametrize("owner", ["LLMPerf", "Result"])
@pytest.mark.parametrize("name", ["ttft", "latency", "token_gap", "tokens_per_second"])
def test_percentiles(owner, name):
    method = operator.attrgetter(f"{owner}.assert_{name}")(pytest_llmperf)
    assert inspect.signature(method).parameters["percentile"].default is None


def test_calls_prompts_and_load(project):
    paced_backend.install(project)
    project.write(f"""
        import asyncio
        import pytest_llmperf
        from support.injected import skip_waits

        def has(instance, kind, names):
            assert isinstance(instance, getattr(pytest_llmperf, kind))
            assert [name for name in names if not hasattr(instance, name)] == []

        def test_call(llmperf):
            result = llmperf.measure(lambda: sleep(0.1), items=2, audio_s=1)
            has(result, "Result", {LATER_METRIC_NAMES.split()})
            has(result.trials[0], "TrialResult", {TRIAL_NAMES.split()})

        @pytest.mark.llmperf(model="steady", backend="paced", task="generate", prompts=["a", "b"], new_tokens="natural")
        def test_prompts(llmperf):
            llmperf.measure(generate=dict(max_tokens=4))

        def test_load(llmperf, monkeypatch):
            skip_waits(monkeypatch)
            curve = llmperf.under_load(lambda: asyncio.sleep(0.1), users=[1, 2], requests=8, slo=dict(latency_s=1))
            has(curve, "LoadCurve", ["most_within_slo"])
            for result in (curve[2], llmperf.under_load(lambda: asyncio.sleep(0.1), rate=5, requests=8)):
                has(result, "LoadResult", {LOAD_METRIC_NAMES.split()})
    """)
    project.check().assert_outcomes(passed=3)


def test_tasks_and_what_came_with_them():
    assert missing("generate embed rerank transcribe", registry.by_name("transformers").tasks) == []
    assert missing("embed rerank", registry.by_name("sentence-transformers").tasks) == []
    assert "sentence-transformers" in importlib.metadata.metadata("pytest-llmperf").get_all("Provides-Extra")
    assert missing(f"{LATER_METRIC_NAMES} {LOAD_METRIC_NAMES}", METRICS) == []


def test_bisect_among():
    assert make_parser().parse_args(["bisect", "--among=a", "--among=b"]).among == ["a", "b"]


def test_flags_and_ini_keys(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    flags = [*(f"--llmperf-{name}" for name in SWITCHES.split()), *(f"--llmperf-{name}=1" for name in SETTINGS.split())]
    config = pytester.parseconfig("-p", "llmperf", *flags)
    assert (config.getoption("--llmperf"), config.getoption("--llmperf-update")) == (False, False)
    for names, given, default in [(SWITCHES, True, False), (SETTINGS, "1", None)]:
        for name in names.split():
            assert config.getoption(f"--llmperf-{name}") == given
            assert config.getini(f"llmperf_{name.replace('-', '_')}") is default
    config = pytester.parseconfig("-p", "llmperf", "--llmperf-against=baseline", "--llmperf-confirm=never")
    assert (config.getoption("--llmperf-against"), config.getoption("--llmperf-confirm")) == (["baseline"], "never")
    assert not config.getini("llmperf_against")
    assert not config.getini("llmperf_confirm")


def test_marker_and_fixtures(project):
    project.write("@pytest.mark.llmperf\ndef test_it(llmperf, llmperf_models): pass")
    result = project.pytest("--strict-markers", "--fixtures")
    assert result.ret == 0
    result.stdout.fnmatch_lines_random(["llmperf -- *", "llmperf_models [[]session scope[]] -- *"])


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")
    with suppress(SystemExit):
        cli.main([command, "--help"])
    usage, promised = capsys.readouterr().out.splitlines()[0].partition(command)[2], COMMANDS[command].split()
    flag = r"(\[|\| )?(--?[a-z-]+)( [^-\s\[\]|]\S*?)?(?:\]|(?= |$))"
    flags = [name + "=" * bool(takes) + "!" * (not optional) for optional, name, takes in re.findall(flag, usage)]
    rest = re.sub(r"\[(\w+) \.\.\.\]", r"\1*", re.sub(flag, "", usage))
    assert re.sub(r"\[(\w+)\]", r"\1?", rest).split() == [word for word in promised if not word.startswith("-")]
    assert [word for word in promised if word.startswith("-") and word not in flags] == []
    assert [word for word in flags if word.endswith("!") and word not in promised] == []


def test_backends_models_metrics_and_verdicts():
    assert [registry.by_name(name).name for name in BACKENDS.split()] == BACKENDS.split()
    assert missing("llama-tiny moe-tiny vlm-tiny llama-1b llama-7b", SHAPES) == []
    assert missing(METRIC_NAMES, METRICS) == []
    assert missing("pass improved new inconclusive stale regressed invalid", BEST_TO_WORST) == []


def test_entry_points_and_extras():
    distribution = importlib.metadata.distribution("pytest-llmperf")
    points = {(point.group, point.name) for point in distribution.entry_points}
    assert points >= {("pytest11", "llmperf"), ("console_scripts", "llmperf")}
    assert registry.ENTRY_POINT_GROUP == "pytest_llmperf.backends"
    assert missing(f"{BACKENDS} report benchmark xdist", distribution.metadata.get_all("Provides-Extra")) == []


def test_the_action():
    action = yaml.safe_load((ROOT / "action.yml").read_text("utf-8"))
    assert (
        missing("mode python args strict shard old new runs install working-directory artifact", action["inputs"]) == []
    )
    assert missing("verdicts results", action["outputs"]) == []
