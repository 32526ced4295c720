# Times a pull request against its base on GitHub's own runners, with no baseline.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf A/B

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ab:
    # The machine is thrown away and the job has no secret, so it may run the code of forks.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The commit under test merges the pull request into its base, which is its first parent.
          fetch-depth: 2
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the project and its engines
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
      - uses: OWNER/pytest-llmperf@main
        with:
          mode: ab
          python: .venv/bin/python
          old: git:HEAD^1
