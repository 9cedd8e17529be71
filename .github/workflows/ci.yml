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
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: sudo apt-get update && sudo apt-get install --yes graphviz
      - run: make lint test
      - name: Run the examples
        run: .venv/bin/dagster job execute -f definitions.py -j demo
        env:
          DAGSTER_DISABLE_TELEMETRY: "1"
      - run: make test-package
