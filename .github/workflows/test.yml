name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes bubblewrap
      # Ubuntu 24.04 otherwise denies bubblewrap the user namespace that it needs.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1" # torch is several GB, and a runner's disk is small

  # The guard in the base install, and then every lab and page.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install --constraint constraints.txt --editable .
      - run: python -c "import numpy; numpy.save('known.npy', numpy.random.default_rng(0).normal(3, size=(99, 8)))"
      - run: oodlib guard fit known.npy -o known.guard
      - run: python -m pip install --constraint constraints.txt --editable ".[book]"
      - run: oodlib book
