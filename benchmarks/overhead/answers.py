"""How long a model takes to give the predictions that a check compares, beside one trial."""

from benchmarks.clock import median_s, seconds
from benchmarks.models import Model


def add_arguments(parser):
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3)


def main(asked):
    subject = Model(asked.model, prompt_tokens=512, new_tokens=64).subject()
    subject.generate()
    trial_s = median_s(subject.generate, asked.turns)
    predictions_s = seconds(subject.predict)  # A check asks once, and so pays for loading the tokenizer.
    print(f"the predictions take {predictions_s:.2f} s, and a trial {trial_s:.2f} s")
