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
    name: build ${{ matrix.name }} # await-builds.sh looks for the first word
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: windows-x86_64, runner: windows-2022 }
          - { name: macos-arm64, runner: macos-15 }
          - { name: macos-x86_64, runner: macos-15-intel } # ends in August 2027
          - { name: linux-x86_64, runner: ubuntu-24.04 }
    defaults:
      run:
        shell: bash -el {0} # a login shell activates the environment
    steps:
      - name: Keep line endings as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v7
      # conda-forge's Python is the one tested under Wine. On Linux it is built for glibc 2.17, so
      # the executable runs on systems far older than the runner.
      - uses: mamba-org/setup-micromamba@v3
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
        run: sed 's/^/    /' dist/timings-*.txt >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        with:
          name: build-${{ matrix.name }}
          path: |
            dist/*.zip
            dist/timings-*.txt
          if-no-files-found: error
          overwrite: true # when the job is run again

  # It has no `needs`, so that a system that fails or never starts holds up no other. Started by
  # hand on a branch, it does everything but make the release.
  release:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest # never retired, and nothing here depends on its version
    timeout-minutes: 90
    permissions:
      actions: read
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Wait for the builds, 75 minutes at most
        run: ci/release/await-builds.sh "$GITHUB_RUN_ID" 4500
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/download-artifact@v8
        with:
          pattern: build-*
          path: dist/builds
          merge-multiple: true
      - name: Write the scripts, the manifests and the notes
        run: |
          python3 -m ci.release.assemble dist/builds dist/release \
            --repository "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --tag "$TAG"
          cat dist/release/notes.md >>"$GITHUB_STEP_SUMMARY"
      - name: Make a draft release
        if: github.ref_type == 'tag'
        run: ci/release/publish.sh "$TAG" dist/release
        env:
          GH_TOKEN: ${{ github.token }}
      - if: github.ref_type != 'tag'
        uses: actions/upload-artifact@v7
        with:
          name: release
          path: dist/release
          overwrite: true
