"""Files that we know and do not read. They are named, so that nobody looks for damage in them."""

from collections.abc import Callable

_LOAD = "Measure the server with llmperf.under_load(), `vllm bench serve`, guidellm or aiperf."
_CALL = "Time the code with llmperf.measure(), or write its timings as JSON Lines."
_BY_KEYS = (
    (("machine_info", "benchmarks"), "pytest-benchmark", "Use `pytest-benchmark compare`."),
    (("benchmarks", "runs", "values"), "pyperf", "Use `pyperf compare_to`."),
    (("benchmarks", "real_time", "cpu_time"), "Google Benchmark", _CALL),
    (("results", "command", "times"), "hyperfine", _CALL),
    (("total_output_tokens_retokenized",), "SGLang's bench_serving", _LOAD),
    (("request_throughput", "input_config"), "GenAI-Perf", "Run its successor, aiperf."),
    (("experiments", "response_timestamps"), "GenAI-Perf", "Run its successor, aiperf."),
    (("results_ttft_s_mean",), "Ray's LLMPerf", _LOAD),
    (("number_output_tokens", "end_to_end_latency_s"), "Ray's LLMPerf", _LOAD),
    (("metrics", "http_req_duration"), "k6", _LOAD),
    (("avg_latency", "latencies", "percentiles"), "`vllm bench latency`", _LOAD),
    (("elapsed_time", "total_num_tokens"), "`vllm bench throughput`", _LOAD),
    (("n_kv_max", "speed_tg"), "llama-batched-bench", "Run llama-bench."),
)
_BY_TEXT = (
    ('"metric":"http_req', "a result of k6", _LOAD),
    ("Serving Benchmark Result", "what vLLM's or SGLang's benchmark prints", "Run `vllm bench serve --save-result`."),
    ("Run Info,Run Info", "guidellm's CSV", "Give its JSON."),
    ("guidellm_version:", "guidellm's YAML", "Give its JSON."),
    ("Metric,avg,min,max", "the CSV of aiperf or GenAI-Perf", "Give aiperf's profile_export_aiperf.json."),
    ("S_TG t/s", "the table of llama-batched-bench", "Run llama-bench."),
    ("INSERT INTO llama_bench", "llama-bench's SQL", "Run it with `-o json`."),
    ("Measuring prompt speed", "exllamav2's log of prompt speed", "Run test_inference.py with --speed."),
)


def why(text: str, has_keys: Callable[..., bool]) -> str | None:
    for keys, tool, advice in _BY_KEYS:
        if has_keys(*keys):
            return f"a result of {tool}, which llmperf does not read. {advice}"
    for mark, what, advice in _BY_TEXT:
        if mark in text:
            return f"{what}, which llmperf does not read. {advice}"
    return None
