name: newest transformers

on:
  schedule:
    - cron: "0 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e ".[test]"
      - name: Take the newest release, even past our upper bound
        run: pip install --upgrade transformers
      - name: Run all but the kernels' tests, which do not depend on it, and then the slow cases
        run: pytest -n 2 --ignore tests/kernels && pytest -n 2 -m slow
        env:
          CI: "1"
