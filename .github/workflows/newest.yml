# check and the fixes patch private names of torch, so each new release can break them.
# A change is tried on the pinned newest torch. The weekly run lifts all pins, to meet a release when users do.
name: newest torch

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: On the pinned releases
        if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: python3 noxfile.py -s newest
      - name: On today's releases
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: python3 noxfile.py -s newest -- --unpinned
