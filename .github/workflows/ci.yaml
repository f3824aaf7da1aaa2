name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    name: tests on ${{ matrix.servers }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { servers: local servers, arguments: "" }
          - { servers: containers, arguments: --containers }
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/setup-java@v5
        with: { distribution: temurin, java-version: "25" }
      - run: bash .ci/run ${{ matrix.arguments }}

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env
      - run: docker compose up --build --wait
      - run: curl --fail-with-body http://127.0.0.1:8000/readyz
      - run: docker compose exec -T gateway counterfoil verify
      - if: failure()
        run: docker compose logs
