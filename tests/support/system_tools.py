"""PowerShell, Wine and exFAT, for the tests marked `system`."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support.harness import ROOT, WINDOWS


def need(is_there, what):
    """Skip without it, except in CI, which installs it and must not pass by skipping."""
    if not is_there:
        (pytest.fail if os.environ.get("AI_MEMORY_TEST_REQUIRE_TOOLS") else pytest.skip)(
            f"needs {what}"
        )


def find_powershell():
    """On Windows, the 5.1 that every machine has."""
    tools = str(ROOT / ".cache" / "tools" / "bin")
    found = shutil.which("powershell" if WINDOWS else "pwsh") or shutil.which("pwsh", path=tools)
    need(found, "PowerShell (make test-system)")
    return found


def windows_program():
    program = ROOT / "dist" / "ai-memory.exe"
    is_ready = (ROOT / ".cache" / "windows" / "ready").exists() and shutil.which("wine")
    need(is_ready and program.exists(), "Wine and the .exe (make build-windows)")
    return program


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def make_exfat_image(image, megabytes):
    has_tools = all(map(shutil.which, ("mkfs.exfat", "mount.exfat-fuse", "losetup")))
    has_devices = all(os.access(path, os.W_OK) for path in ("/dev/fuse", "/dev/loop-control"))
    need(has_tools and has_devices and os.geteuid() == 0, "root, exfatprogs and exfat-fuse")
    with image.open("wb") as file:
        file.truncate(megabytes << 20)
    output_of("mkfs.exfat", image)


@contextlib.contextmanager
def mounted(image, folder):
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as undo:
        device = output_of("losetup", "--find", "--show", image)
        undo.callback(output_of, "losetup", "--detach", device)
        subprocess.run(["mount.exfat-fuse", device, folder], capture_output=True, check=True)
        undo.callback(output_of, "umount", folder)
        yield folder
