# Copy to .github/workflows/. It checks each pull request against the committed baselines.
name: llmperf

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    # Code from a fork must never run on your own machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    # Register one runner for each GPU. A runner takes one job at a time, so measurements never overlap.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        # requirements.txt holds your engines and pytest-llmperf.
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
      - name: Measure
        # Strict, so that a missing baseline, engine or GPU cannot leave the job green.
        run: .venv/bin/pytest -m llmperf --llmperf --llmperf-strict --llmperf-json=llmperf.json --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: llmperf
          path: |
            llmperf.json
            junit.xml
