name: Energy gate
description: Measure each energy test in turns with the base branch, and fail those that regressed.
inputs:
  threshold:
    description: What fails a test, as METRIC:PERCENT. Separate several with spaces.
    default: energy:2%
  against:
    description: The base, as a revision or a folder. By default the pull request's base branch, or the commit before a push.
    default: ""
  against-python:
    description: The base's interpreter, if it has an environment of its own.
    default: ""
  arguments:
    description: More arguments for pytest, such as paths or -k.
    default: ""
  accept-label:
    description: The label that lets a pull request's changes through.
    default: energy-accepted
runs:
  using: composite
  steps:
    - name: Measure the change in turns with its base
      shell: bash
      env:
        THRESHOLD: ${{ inputs.threshold }}
        AGAINST: ${{ inputs.against }}
        AGAINST_PYTHON: ${{ inputs.against-python }}
        ARGUMENTS: ${{ inputs.arguments }}
        BEFORE: ${{ github.event.before }}
        ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, inputs.accept-label) }}
      run: |
        rm -f "$RUNNER_TEMP/energy.md"
        if [ -z "$AGAINST" ] && [ -n "$GITHUB_BASE_REF" ]; then
          AGAINST="refs/remotes/origin/$GITHUB_BASE_REF"
          if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
            git fetch --quiet --no-tags --unshallow origin "$(git rev-parse HEAD)" "+refs/heads/$GITHUB_BASE_REF:$AGAINST"
          fi
        elif [ -z "$AGAINST" ] && [ -n "$BEFORE" ]; then
          AGAINST="$BEFORE"
          git cat-file -e "$BEFORE" || git fetch --quiet --no-tags origin "$BEFORE"
        fi
        flags=(--energybench "--energybench-against=${AGAINST#refs/remotes/}" "--energybench-report=$RUNNER_TEMP/energy.md")
        read -ra limits <<<"$THRESHOLD"
        flags+=("${limits[@]/#/--energybench-compare-fail=}")
        [ -z "$AGAINST_PYTHON" ] || flags+=("--energybench-against-python=$AGAINST_PYTHON")
        [ "$ACCEPTED" != true ] || flags+=("--energybench-accept=*")
        PYTEST_ADDOPTS="$PYTEST_ADDOPTS $ARGUMENTS" python -m pytest "${flags[@]}"
    - name: Summary
      if: always()
      shell: bash
      run: cat "$RUNNER_TEMP/energy.md" >> "$GITHUB_STEP_SUMMARY" || echo "No energy report. See the log." >> "$GITHUB_STEP_SUMMARY"
