name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm # Debian 12 is where HIP 5.2 comes from.
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The stage `release` builds the released commits.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what scripts/test builds on
        run: |
          git config --global --add safe.directory '*'
          rustup component add clippy rustfmt
          apt-get -qq update
          apt-get -qq install -y python3-venv python3-dev
      - run: scripts/test
