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
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt  # which lists trainsweep, by its git URL
      - name: Gate
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          DEVICE: ${{ matrix.device }}
        run: >
          trainsweep gate --against "$BASE" speed.toml --device "$DEVICE"
          --format markdown --junit speed/junit.xml --out speed >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: speed-${{ matrix.device }}
          path: speed
