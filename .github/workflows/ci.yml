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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      # Both versions go on the PATH, and the last one listed becomes python3.
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.11
      - run: .ci/run
