# Checks each pull request. When a bump by Dependabot or Renovate is slower, it finds the package and the release.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf bisect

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
    # Code from a fork must never run on your own machine. Both bots push to branches of your repository.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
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
      - name: Check
        id: check
        uses: OWNER/pytest-llmperf@main
        with:
          python: .venv/bin/python
          changed: ${{ github.event_name == 'pull_request' }}
      - name: Find the release
        # By the author of the pull request: the actor is whoever pushed last.
        if: >-
          failure() && contains(steps.check.outputs.verdicts, 'regressed') &&
          contains(fromJSON('["dependabot[bot]", "renovate[bot]"]'), github.event.pull_request.user.login)
        uses: OWNER/pytest-llmperf@main
        with:
          mode: bisect
          python: .venv/bin/python
