"""What timing each token adds to a bare `generate`, in turns on one model.

The exit status is 1 if it adds 1%.
"""

from statistics import median

from benchmarks.clock import generate_s, seconds
from benchmarks.models import Model

WARM_UP_TURNS = 2


def add_arguments(parser):
    parser.add_argument("model", nargs="?", default="random:llama-tiny")
    parser.add_argument("--turns", type=int, default=100)


def main(asked):
    model = Model(asked.model, prompt_tokens=512, new_tokens=32)
    subject, ids, ratios = model.subject(), model.prompt_tensor(), []
    sides = [lambda: seconds(subject.generate), lambda: generate_s(model.engine.model, ids, model.new_tokens)]
    for turn in range(WARM_UP_TURNS + asked.turns):
        order = (-1) ** turn
        ours_s, bare_s = [side() for side in sides[::order]][::order]
        ratios.append(ours_s / bare_s)
    added = median(ratios[WARM_UP_TURNS:]) - 1
    print(f"generate: {added:+.2%} in the median of {asked.turns} turns")
    return added >= 0.01
