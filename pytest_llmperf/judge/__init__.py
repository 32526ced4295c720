"""From times to verdicts, as pure functions. Read these files in this order:

1. `decide.py` chooses what a run is compared with: the stored baseline, or the old code run beside it.
2. `rule.py` gives each metric a verdict, and the worst one counts.
3. `estimate.py` gives the change in a timing, with its standard error. `counts.py` judges what is counted.
4. `costs.py` and `readings.py` turn trials into the numbers for that estimate.
5. `allowances.py` says how much of a change the machine may explain.

The words that they share:

    side       The old or the new code. The old side is a baseline's stored times, or that code run again.
    worker     One fresh process. It is one sample, since its trials share its noise.
    pair       An old and a new worker from one run. In a "turn", each of them runs one trial.
    cost       A figure where more is worse: a time, bytes, or for a speed the time per token.
    change     The logarithm of the new cost over the old. 0.05 is about 5% worse.
    gate       The threshold for a change: the larger of the metric's tolerance and its floor.
    probe      A fixed Python loop, timed after each trial to track the host's speed. Reports call it the speed test.
    reading    One way to read a trial's cost: the raw clock, or the clock with some noise left out.
    allowance  How much the machine may have added to a change, or hidden of it.
    part       Some of a measurement's prompts or depths, or its late calls, judged beside the whole.
    carried    A small slowdown that earlier updates of the baseline let through. It counts towards the next change.
"""
