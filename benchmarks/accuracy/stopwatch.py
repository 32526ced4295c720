"""Our times beside a stopwatch around transformers' `generate`, in turns on one model.

The stopwatch times one call for a single token and one for 32. The exit status is 1 if a median ratio is off by 3%.
"""

from statistics import median

from benchmarks.clock import generate_s
from benchmarks.models import Model

PROMPT_TOKENS, NEW_TOKENS = 512, 32


def add_arguments(parser):
    parser.add_argument("model", nargs="?", default="random:llama-1b")
    parser.add_argument("--backend", help="one whose model has transformers' generate, such as autoawq")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=TEXT", help="for loading the model")
    parser.add_argument("--turns", type=int, default=20)


def main(asked):
    options = dict(each.split("=") for each in asked.option)
    model = Model(asked.model, PROMPT_TOKENS, NEW_TOKENS, asked.backend, options=options)
    ids, ratios = model.prompt_tensor(), []
    for _ in range(asked.turns + 1):
        ttft_s, tokens_per_second = model.measure(1, warm_up=False)
        first_s, whole_s = (generate_s(model.engine.model, ids, count) for count in (1, NEW_TOKENS))
        each_s = (whole_s - first_s) / (NEW_TOKENS - 1)
        ratios.append((ttft_s / first_s, 1 / tokens_per_second / each_s))
    first, each = map(median, zip(*ratios[1:], strict=True))  # The first turn warms up.
    print(f"our time over the stopwatch's: the first token {first:.3f}, each later token {each:.3f}")
    return max(abs(first - 1), abs(each - 1)) > 0.03
