name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models
      - run: bash .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.system }}
      - name: Install as a learner does
        id: install
        run: python course.py start --no-lab
      - name: Run lesson 01, with its demos
        run: python course.py test --lesson 1
      - name: Run the quick tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python course.py test --quick
        env:
          PYTHONUTF8: "1" # Some tests read and write files without naming an encoding.
