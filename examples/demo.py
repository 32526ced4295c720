"""The main job in a temporary project: record a baseline, pass, then go red on a slowdown and on wrong answers."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A GPU reads a short prompt again as quickly as it decodes a token, so there the lost cache needs a long one to show.
ON_GPU = "prompt_tokens=2048, batch_size=4, new_tokens=12"
ON_CPU = "prompt_tokens=48, new_tokens=6"
TEST = """\
import pytest

@pytest.mark.llmperf(model={model!r}, {workload}, options={{"dtype": "float32"}})
def test_chat(llmperf):
    llmperf.assert_tokens_per_second(min=0.1)
"""


def main():
    with tempfile.TemporaryDirectory(prefix="llmperf-demo-") as folder:
        project = Path(folder)
        model = fetch_model(project)
        test = TEST.format(model=model, workload=ON_GPU if has_gpu() else ON_CPU)
        (project / "test_chat.py").write_text(test)
        (project / "pytest.ini").write_text("[pytest]\naddopts = --no-header\nllmperf_budget = 2\n")
        say(f"The test:\n\n{test}")

        say("1. Record a baseline, in five fresh processes: pytest --llmperf-update")
        run(project, "--llmperf-update", expected=["new"])

        say("2. Check unchanged code against it: pytest --llmperf")
        if run(project, "--llmperf", expected=["pass", "improved", "inconclusive"]) == "inconclusive":
            say("This machine is too noisy to be sure. The test says so, and does not fail.")

        say("3. A bad release of the model switches its KV cache off. The test is the same: pytest --llmperf")
        edit_configs(project, use_cache=False)
        run(project, "--llmperf", expected=["regressed"], reason="slower")

        say("4. The next release is as fast as ever, but has the wrong activation function: pytest --llmperf")
        edit_configs(project, use_cache=True, hidden_act="relu")
        run(project, "--llmperf", expected=["regressed"], reason="answers_changed")
        say("The slowdown and the wrong answers were caught.")


def fetch_model(project):
    """A copy that the demo may edit. Returns the name that the test uses for it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # These ask for each file by its name, so they also work through a mirror that lists none.
    try:
        parts = [kind.from_pretrained(MODEL) for kind in (AutoModelForCausalLM, AutoTokenizer)]
    except Exception as error:
        say(f"{MODEL} cannot be fetched ({type(error).__name__}), so a random model stands in.")
        return "random:llama-tiny"
    name = MODEL.partition("/")[2]
    for part in parts:
        part.save_pretrained(project / name)
    return name


def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def edit_configs(project, **changes):
    for path in [*project.rglob("config.json"), *project.rglob("generation_config.json")]:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(project, flag, expected, reason=None):
    # A random model is written inside the project, so that the user's cache is never edited.
    environment = os.environ | {"XDG_CACHE_HOME": str(project / "cache")}
    results = project / "run.json"
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", flag, f"--llmperf-json={results}"]
    exit_code = subprocess.run(command, cwd=project, env=environment).returncode
    tests = json.loads(results.read_text())["tests"] if results.exists() else []
    verdicts = [test["verdict"] for test in tests]
    if len(verdicts) != 1 or verdicts[0] not in expected or exit_code != (verdicts == ["regressed"]):
        sys.exit(f"The demo expected {' or '.join(expected)}, and got {verdicts} with exit code {exit_code}.")
    if reason not in (None, tests[0]["reason"]):
        sys.exit(f"The demo expected the reason {reason}, and got {tests[0]['reason']}.")
    return verdicts[0]


def say(text):
    print(f"\n>>> {text}", flush=True)


if __name__ == "__main__":
    main()
