#!/usr/bin/env bash
# Build, test, time and pack this system's executable, with the `python` that is on the PATH.
# It installs into that Python, and doesn't use make, which Windows lacks.
# With --wine it takes the Windows runner's steps on Linux, after ci/install-windows-python.sh.
set -euo pipefail
cd "$(dirname "$0")/../.."

program=dist/ai-memory
tests="not real_cli and not system"
if [[ ${OS:-} == Windows_NT ]]; then
  program+=.exe
  tests="not real_cli and (not system or powershell)"
fi
bench=("$program" bench)
if [[ ${1:-} == --wine ]]; then
  program+=.exe
  bench=(cmd /c 'path C:\windows& dist\ai-memory.exe bench --runs 1') # Wine's PowerShell is a stub
  run() { ci/wine.sh "$@" </dev/null; }
else
  run() { "$@"; }
fi

# The tests' packages come after the build, so that none of them can end up in it.
run python -m pip install --quiet -r ci/requirements.txt
run python -m PyInstaller --noconfirm --clean --log-level WARN --workpath build/release build.spec
run python -m pip install --quiet -r ci/requirements-dev.txt

export AI_MEMORY_TEST_BINARY=$program # every test runs on what is released
run python -m pytest -q -n auto -m "$tests"
zip=$(run python -m ci.release.dist --release $program | tr -d '\r')
zip=${zip##*[/\\]}
[[ $zip =~ ([a-z]+-[a-z0-9_]+)\.zip$ ]]
{
  run python -m ci.release.quickstart "dist/$zip"
  echo
  run "${bench[@]}"
} | tee "dist/timings-${BASH_REMATCH[1]}.txt"
