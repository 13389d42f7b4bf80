name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: windows-x86_64, runner: windows-2022 }
          - { name: macos-arm64, runner: macos-15 }
          - { name: macos-x86_64, runner: macos-15-intel }
          - { name: linux-x86_64, runner: ubuntu-24.04 }
    defaults:
      run:
        shell: bash -el {0} # a login shell activates the environment
    steps:
      - name: Keep line endings as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      # conda-forge's Python is the one tested under Wine. On Linux it is built for glibc 2.17, so
      # the executable runs on systems far older than the runner.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: build
          create-args: --override-channels -c conda-forge python=3.13 pip
      - name: Restore the 260-character limit that users' machines have
        if: runner.os == 'Windows'
        shell: pwsh
        run: Set-ItemProperty HKLM:\SYSTEM\CurrentControlSet\Control\FileSystem LongPathsEnabled 0
      - run: ci/release/build.sh
      - name: Check it on glibc 2.17
        if: runner.os == 'Linux'
        run: docker run --rm -v "$PWD/dist:/dist:ro" centos:7 /dist/ai-memory doctor --fix
      - name: Show the timings
        run: sed 's/^/    /' dist/bench.txt >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/*.zip
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum -- *.zip >SHA256SUMS
      - name: Attach the zips to a draft release
        run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*.zip SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
