name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: ubuntu-24.04, python: "3.15" }
          - { os: macos-15, python: "3.13" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}-${{ hashFiles('tests/tiny.py') }}
      # The install tests build the extension twice more.
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes ccache
      - if: runner.os == 'macOS'
        run: brew install ccache
      - run: make test
      - run: make test-native
      - run: make test-slow

  check:
    name: Linters and emulated processors
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: make --keep-going lint test-emulated
