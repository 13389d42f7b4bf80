#!/usr/bin/env bash
# Set up Wine and a Windows Python with our dependencies in .cache/windows, for ci/wine.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

version=3.13
python=.cache/windows/python

command -v wine >/dev/null || ci/install-packages.sh wine wine64
ci/install-conda.sh $python --platform win-64 python=$version
rm $python/DLLs/_wmi.pyd # it crashes Wine 8, and Python does without
cp $python/Library/bin/*.dll $python/DLLs # where they are found without activating the environment

# All that the release workflow's runner has, since PyInstaller bundles what it finds. This pip
# judges dependencies' conditions by Linux, so the Windows-only ones are named, and checked below.
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
  --target $python/Lib/site-packages --platform win_amd64 --python-version $version \
  --only-binary :all: -r ci/requirements-dev.txt colorama pefile pywin32 pywin32-ctypes \
  "$(grep -o '^psutil==[0-9.]*' ci/requirements.txt)"

# Two more for Wine's sake, which don't reach the .exe.
cat >$python/Lib/site-packages/wine.pth <<'END'
# Wine 8 lacks CopyFile2, and shutil copies by hand without it.
import _winapi; del _winapi.CopyFile2
# Keep a desktop, as Windows does. Otherwise Wine spends a second making one for each launch.
import ctypes; ctypes.windll.user32.GetDesktopWindow()
END

ci/wine.sh wineboot --init
ci/wine.sh winecfg -v win10
ci/wine.sh python -m pip check

# \\localhost\c$, which real Windows has too, for the tests of UNC paths.
mkdir -p .cache/windows/prefix/dosdevices/unc/localhost
ln -sfn ../../../drive_c '.cache/windows/prefix/dosdevices/unc/localhost/c$'
