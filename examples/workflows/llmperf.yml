# Checks what each pull request can affect, and everything on main. Missing baselines come back as an artifact.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    # Code from a fork must never run on your own machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    # Register one runner for each GPU, with CUDA_VISIBLE_DEVICES in its .env file. A runner takes one job at a time.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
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
      - name: Check
        id: check
        uses: OWNER/pytest-llmperf@main
        with:
          python: .venv/bin/python
          changed: ${{ github.event_name == 'pull_request' }}
      # The job stays red until someone has looked at these baselines and committed them.
      - name: Record what has no baseline
        if: failure() && (contains(steps.check.outputs.verdicts, 'new') || contains(steps.check.outputs.verdicts, 'stale'))
        uses: OWNER/pytest-llmperf@main
        with:
          mode: record
          python: .venv/bin/python

  # The only job that may write. It runs none of the pull request's code.
  comment:
    needs: check
    if: ${{ !cancelled() && github.event_name == 'pull_request' && needs.check.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pull-requests: write
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          name: llmperf-check
          path: check
      - uses: OWNER/pytest-llmperf@main
        with:
          mode: report
          runs: check
          comment: true
