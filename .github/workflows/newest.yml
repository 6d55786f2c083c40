name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  stale:
    name: Which fix or diff has gone stale
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the newest libraries, on the torch that the simulated device is built for
        run: |
          scripts/setup
          for name in transformers accelerate peft trl sentence-transformers diffusers bitsandbytes lightning; do
            .venv/bin/uv pip install --python .venv --upgrade-package "$name" "$name"
          done
      - name: Each fix's state
        run: scripts/python -m mpsfix doctor | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: The tests, which fail too where stock has lost its fault
        if: ${{ !cancelled() }}
        run: scripts/test -q -rf
      - name: The diffs
        if: ${{ !cancelled() }}
        run: scripts/verify-upstream --newest | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: The lists of the rewrites, on every architecture
        if: ${{ !cancelled() }}
        run: scripts/python -m sweep --check
