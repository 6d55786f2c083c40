name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    name: Linux, simulated device
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/run

  oldest-python:
    name: Python 3.10, an older stack
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      # Not scripts/setup, which installs the newest libraries first.
      - run: |
          python -m venv .venv
          .venv/bin/python -m pip install uv
          awk '$1 == "4.44.2" { for (i = 2; i <= NF; i++) print $i }' tests/stacks.txt |
            .venv/bin/uv pip install --python .venv --torch-backend cpu --editable . --group test -r - torch==2.13.0
      - run: .venv/bin/python -m pytest -q -m every_stack

  trainer-utilities:
    name: transformers' own tests, with the diffs
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - id: base
        run: awk -F'"' '/^version/ { print "tag=v" $2; exit }' upstream/bases.toml >>"$GITHUB_OUTPUT"
      # The source distribution lacks Trainer's tests.
      - uses: actions/checkout@v4
        with:
          repository: huggingface/transformers
          ref: ${{ steps.base.outputs.tag }}
          sparse-checkout: tests
          path: .upstream/transformers-repository
      - run: scripts/verify-upstream --transformers-tests .upstream/transformers-repository/tests

  macos:
    name: macOS, real device, torch ${{ matrix.torch || 'newest' }}
    strategy:
      fail-fast: false
      matrix:
        torch: ["", "2.13.0"]
    env:
      TORCH: ${{ matrix.torch }}
    # Older arm64 runners report MPS, and then cannot allocate on it.
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/python -m mpsfix doctor
      - run: scripts/test -q
      - if: ${{ !cancelled() }}
        run: scripts/python -m mpsfix bench >>"$GITHUB_STEP_SUMMARY"
