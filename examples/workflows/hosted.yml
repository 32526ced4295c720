# Checks each pull request on GitHub's own runners. The baselines may come from any machine, such as your laptop.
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
    # The machine is thrown away and the job has no secret, so it may run the code of forks.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The commit of the baseline is run too.
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the project and its engines
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
      - uses: OWNER/pytest-llmperf@main
        with:
          python: .venv/bin/python
          changed: ${{ github.event_name == 'pull_request' }}

  # The only job that may write. It runs none of the pull request's code.
  comment:
    needs: check
    if: ${{ !cancelled() && github.event_name == 'pull_request' }}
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
