name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Everything, with the versions of requirements-dev.txt.
  locked:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test
      - run: .venv/bin/python scripts/gpu

  # The Python tests on the oldest and the newest PyTorch. Those that need Paddle or Ray run above.
  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", torch: "torch==2.5.*" }
          - { os: ubuntu-24.04, python: "3.10", torch: "torch==2.9.*" }
          - { os: ubuntu-24.04, python: "3.13", torch: torch }
          - { os: macos-15, python: "3.13", torch: torch }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install . "${{ matrix.torch }}" pytest ml_dtypes mpmath jsonschema safetensors
      - if: runner.os == 'Linux'
        run: pytest tests/calls tests/verdicts tests/explain tests/kernels tests/cli
      # What differs on macOS is processes and files. It has no Triton and no NVRTC.
      - if: runner.os == 'macOS'
        run: pytest tests/calls tests/cli
