# Checks the newest releases of your dependencies each night, and names the one that is slower before you bump to it.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    # Register one runner for each GPU, with CUDA_VISIBLE_DEVICES in its .env file. A runner takes one job at a time.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # Doubt is settled by running the commit of the baseline too.
          fetch-depth: 0
      - name: Install the project and its engines
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
      - name: Move to the newest releases
        # Name the engines that you use.
        run: .venv/bin/pip install --upgrade --upgrade-strategy eager torch transformers accelerate
      - name: Check
        id: check
        uses: OWNER/pytest-llmperf@main
        with:
          python: .venv/bin/python
      - name: Find the release
        if: failure() && contains(steps.check.outputs.verdicts, 'regressed')
        uses: OWNER/pytest-llmperf@main
        with:
          mode: bisect
          python: .venv/bin/python
