name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/setup-node@v4
        with:
          node-version: "22"
          check-latest: true
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
        with:
          init-shell: none
      - name: Choose that Python
        run: echo "PYTHON=$(command -v python)" >>"$GITHUB_ENV"

      - name: Check on Linux
        if: runner.os == 'Linux'
        env:
          # The runner's user is not root. Any other skip fails the run.
          PINFOLD_TEST_EXPECTED_SKIPS: |
            only root can count an undumpable process's descriptors
            only root can make a program that is setuid to somebody else
            only root can mount a filesystem image
            needs files that belong to root
        run: |
          # The tests isolate themselves in user namespaces, which Ubuntu restricts.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          .ci/run

      - name: Check on macOS
        if: runner.os == 'macOS'
        # Without CI, a test whose program the runner lacks is skipped rather than failed.
        run: env -u CI scripts/check-mac
