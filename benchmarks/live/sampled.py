"""A pipeline whose answers are of 10 to 40 words, drawn anew each time. repeat.py runs this file."""

import random
import time


def answer():
    time.sleep(0.02)
    for _ in range(random.randint(10, 40)):
        time.sleep(0.002)
        yield " word" * random.randint(1, 2)


def test_sampled_answers(llmperf):
    llmperf.measure(answer)
