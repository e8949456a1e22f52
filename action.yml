name: Energy gate
description: Measure each energy test in turns with its base, and fail those that regressed.
inputs:
  threshold:
    description: What fails a test, as METRIC:PERCENT. Separate several with spaces.
    default: energy:2%
  against:
    description: The base, as a revision or a folder. By default it follows from the event.
    default: ""
  against-build:
    description: A command that builds the base in its own folder, such as `python setup.py build_ext --inplace`.
    default: ""
  against-share:
    description: Globs of the untracked or ignored files that the base may read, one on each line.
    default: ""
  against-python:
    description: The base's interpreter, if it has an environment of its own.
    default: ""
  affected:
    description: With true, only the tests that the change can reach are measured.
    default: "false"
  price:
    description: The price of a kWh, such as 0.15 or 0.15 EUR. The summary then gives money.
    default: ""
  co2:
    description: The grams of CO2 for a kWh. The summary then gives grams.
    default: ""
  arguments:
    description: More arguments for pytest, such as paths or -k.
    default: ""
  working-directory:
    description: Where to run pytest.
    default: .
  python:
    description: The interpreter that has pytest-energybench.
    default: python
  accept-label:
    description: The label that lets a pull request's changes through.
    default: energy-accepted
runs:
  using: composite
  steps:
    - name: Measure the change in turns with its base
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        THRESHOLD: ${{ inputs.threshold }}
        AGAINST: ${{ inputs.against }}
        AGAINST_BUILD: ${{ inputs.against-build }}
        AGAINST_SHARE: ${{ inputs.against-share }}
        AGAINST_PYTHON: ${{ inputs.against-python }}
        AFFECTED: ${{ inputs.affected }}
        PRICE: ${{ inputs.price }}
        CO2: ${{ inputs.co2 }}
        ARGUMENTS: ${{ inputs.arguments }}
        INTERPRETER: ${{ inputs.python }}
        BEFORE: ${{ github.event_name == 'push' && github.event.before || '' }}
        QUEUE_BASE: ${{ github.event.merge_group.base_sha }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, inputs.accept-label) }}
      run: |
        rm -f "$RUNNER_TEMP/energy.md"
        fail() { echo "ERROR: $1" | tee "$RUNNER_TEMP/energy.md" >&2; exit 1; }
        has() { git rev-parse --quiet --verify --end-of-options "$1^{commit}" >/dev/null; }
        is_branch() { [[ $(git rev-parse --symbolic-full-name "$1") =~ ^refs/(heads|remotes)/ ]]; }
        fetch() { git fetch --quiet --no-tags --no-recurse-submodules "$@"; }

        # In a container the workspace has another owner, and checkout's own setting is gone by now.
        printf '[include]\npath = "%s"\n[safe]\ndirectory = *\n' "${GIT_CONFIG_GLOBAL:-$HOME/.gitconfig}" >"$RUNNER_TEMP/energy.gitconfig"
        export GIT_CONFIG_GLOBAL="$RUNNER_TEMP/energy.gitconfig"

        fetch_revision() {  # a commit, a branch with or without origin/, or a tag
          local name=${1%%[~^]*}
          has "$1" ||
            fetch origin "+refs/heads/${name#origin/}:refs/remotes/origin/${name#origin/}" 2>/dev/null ||
            fetch origin "+refs/tags/$name:refs/tags/$name" 2>/dev/null ||
            fetch origin "$name" 2>/dev/null || true
        }
        fork_point() {  # from the default branch, or on that branch, the commit before
          local branch=${DEFAULT_BRANCH:-$(git ls-remote --symref origin HEAD | sed -n 's|^ref: refs/heads/\(.*\)\tHEAD|\1|p')}
          fetch_revision "origin/$branch"
          if git merge-base --is-ancestor HEAD "origin/$branch" 2>/dev/null; then echo HEAD~1; else echo "origin/$branch"; fi
        }
        fetch_submodules() {  # as that commit has them. checkout fetches only the change's
          git ls-tree -rz --full-tree "$1" | while IFS=$' \t' read -rd '' mode _ pinned path; do
            if [ "$mode" = 160000 ] && [ -e "$(git rev-parse --show-toplevel)/$path/.git" ]; then
              (cd "$(git rev-parse --show-toplevel)/$path"; has "$pinned" || fetch --depth=1 origin "$pinned"; fetch_submodules "$pinned")
            fi
          done
        }

        if [ ! -d "$AGAINST" ]; then
          has HEAD || fail "$PWD is no git checkout. Install git before actions/checkout, or set the input working-directory."
          if [ "$(git rev-parse --is-shallow-repository)" = true ] && { ! has "$AGAINST" || is_branch "$AGAINST"; }; then
            fetch --unshallow origin "$(git rev-parse HEAD)" || fail "the history cannot be fetched. Give actions/checkout fetch-depth: 0."
          fi
          if [ -z "$AGAINST" ] && [ -n "$GITHUB_BASE_REF" ]; then
            AGAINST="origin/$GITHUB_BASE_REF"
          elif [ -z "$AGAINST" ] && [ -n "$QUEUE_BASE" ]; then
            AGAINST=$QUEUE_BASE
          elif [ -z "$AGAINST" ] && git merge-base --is-ancestor "$BEFORE" HEAD 2>/dev/null; then
            AGAINST=$BEFORE
          elif [ -z "$AGAINST" ]; then  # a branch's first push, a forced push, a schedule or a manual run
            AGAINST=$(fork_point)
          fi
          fetch_revision "$AGAINST"
          has "$AGAINST" || ! has "origin/$AGAINST" || AGAINST="origin/$AGAINST"
          has "$AGAINST" || fail "the base, $AGAINST, cannot be found. Set the input against to a revision."
          base=$(git rev-parse "$AGAINST^{commit}")
          ! is_branch "$AGAINST" || base=$(git merge-base "$base" HEAD || echo "$base")
          # `against: HEAD` is for what an earlier step has edited.
          edits=$([ "$AGAINST" != HEAD ] || git status --porcelain -- :/ ':!energy.gitconfig')
          if [ "$base" = "$(git rev-parse HEAD)" ] && [ -z "$AGAINST_PYTHON$edits" ]; then
            fail "the base, $AGAINST, is the commit that is checked out, so no change can show. Check the change out (pull_request_target does not), or set the input against."
          fi
          fetch_submodules "$base"
        fi

        flags=(--energybench "--energybench-against=$AGAINST" "--energybench-report=$RUNNER_TEMP/energy.md")
        read -ra limits <<<"$THRESHOLD"
        flags+=("${limits[@]/#/--energybench-compare-fail=}")
        while read -r glob; do [ -z "$glob" ] || flags+=("--energybench-against-share=$glob"); done <<<"$AGAINST_SHARE"
        [ -z "$AGAINST_BUILD" ] || flags+=("--energybench-against-build=$AGAINST_BUILD")
        [ -z "$AGAINST_PYTHON" ] || flags+=("--energybench-against-python=$AGAINST_PYTHON")
        [ "$AFFECTED" != true ] || flags+=(--energybench-affected)
        [ -z "$PRICE" ] || flags+=("--energybench-price=$PRICE")
        [ -z "$CO2" ] || flags+=("--energybench-co2=$CO2")
        [ "$ACCEPTED" != true ] || flags+=("--energybench-accept=*")
        # The runner cancels a job by signalling this process alone, so pytest must take its place.
        PYTEST_ADDOPTS="$PYTEST_ADDOPTS $ARGUMENTS" exec "${INTERPRETER:-python}" -m pytest "${flags[@]}"
    - name: Summary
      if: always()
      shell: bash
      run: cat "$RUNNER_TEMP/energy.md" >> "$GITHUB_STEP_SUMMARY" || echo "No energy report. See the log." >> "$GITHUB_STEP_SUMMARY"
