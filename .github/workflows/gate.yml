name: gate

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # The checkout is the pull request merged into its target, so its first parent is the base.
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install tox
      - run: tox -e gate -- --base-ref HEAD^1
      - name: Show the verdict
        if: ${{ !cancelled() && hashFiles('results/gate/gate.md') != '' }}
        run: cat results/gate/gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: results/gate/gate.*
