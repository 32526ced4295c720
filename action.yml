name: pytest-llmperf
description: Catch LLM inference slowdowns. Checks against baselines, records them, compares two versions, or bisects.
branding:
  icon: activity
  color: orange

inputs:
  mode:
    description: What to do. One of check, record, ab, bisect and report, which merges the results of other jobs
    default: check
  python:
    description: The interpreter of the environment that holds your project and its engines
    default: python3
  args:
    description: More arguments for pytest, split as a shell would split them, with nothing expanded
    default: ""
  strict:
    description: Whether to fail if a baseline, an engine or a GPU is missing, or if nothing was measured
    default: "true"
  changed:
    description: For check, whether to skip each test whose code, files and packages have not changed
    default: "false"
  comment:
    description: "For report, whether to keep one comment on the pull request. The job needs pull-requests: write"
    default: "false"
  shard:
    description: I/N splits the tests into N parts and measures only part I, for one job of a matrix
    default: ""
  old:
    description: The old version for ab, or the good one for bisect. Each line is a value of --old, such as git:main
    default: ""
  new:
    description: The new version for ab, or the bad one for bisect. The default is the installed environment
    default: ""
  runs:
    description: For report, the folder to search for the other jobs' run.json files
    default: ""
  install:
    description: Whether to install the action's own copy of pytest-llmperf into the environment
    default: "true"
  working-directory:
    description: The folder to run pytest in, which must be pytest's rootdir
    default: .
  artifact:
    description: The prefix of the artifacts' names. If it is empty, nothing is uploaded
    default: llmperf

outputs:
  verdicts:
    description: The verdicts that occurred, with spaces between them, such as "new pass"
    value: ${{ steps.gather.outputs.verdicts }}
  results:
    description: The folder that holds run.json, junit.xml and report.html, or bisect.json and bisect.txt
    value: ${{ steps.prepare.outputs.results }}

# Inputs reach the scripts only as variables, so their text is never run as code.
runs:
  using: composite
  steps:
    - name: Prepare
      id: prepare
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ACTION_MODE: ${{ inputs.mode }}
        ACTION_PYTHON: ${{ inputs.python }}
        ACTION_STRICT: ${{ inputs.strict }}
        ACTION_INSTALL: ${{ inputs.install }}
        ACTION_CHANGED: ${{ inputs.changed }}
        ACTION_COMMENT: ${{ inputs.comment }}
        ACTION_SHARD: ${{ inputs.shard }}
      run: |
        refuse() { echo "::error title=pytest-llmperf::$1"; exit 2; }
        [[ $ACTION_MODE =~ ^(check|record|ab|bisect|report)$ ]] || refuse "mode must be check, record, ab, bisect or report."
        [[ "$ACTION_STRICT $ACTION_INSTALL $ACTION_CHANGED $ACTION_COMMENT " =~ ^((true|false)\ ){4}$ ]] ||
          refuse "strict, install, changed and comment must be true or false."
        [[ $ACTION_COMMENT == false || $ACTION_MODE == report ]] ||
          refuse "comment needs mode report, in a job of its own that runs none of the pull request's code."
        [[ -z $ACTION_SHARD || "$ACTION_MODE $ACTION_SHARD" =~ ^(check|record)\ [0-9]+/[0-9]+$ ]] ||
          refuse "shard must be I/N, such as 2/4, with mode check or record."
        command -v "$ACTION_PYTHON" >/dev/null || refuse "python names no interpreter. Install your project in an earlier step."

        if [[ $ACTION_INSTALL == true ]]; then
          installer=("$ACTION_PYTHON" -m pip install)
          # An environment that uv made has no pip.
          "$ACTION_PYTHON" -c "import pip" 2>/dev/null || installer=(uv pip install --python "$ACTION_PYTHON")
          "${installer[@]}" --quiet "${GITHUB_ACTION_PATH}[report,xdist]"
        fi

        # A check runs the commit of the baseline too, and actions/checkout fetches only the last one by default.
        if [[ $ACTION_MODE != report && $(git rev-parse --is-shallow-repository 2>/dev/null) == true ]]; then
          GIT_TERMINAL_PROMPT=0 git fetch --quiet --unshallow --no-tags origin "$(git rev-parse HEAD)" ||
            echo "::warning title=pytest-llmperf::The git history could not be fetched. Give actions/checkout fetch-depth: 0."
        fi

        folder=$(mktemp -d "$RUNNER_TEMP/llmperf.XXXXXX")
        mkdir "$folder/results" "$folder/recorded"
        touch "$folder/started"
        passes=$PWD/.llmperf/passes
        {
          echo "folder=$folder"
          echo "results=$folder/results"
          echo "passes=${passes#"$GITHUB_WORKSPACE"/}"
          echo "suffix=${ACTION_SHARD:+-${ACTION_SHARD/\//-of-}}"
        } >>"$GITHUB_OUTPUT"

    - name: Recall how each test last ended
      if: ${{ inputs.mode == 'check' }}
      uses: actions/cache/restore@v5
      with:
        path: ${{ steps.prepare.outputs.passes }}
        key: ${{ inputs.artifact }}-passes${{ steps.prepare.outputs.suffix }}.${{ github.run_id }}.${{ github.run_attempt }}
        restore-keys: ${{ inputs.artifact }}-passes${{ steps.prepare.outputs.suffix }}.

    - name: Measure
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ACTION_MODE: ${{ inputs.mode }}
        ACTION_PYTHON: ${{ inputs.python }}
        ACTION_ARGS: ${{ inputs.args }}
        ACTION_CHANGED: ${{ inputs.changed }}
        ACTION_STRICT: ${{ inputs.strict }}
        ACTION_SHARD: ${{ inputs.shard }}
        ACTION_OLD: ${{ inputs.old }}
        ACTION_NEW: ${{ inputs.new }}
        ACTION_RUNS: ${{ inputs.runs }}
        ACTION_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: |
        results=$ACTION_FOLDER/results
        command=("$ACTION_PYTHON" -m)
        # As if the environment were activated: torch looks for ninja on PATH alone.
        PATH=$("$ACTION_PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
        add_words() {
          while IFS= read -r -d '' word; do command+=("$word"); done <"$ACTION_FOLDER/words"
        }
        add_sides() {
          while read -r spec; do command+=(${spec:+"$1=$spec"}); done <<<"$2"
        }

        case $ACTION_MODE in
          check)
            command+=(pytest --llmperf)
            [[ $ACTION_CHANGED == false ]] || command+=(--llmperf-changed)
            ;;
          record) command+=(pytest --llmperf-update) ;;
          ab)
            command+=(pytest_llmperf ab "--json=$results/run.json")
            add_sides --old "$ACTION_OLD"
            add_sides --new "$ACTION_NEW"
            ;;
          bisect)
            command+=(pytest_llmperf bisect "--json=$results/bisect.json")
            add_sides --good "$ACTION_OLD"
            add_sides --bad "$ACTION_NEW"
            ;;
          report)
            [[ $ACTION_RUNS == /* ]] || ACTION_RUNS=./$ACTION_RUNS
            # The folder is missing if no shard has uploaded anything.
            [[ ! -d $ACTION_RUNS ]] || find "$ACTION_RUNS" -name run.json -print0 >"$ACTION_FOLDER/words"
            [[ -s $ACTION_FOLDER/words ]] || { echo "::error title=pytest-llmperf::There is no run.json under runs. Download the artifacts of the check into that folder first."; exit 2; }
            command+=(pytest_llmperf report "--json=$results/run.json" "--comment=$ACTION_FOLDER/comment.md")
            add_words
            exec "${command[@]}"
            ;;
        esac
        if [[ $ACTION_MODE == check || $ACTION_MODE == record ]]; then
          command+=(-m llmperf "--llmperf-json=$results/run.json" "--junitxml=$results/junit.xml")
          [[ $ACTION_STRICT == false ]] || command+=(--llmperf-strict)
          command+=(${ACTION_SHARD:+"--llmperf-shard=$ACTION_SHARD"})
        fi
        "$ACTION_PYTHON" - >"$ACTION_FOLDER/words" <<'PYTHON'
        import os, shlex, sys
        try:
            print(*(f"{word}\0" for word in shlex.split(os.environ["ACTION_ARGS"])), sep="", end="")
        except ValueError as error:
            sys.exit(f"::error title=pytest-llmperf::args cannot be split: {error}.")
        PYTHON
        add_words

        if [[ $ACTION_MODE == bisect ]]; then
          exec > >(tee "$results/bisect.txt")
        fi
        # In place of the shell, so that it gets the signal when the job is cancelled.
        exec "${command[@]}"

    - name: Remember how each test ended
      if: ${{ !cancelled() && steps.prepare.outputs.folder && inputs.mode == 'check' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ steps.prepare.outputs.passes }}
        key: ${{ inputs.artifact }}-passes${{ steps.prepare.outputs.suffix }}.${{ github.run_id }}.${{ github.run_attempt }}

    - name: Gather the results
      id: gather
      if: ${{ !cancelled() && steps.prepare.outputs.folder }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ACTION_MODE: ${{ inputs.mode }}
        ACTION_PYTHON: ${{ inputs.python }}
        ACTION_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: |
        results=$ACTION_FOLDER/results
        if [[ -s $results/bisect.txt ]]; then
          # Indented, it stays text. A step's summary may hold 1 MiB.
          { printf '### llmperf bisect\n\n'; tail -c 100000 "$results/bisect.txt" | tr '\r' '\n' | sed 's/^/    /'; } >>"$GITHUB_STEP_SUMMARY"
        fi
        [[ -f $results/run.json ]] || exit 0

        "$ACTION_PYTHON" - >>"$GITHUB_OUTPUT" <<'PYTHON'
        import json, os, pathlib, shutil
        folder = pathlib.Path(os.environ["ACTION_FOLDER"])
        run = json.loads((folder / "results/run.json").read_bytes())
        print("verdicts=" + " ".join(sorted({test["verdict"] for test in run["tests"]})))
        # Only what was written: one shard's old copy of a file must not replace another's new one.
        if os.environ["ACTION_MODE"] == "record":
            baselines, started = pathlib.Path(run["baselines"]), (folder / "started").stat().st_mtime
            place = folder / "recorded" / (baselines.name if ".." in baselines.parts else baselines)
            for path in baselines.glob("*/*.json"):
                if path.stat().st_mtime > started:
                    (place / path.parent.name).mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, place / path.parent.name)
        PYTHON

        outputs=("--html=$results/report.html")
        # Under check and record, the plugin has written the summary.
        [[ $ACTION_MODE == check || $ACTION_MODE == record ]] || outputs+=("--markdown=$ACTION_FOLDER/summary.md")
        "$ACTION_PYTHON" -m pytest_llmperf report "$results/run.json" "${outputs[@]}" ||
          echo "::warning title=pytest-llmperf::The HTML report could not be made. The verdicts are not affected."
        [[ ! -f $ACTION_FOLDER/summary.md ]] || head -c 1000000 "$ACTION_FOLDER/summary.md" >>"$GITHUB_STEP_SUMMARY"

    - name: Upload the results
      id: upload
      if: ${{ !cancelled() && steps.prepare.outputs.folder && inputs.artifact }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}-${{ inputs.mode }}${{ steps.prepare.outputs.suffix }}
        path: ${{ steps.prepare.outputs.results }}
        if-no-files-found: ignore
        overwrite: true

    - name: Comment
      if: ${{ success() && inputs.comment == 'true' && github.event.pull_request.number }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GH_TOKEN: ${{ github.token }}
        GH_ENTERPRISE_TOKEN: ${{ github.token }}
        ACTION_PULL_REQUEST: ${{ github.event.pull_request.number }}
        ACTION_PAGE: ${{ steps.upload.outputs.artifact-url }}
        ACTION_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: |
        issues=$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/issues
        link="[The job summary]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID)"
        link="${ACTION_PAGE:+[The page with plots]($ACTION_PAGE) · }$link"
        # Each workflow has its own comment. Anyone can quote the mark, but only a bot's comment is ours.
        MARK="<!-- llmperf $(printf %s "$GITHUB_WORKFLOW/$GITHUB_JOB" | cksum) -->"
        export MARK
        cannot() {
          echo "::notice title=pytest-llmperf::No comment was made. Commenting needs pull-requests: write, which a pull request from a fork never gets."
          exit 0
        }
        ours=$(gh api --paginate "$issues/$ACTION_PULL_REQUEST/comments" \
          --jq '.[] | select(.user.type == "Bot" and (.body | startswith(env.MARK))) | .id') || cannot
        if [[ -s $ACTION_FOLDER/comment.md ]]; then
          text=$(<"$ACTION_FOLDER/comment.md")
        else
          [[ $ours ]] || exit 0
          text=$'## 🟢 llmperf: resolved\n\nThe latest check is green.'
        fi
        target=(--method POST "$issues/$ACTION_PULL_REQUEST/comments")
        [[ -z $ours ]] || target=(--method PATCH "$issues/comments/${ours%%$'\n'*}")
        printf '%s\n\n%s\n\n%s\n' "$MARK" "$text" "$link" | gh api --silent "${target[@]}" --field body=@- || cannot

    - name: Upload the new baselines
      if: ${{ !cancelled() && steps.prepare.outputs.folder && inputs.artifact && inputs.mode == 'record' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}-baselines${{ steps.prepare.outputs.suffix }}
        path: ${{ steps.prepare.outputs.folder }}/recorded
        # The user may keep baselines in a folder such as .perf/.
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
