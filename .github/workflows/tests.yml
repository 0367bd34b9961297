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
          # Its Triton needs setuptools.
          - { os: ubuntu-24.04, python: "3.10", packages: "torch==2.5.* transformers==5.0.* numpy==1.26.* setuptools" }
          - { os: ubuntu-24.04, python: "3.10", packages: "torch==2.9.* transformers==5.0.*" }
          - { os: ubuntu-24.04, python: "3.13", packages: torch transformers }
          - { os: macos-15, python: "3.13", packages: torch transformers }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install . ${{ matrix.packages }} pytest ml_dtypes mpmath jsonschema safetensors playwright
      - if: runner.os == 'Linux'
        run: pytest tests/calls tests/verdicts tests/explain tests/kernels tests/cli
      # What differs on macOS is processes and files. It has no Triton and no NVRTC.
      - if: runner.os == 'macOS'
        run: pytest tests/calls tests/cli
