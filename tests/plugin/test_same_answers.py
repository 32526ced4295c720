"""Changed answers of models, servers and callables, through the plugin and on the injected clock."""

import json
from uuid import uuid4

import pytest

from pytest_llmperf.records.our_text import OPENING
from support import paced_backend
from support.project import QUICK
from support.servers import DONE, chunk, scripted, usage

pytestmark = pytest.mark.slow

MODEL = """
    @pytest.mark.llmperf(model="steady", backend="paced", new_tokens=4, options=dict(predicts=True), {})
    def test_chat(llmperf):
        print("drift", llmperf.measure().answer_drift)
"""
STORY = OPENING[:22]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "My secret plan is zebra."}]


def result(project):
    (entry,) = project.entries
    return entry["verdict"], entry["reason"]


def record_model(project, marker="", **environment):
    paced_backend.install(project)
    project.write(MODEL.format(marker))
    project.update(**environment)


def record_call(project, value, keywords=""):
    project.write(f"""
        import time, uuid

        def answer():
            sleep(float(os.environ.get("SECONDS", 0.1)))
            return eval(os.environ.get("VALUE", {value!r}))

        def test_chat(llmperf):
            llmperf.measure(answer, {keywords})
    """)
    project.update()


def test_a_faster_model_with_other_answers_is_red_in_one_worker_and_no_update_keeps_it(project):
    record_model(project, SLOWER="steady")
    before = project.files()

    checked = project.check("--junitxml=junit.xml", SHIFT=1)

    assert (checked.ret, result(project), project.workers) == (1, ("regressed", "answers_changed"), 1)
    checked.stdout.fnmatch_lines(["*(answers_changed): The answers changed: a drift of * nats*", "*llmperf accept*"])
    checked.stdout.fnmatch_lines(["*answer drift  measurement", "regressed * 0.371  test_app.py::test_chat"])
    assert "answer_drift" in (project.path / "junit.xml").read_text()
    assert project.llmperf("report", "run.json", "--html=a.html", "--csv=a.csv", "--markdown=a.md").ret == 0
    assert all("The answers changed" in (project.path / name).read_text("utf-8") for name in ("a.html", "a.md"))
    assert (project.update(SHIFT=1).ret, project.files()) == (1, before)
    assert project.llmperf("accept", "--reason=Mended", SHIFT=1).ret == 0
    assert (project.check(SHIFT=1).ret, project.check().ret) == (0, 1)


def test_an_old_side_that_shares_the_change_clears_nothing(project):
    record_model(project)
    project.commit()
    project.write(MODEL.format("") + "    # Changed.\n")
    project.commit()
    project.pytest("--llmperf-against=baseline", "--llmperf-json=run.json", SHIFT=1)
    assert result(project) == ("regressed", "answers_changed")


def test_rounding_passes_and_the_test_sees_the_drift(project):
    record_model(project)
    checked = project.check("-v", "-s", SHIFT=0.01)
    assert result(project) == ("pass", "within_tolerance")
    checked.stdout.fnmatch_lines_random(["*drift *e-0*", "*answers   The answers are the same: a drift of *"])


@pytest.mark.parametrize(("same_answers", "shift", "exit_code"), [(False, 1, 0), (50, 1, 0), (1e-7, 0.01, 1)])
def test_the_marker_switches_it_off_or_sets_the_limit(project, same_answers, shift, exit_code):
    record_model(project, f"same_answers={same_answers}")
    assert project.check(SHIFT=shift).ret == exit_code


@pytest.mark.parametrize("keyword", ['same_answers="yes"', "same_answers=-1", 'tolerance={"answer_drift": "5%"}'])
def test_a_bad_limit_names_a_good_one(project, keyword):
    project.write(f"def test_chat(llmperf): llmperf.measure(stream, {keyword})")
    project.check().stdout.fnmatch_lines(["*InputError: *same_answers*0.05*"])


def test_a_baseline_without_answers_is_judged_on_the_rest(project):
    record_model(project)
    ((path, baseline),) = project.baselines().items()
    path.write_text(json.dumps({name: each for name, each in baseline.items() if name != "answers"}))
    project.check("-v", SHIFT=1).stdout.fnmatch_lines(["*The answers are not compared, since the baseline has none*"])
    assert result(project) == ("pass", "within_tolerance")


def test_an_engine_without_probabilities_is_judged_on_the_rest(project):
    paced_backend.install(project)
    project.write(MODEL.format("").replace("predicts=True", ""))
    project.update()
    project.check("-v").stdout.fnmatch_lines(["*The answers are not compared, since a side gives no probabilities*"])
    assert result(project) == ("pass", "within_tolerance")


def test_a_recording_says_that_only_the_first_answer_is_sound(project):
    paced_backend.install(project)
    project.write("""
        from itertools import count
        from support.paced_backend import PacedEngine

        def generate(self, request, on_step, calls=count(), real=PacedEngine.generate):
            is_first = next(calls) == 0
            return real(self, request, lambda ids: on_step(ids if is_first else [13]))

        PacedEngine.generate = generate

        @pytest.mark.llmperf(model="steady", backend="paced", new_tokens=4)
        def test_chat(llmperf):
            llmperf.measure()
    """)
    project.update().stdout.fnmatch_lines(["*The first answer differs from the later ones*"])


def test_compare_shows_each_variants_drift_from_the_first(project):
    paced_backend.install(project)
    project.write("""
        def test_chat(llmperf, llmperf_models):
            load = lambda shift: llmperf_models.load("m", backend="paced", options=dict(predicts=True, shift=shift))
            llmperf.compare({"f16": load(0), "q4": load(1)}, new_tokens=4)
    """)
    project.check().stdout.fnmatch_lines(["*answer drift  side", "* -  f16", "* 0.439  q4"])
    assert [each["drift_from_first"] is None for each in project.entries] == [True, False]


def test_a_callable_is_told_about_and_never_improved(project):
    record_call(project, "'Paris is the capital'")
    before = project.files()
    checked = project.check(VALUE="'Lyon is the capital'", SECONDS=0.05)
    assert (checked.ret, result(project)) == (0, ("pass", "within_tolerance"))
    checked.stdout.fnmatch_lines(["*note      The answers changed: the same input now gives other output*"])
    project.update(VALUE="'Lyon is the capital'", SECONDS=0.05)
    assert project.files() == before
    assert not any(
        word in b"".join([*before.values(), (project.path / "run.json").read_bytes()]) for word in (b"Paris", b"Lyon")
    )
    project.check(SECONDS=0.05)
    assert result(project) == ("improved", "faster")


@pytest.mark.parametrize(
    ("before", "now", "reason"),
    [
        ("'Paris'", "'Lyon'", "answers_changed"),
        ("iter(['Par', 'is'])", "iter(['Ly', 'on'])", "answers_changed"),
        ("iter([1, 2])", "iter([1, 3])", "answers_changed"),
        ("[0.6, 0.8]", "[3.0, 4.0]", "answers_changed"),
        ("[0.6, 0.8]", "[0.6001, 0.7999]", "within_tolerance"),
        ("str(uuid.uuid4())", "str(uuid.uuid4())", "within_tolerance"),
        ("f'It is {time.time()}'", "f'It is {time.time()}'", "within_tolerance"),
        ("os.getpid()", "os.getpid()", "within_tolerance"),
    ],
)
def test_a_callable_that_must_keep_its_answers(project, before, now, reason):
    record_call(project, before, "same_answers=True")
    project.check(VALUE=now)
    assert result(project)[1] == reason


def test_a_date_in_the_answer_is_cleared_by_the_old_code(project):
    record_call(project, "'today'", "same_answers=True")
    project.commit()
    project.write((project.path / "test_app.py").read_text() + "# Changed.\n")
    project.commit()
    project.check(VALUE="'tomorrow'")
    assert (result(project), "paired" in project.entries[0]) == (("pass", "within_tolerance"), True)


@pytest.mark.parametrize("now", ["None", "''", "[]", "'loop ' * 22"])
def test_a_call_that_returns_nothing_or_a_loop_has_lost_its_output(project, now):
    record_call(project, repr(" ".join(STORY)))
    project.check(VALUE=now, SECONDS=0.02)
    assert result(project) == ("regressed", "output_lost")


def serving(words, logprob=None):
    def answer(request):
        for word in words(request)[: request["max_tokens"]]:
            event = chunk(content=f" {word}")
            if logprob and request.get("logprobs"):
                likeliest = [{"token": word, "logprob": logprob}, {"token": "other", "logprob": -2}]
                event["choices"][0]["logprobs"] = {"content": [{"top_logprobs": likeliest}]}
            yield event
        yield from (chunk("length"), usage(request["max_tokens"]), DONE)

    return scripted(answer)


@pytest.mark.parametrize(
    ("before", "now", "same_answers", "reason"),
    [
        ((lambda _: STORY,), (lambda _: ["loop"] * 20,), None, "output_lost"),
        ((lambda _: STORY,), (lambda _: STORY[::-1],), None, "within_tolerance"),
        ((lambda _: STORY,), (lambda _: STORY[::-1],), True, "answers_changed"),
        ((lambda _: STORY, -0.2), (lambda _: STORY, -0.201), True, "within_tolerance"),
        ((lambda _: STORY, -0.2), (lambda _: STORY, -0.9), True, "answers_changed"),
        ((lambda _: [uuid4(), *STORY],), (lambda _: ["a", *STORY],), True, "within_tolerance"),
    ],
    ids=["a loop", "told", "other text", "rounding", "other probabilities", "sampling"],
)
def test_a_server(project, before, now, same_answers, reason):
    project.write(f"""
        def test_chat(llmperf, llmperf_models):
            options = dict(base_url=os.environ["URL"], endpoint="chat")
            server = llmperf_models.load("m", backend="openai", options=options)
            llmperf.measure(server, new_tokens=20, same_answers={same_answers})
    """)
    with serving(*before) as server:
        project.update(processes=1, URL=server.url)
    with serving(*now) as server:
        project.check(URL=server.url)
    assert result(project)[1] == reason


@pytest.mark.engine("transformers")
def test_a_changed_model_file_is_red_on_any_machine_until_it_is_accepted(project):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for part in (AutoModelForCausalLM, AutoTokenizer):
        part.from_pretrained(SMOLLM2).save_pretrained(project.path / "model")
    project.configure("llmperf_processes = 1", injected=False)
    project.write(f"""
        @pytest.mark.llmperf(model="model", messages={CHAT}, new_tokens=2, trials=1, warmup=0)
        def test_chat(llmperf):
            llmperf.measure()
    """)
    project.update(*QUICK, processes=1)
    (baseline,) = project.baselines().values()
    assert len(json.dumps(baseline["answers"], separators=",:")) < 2000
    config = project.path / "model/config.json"
    config.write_text(config.read_text().replace("100000", "10000"))

    project.update(*QUICK, "--llmperf-machine=another", processes=1)
    assert (project.entries[0]["reason"], len(project.baselines())) == ("answers_changed", 1)
    project.check(*QUICK).stdout.fnmatch_lines(
        [
            "*regressed (answers_changed): The answers changed: a drift of 0.* nats, against a limit of 0.01.",
            '*answers   After "*", the word "*" had a probability of *%, and now *%.',
            "*files *model/config.json*",
        ]
    )
    assert b"zebra" not in b"".join([*project.files().values(), (project.path / "run.json").read_bytes()])
    assert project.llmperf("accept", "--reason=Meant").ret == 0
    assert project.check(*QUICK).ret == 0
    assert project.entries[0]["metrics"]["answer_drift"]["value"] == pytest.approx(0, abs=1e-8)
