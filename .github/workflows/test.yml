name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  everything:
    name: make test
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - run: make test

  # What differs between systems: kernels, thread pools, files and child processes.
  system:
    name: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint constraints.txt --editable . hypothesis peft pytest transformers trl
      - run: tutelage doctor
      - run: python -m pytest tests/backends tests/test_windows.py tests/engine/test_engine.py tests/train/test_sft.py
        if: ${{ !cancelled() }}
      - name: Train, resume and chat as a user does
        if: ${{ !cancelled() }}
        run: |
          train="tutelage sft src/tutelage/bundled/support_desk.csv --model HuggingFaceTB/SmolLM2-135M-Instruct"
          $train --steps 4 --eval-rows 0 --out runs/ci
          $train --steps 6 --eval-rows 0 --out runs/ci --overwrite
          $train --steps 6 --eval-rows 0 --out runs/ci --resume
          tutelage chat runs/ci "Where do I park?" --max-tokens 32
