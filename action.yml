name: ckptforge batch
description: Converts the model checkpoints that a jobs file lists, and skips those that have not changed.

inputs:
  jobs:
    description: The jobs file.
    required: true
  keep-going:
    description: Whether to run the other jobs when one fails.
    default: "false"
  verify:
    description: Whether to check each output against its source before it is committed.
    default: "false"
  strict:
    description: Whether a warning fails its job.
    default: "false"
  junit:
    description: Where to write the results as JUnit XML.
    default: ""
  hf-token:
    description: A Hugging Face token, for gated and private models.
    default: ""

runs:
  using: composite
  steps:
    # By contents, since the action's version may be a branch that moves.
    - id: sources
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        # Inside a repository, git would count these paths from its top, which need not be this folder.
        sum=$(find . -name target -prune -o -name .git -prune -o -type f -print | LC_ALL=C sort |
          GIT_DIR=no-repository git hash-object --no-filters --stdin-paths | git hash-object --stdin)
        # A binary that was built against a later glibc does not start on an earlier one.
        echo "libc=$(getconf GNU_LIBC_VERSION 2>/dev/null | tr ' ' -)" >> "$GITHUB_OUTPUT"
        echo "sum=$sum" >> "$GITHUB_OUTPUT"
    - id: cache
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/ckptforge
        key: ckptforge-${{ runner.os }}-${{ runner.arch }}-${{ steps.sources.outputs.libc }}-${{ steps.sources.outputs.sum }}
    - if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: |
        rustup toolchain install stable --profile minimal --no-self-update
        cargo +stable install --locked --path "$GITHUB_ACTION_PATH" --root "$RUNNER_TEMP/ckptforge" \
          --target-dir "$RUNNER_TEMP/ckptforge-build"
        rm -rf "$RUNNER_TEMP/ckptforge-build"
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/ckptforge
        key: ${{ steps.cache.outputs.cache-primary-key }}
    - shell: bash
      env:
        JOBS: ${{ inputs.jobs }}
        KEEP_GOING: ${{ inputs.keep-going }}
        VERIFY: ${{ inputs.verify }}
        STRICT: ${{ inputs.strict }}
        JUNIT: ${{ inputs.junit }}
        HF_TOKEN: ${{ inputs.hf-token || env.HF_TOKEN }}
      run: |
        echo "$RUNNER_TEMP/ckptforge/bin" >> "$GITHUB_PATH"
        set -- "$JOBS"
        if [ "$KEEP_GOING" = true ]; then set -- "$@" --keep-going; fi
        if [ "$VERIFY" = true ]; then set -- "$@" --verify; fi
        if [ "$STRICT" = true ]; then set -- "$@" --strict; fi
        if [ -n "$JUNIT" ]; then set -- "$@" --junit "$JUNIT"; fi
        "$RUNNER_TEMP/ckptforge/bin/ckptforge" batch "$@"
