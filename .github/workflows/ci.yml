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
  test:
    runs-on: ubuntu-24.04
    # The sources are formatted and linted by Debian 12's clang 14.
    container:
      image: debian:12
      options: --init
    timeout-minutes: 40
    steps:
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
