# Checks each pull request on four runners with the same hardware, and merges their runs into one page.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf sharded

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
    strategy:
      fail-fast: false
      matrix:
        shard: [1/4, 2/4, 3/4, 4/4]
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
      - uses: OWNER/pytest-llmperf@main
        with:
          python: .venv/bin/python
          changed: ${{ github.event_name == 'pull_request' }}
          shard: ${{ matrix.shard }}

  # Make this the required check. It is red if any shard is, also after a cancel: a skipped job would count as passed.
  report:
    needs: check
    if: always() && needs.check.result != 'skipped'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    # For the comment. This job runs none of the pull request's code.
    permissions:
      pull-requests: write
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: llmperf-check-*
          path: shards
      - uses: OWNER/pytest-llmperf@main
        with:
          mode: report
          runs: shards
          comment: true
      - name: Fail if a shard did
        if: needs.check.result != 'success'
        run: exit 1
