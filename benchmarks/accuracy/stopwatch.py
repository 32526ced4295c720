"""Our times beside a stopwatch around transformers' `generate`, in turns on one model.

The stopwatch times one call for a single token and one for 16. Turns are short, so that both sides meet the same speed
of the host. The exit status is 1 if a median ratio is off by 3%.
"""

from statistics import quantiles

from benchmarks.clock import generate_s
from benchmarks.models import Model

PROMPT_TOKENS, NEW_TOKENS = 512, 16


def add_arguments(parser):
    parser.add_argument("model", nargs="?", default="random:llama-1b")
    parser.add_argument("--backend", help="one whose model has transformers' generate, such as autoawq")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=TEXT", help="for loading the model")
    parser.add_argument("--turns", type=int, default=40)


def main(asked):
    options = dict(each.split("=") for each in asked.option)
    model = Model(asked.model, PROMPT_TOKENS, NEW_TOKENS, asked.backend, options=options)
    ids, ratios = model.prompt_tensor(), []
    for _ in range(asked.turns):
        ttft_s, tokens_per_second = model.measure(1)
        first_s, whole_s = (generate_s(model.engine.model, ids, count) for count in (1, NEW_TOKENS))
        each_s = (whole_s - first_s) / (NEW_TOKENS - 1)
        ratios.append((ttft_s / first_s, 1 / tokens_per_second / each_s))
    missed = False
    for name, each in zip(("the first token", "each later token"), zip(*ratios, strict=True), strict=True):
        low, middle, high = quantiles(each)
        print(f"ours / the stopwatch's, {name}: {middle:.3f} (half of the turns from {low:.3f} to {high:.3f})")
        missed |= abs(middle - 1) > 0.03
    return missed
