# Records baselines when you start it from the Actions tab, and pushes them to a new branch for review.
# Copy it to .github/workflows/, and replace OWNER with the account that holds pytest-llmperf.
name: llmperf record

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  record:
    # Register one runner for each GPU, with CUDA_VISIBLE_DEVICES in its .env file. A runner takes one job at a time.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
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
          mode: record
          python: .venv/bin/python

  # A job of its own, so that a token that can write never meets your dependencies or your machine.
  hand-back:
    needs: record
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          pattern: llmperf-baselines*
          merge-multiple: true
          path: ${{ runner.temp }}/recorded
      # A pull request that a workflow's own token opens would not start your checks, so you open it.
      - name: Push a branch
        run: |
          if [[ ! -d $RUNNER_TEMP/recorded/baselines ]]; then
            echo "No baseline has changed." >>"$GITHUB_STEP_SUMMARY"
            exit 0
          fi
          cp -R "$RUNNER_TEMP/recorded/baselines" .
          branch=llmperf-baselines-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT
          git add baselines
          git -c user.name="github-actions[bot]" -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --message "Record llmperf baselines"
          git push origin "HEAD:refs/heads/$branch"
          echo "[Review the baselines]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/pull/new/$branch)" >>"$GITHUB_STEP_SUMMARY"
