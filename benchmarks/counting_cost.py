"""What the counting pass costs, and what it would do to later trials: `python benchmarks/counting_cost.py [MODEL]`."""

import sys
import time

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.measure.work.profiled_run import count_work
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import probe_ms
from pytest_llmperf.records.workload import Workload

pool = Pool(print)
engine = pool.engine(pool.load(ModelSpec(sys.argv[1] if sys.argv[1:] else "random:llama-1b")))
subject = ModelSubject("the model", engine, Workload.from_keywords({"new_tokens": 16}))
plan = TrialPlan(Deadline(None), warmup=0)

for turn in ("first", "second"):
    kind = StreamKind(subject, plan)
    kind.begin()
    kind.warm_up()
    process = kind.process([kind.turn(None) for _ in range(5)])
    each_ms = 1e3 / METRICS["tokens_per_second"].value([process])
    print(f"before the {turn} count: {each_ms:.2f} ms a token, host probe {probe_ms([process]):.2f} ms")
    measurement = Measurement(id="cost", setup=kind.setup, processes=(process,))
    start = time.perf_counter()
    count_work(measurement, subject, plan, on_gpu=bool(devices.cuda_in_use()), with_trace=False)
    print(f"the {turn} count: {time.perf_counter() - start:.2f} s")
