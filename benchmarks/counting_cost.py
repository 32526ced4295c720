"""What the counting pass costs, and what it would do to later trials: `python benchmarks/counting_cost.py [MODEL]`."""

import sys
import time

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.trials import Plan, observe
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import probe_ms
from pytest_llmperf.records.workload import Workload
from pytest_llmperf.runner.metering.inspection import with_work

pool = Pool(print)
engine = pool.engine(pool.load(ModelSpec(sys.argv[1] if sys.argv[1:] else "random:llama-1b")))
subject = ModelSubject("the model", engine, Workload.from_keywords({"new_tokens": 16}))
plan = Plan(Deadline(None), trials=5, warmup=0, count_memory=False)

for turn in ("first", "second"):
    seen = observe(subject, plan)
    each_ms = 1e3 / METRICS["tokens_per_second"].value([seen.process])
    print(f"before the {turn} count: {each_ms:.2f} ms a token, host probe {probe_ms([seen.process]):.2f} ms")
    measurement = Measurement(id="cost", setup=seen.setup, processes=(seen.process,))
    start = time.perf_counter()
    with_work(measurement, subject, plan, on_gpu=bool(devices.cuda_in_use()), trace_under=None)
    print(f"the {turn} count: {time.perf_counter() - start:.2f} s")
