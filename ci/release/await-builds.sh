#!/usr/bin/env bash
# Usage: await-builds.sh RUN SECONDS
# Wait until each job named "build ..." in a workflow run has ended, or for SECONDS at most.
#
# `needs` can't do this. A job for a retired runner doesn't fail: it stays queued, and
# timeout-minutes counts only from its start.
set -euo pipefail

while true; do
  # A failed request, or a list with no build in it, proves nothing.
  jobs=$(gh run view "$1" --json jobs --jq '.jobs[] | .status + " " + .name') || jobs=
  builds=$(grep '^[a-z_]* build ' <<<"$jobs") || builds="unknown builds"
  waiting=$(grep -v '^completed ' <<<"$builds") || exit 0
  if ((SECONDS >= $2)); then
    echo "::warning::Going on without: ${waiting//$'\n'/, }"
    exit 0
  fi
  sleep 30
done
