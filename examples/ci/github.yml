# Copy to .github/workflows/speed.yml, and keep the job that fits your runners.
name: Training speed
on: pull_request
permissions:
  contents: read

jobs:
  speed:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: self-hosted, device: cuda }  # with cuda, a lost GPU is an error
          - { runner: ubuntu-latest, device: cpu }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2  # the merge commit and its parents
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt  # which lists trainsweep, by its git URL
      # The checkout is the pull request merged into its target. HEAD^1 is that target, which can
      # be newer than the event's base.sha.
      - name: Gate
        env:
          DEVICE: ${{ matrix.device }}
        run: >
          trainsweep gate --against HEAD^1 speed.toml --device "$DEVICE"
          --format markdown --junit speed/junit.xml --out speed >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: speed-${{ matrix.device }}
          path: speed
