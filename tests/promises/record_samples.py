"""Writes the samples of a new file format with the product itself: `pytest tests/promises/record_samples.py`.

The samples of a format that has been released are never written again, so this refuses to replace them.
Format 1 also holds a baseline from an H100, and timings of two releases of transformers from another harness.
"""

import shutil
import time
from pathlib import Path

from pytest_llmperf.store.documents import FORMAT
from support import paced_backend
from support.servers import DONE, chunk, scripted, usage

FOLDER = Path(__file__).parent / f"format-{FORMAT}"
FEW = "trials=3, warmup=0"
SLOWER = {"SLOWER": "slow", "DEEP": 2, "RETRIEVE": 4, "ROOM": 7000}
ON_THE_INJECTED_CLOCK = f"""
    pytestmark = pytest.mark.llmperf(backend="paced", {FEW})

    @pytest.mark.llmperf(model="steady", prompt_tokens=200, cached_tokens=100, new_tokens=8)
    def test_plain(llmperf):
        llmperf.measure(tolerance={{"latency_s": "20%"}})

    @pytest.mark.llmperf(model="deep")
    def test_sweep(llmperf):
        llmperf.sweep(depths=range(0, 7001, 1000), new_tokens=8).to_csv(os.environ["CURVE"])

    def test_side_by_side(llmperf, llmperf_models):
        sides = {{name: llmperf_models.load(name, backend="paced") for name in ("fast", "slow")}}
        llmperf.compare(sides, name="race", prompt="Hello", new_tokens=8)

    def test_staged(llmperf):
        def answer():
            with llmperf.stage("retrieve"):
                sleep(0.05 * float(os.environ.get("RETRIEVE", 1)))
            return stream(count=8)

        llmperf.measure(answer)

    def test_outcomes(llmperf):
        later = "SLOWER" in os.environ
        llmperf.measure(lambda: stream(first_s=0.05 if later else 0.1, count=4), name="improved")
        llmperf.measure(lambda: stream(count=4), name="stale", new_tokens=4 if later else 3)
        if later:
            llmperf.measure(lambda: stream(count=4), name="new")
            llmperf.measure(lambda: stream(count=4), name="invalid", new_tokens=9)
"""
ON_THE_REAL_CLOCK = f"""
    @pytest.mark.llmperf(model="m", backend="openai", options={{"base_url": os.environ["URL"]}}, {FEW})
    def test_server(llmperf):
        llmperf.measure(prompt="Hello", new_tokens=4)
"""


def answer(request):
    for _ in range(request["max_tokens"]):
        time.sleep(0.01)
        yield chunk(content="x")
    yield from (chunk("length"), usage(request["max_tokens"], prompt=9), DONE)


def test_record(project):
    FOLDER.mkdir()
    machine = "--llmperf-machine=sample"
    paced_backend.install(project)
    project.write(ON_THE_INJECTED_CLOCK)
    project.update(machine, processes=3, CURVE=FOLDER / "old.csv").assert_outcomes(passed=5)
    project.check(machine, CURVE=FOLDER / "new.csv", **SLOWER).assert_outcomes(passed=1, failed=4)
    shutil.copy(project.path / "run.json", FOLDER)

    project.configure(injected=False)
    project.write(ON_THE_REAL_CLOCK)
    with scripted(answer) as server:
        project.update(machine, URL=server.url).assert_outcomes(passed=1)
        project.check(machine, URL=server.url)
        accepted = project.llmperf("accept", "test_app.py", "--reason=A sample", "--processes=3", URL=server.url)
    assert accepted.ret == 0
    shutil.copytree(project.path / "baselines", FOLDER / "baselines")
