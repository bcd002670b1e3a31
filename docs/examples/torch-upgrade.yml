# A GitHub Actions workflow that fails a pull request if its torch breaks a DDP setting that works today.
# Copy it to .github/workflows/. It expects a line such as torch==2.13.0 in requirements.txt, and the
# repository variable DDP_REPRO set to what pip should install: git+ and the URL of this project.
name: torch upgrade

on:
  pull_request:
    paths: [requirements.txt]

permissions:
  contents: read

jobs:
  ddp:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Run the matrix on the old torch and on the new
        env:
          DDP_REPRO: ${{ vars.DDP_REPRO }}
        run: |
          old=$(git show HEAD^:requirements.txt | grep '^torch==')
          new=$(grep '^torch==' requirements.txt)
          # Status 1 is a surprise, which may be good news, so the comparison decides.
          pip install --no-cache-dir "$old" "$DDP_REPRO"
          ddp-repro matrix --json old.json || [ $? = 1 ]
          pip install --no-cache-dir "$new"
          ddp-repro matrix --json new.json --html new.html || [ $? = 1 ]
      - run: ddp-repro compare old.json new.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: ddp-report
          path: new.html
