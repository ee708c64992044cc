name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run starts from Debian with Rust and a conda client. The client is the runner's.
    container:
      image: rust:1.95-bookworm
      # The clients step makes a network namespace.
      options: --init --cap-add SYS_ADMIN --cap-add NET_ADMIN
      volumes:
        - /usr/share/miniconda:/usr/share/miniconda
      env:
        CONDA_EXE: /usr/share/miniconda/bin/conda
        # The checkout belongs to the runner's user, and the container's is root.
        GIT_CONFIG_COUNT: 1
        GIT_CONFIG_KEY_0: safe.directory
        GIT_CONFIG_VALUE_0: "*"
    steps:
      - uses: actions/checkout@v4
        with:
          # The semver step reads the commit of each release.
          fetch-depth: 0
          persist-credentials: false
      - run: .ci/run
