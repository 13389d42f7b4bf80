#!/usr/bin/env bash
# Usage: publish.sh TAG FOLDER
# Make a draft release of what ci.release.assemble wrote into FOLDER.
set -euo pipefail

# Run again after a late build, it replaces its draft. A published release's checksums stay.
case $(gh release view "$1" --json isDraft --jq .isDraft 2>/dev/null) in
  true) gh release delete "$1" --yes ;;
  false)
    echo "$1 is published already. Release a new version instead." >&2
    exit 1
    ;;
esac
gh release create "$1" --draft --verify-tag --generate-notes --notes-file "$2/notes.md" "$2"/files/*
