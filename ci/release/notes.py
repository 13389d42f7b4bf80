"""A release's notes: how to install it, which systems it lacks, and how fast it ran on each."""

from pathlib import Path
from textwrap import indent

from ci.release.release import PLATFORMS, WINDOWS, Release


def release_notes(release: Release, folder: Path) -> str:
    """`folder` holds the `timings-PLATFORM.txt` that build.sh wrote on each system."""
    parts = ["## Install"]
    if release.downloads.keys() - {WINDOWS}:
        parts += ["Linux and macOS:", f"    curl -fsSL {release.address}/install.sh | sh"]
    if WINDOWS in release.downloads:
        parts += ["Windows, in PowerShell:", f"    irm {release.address}/install.ps1 | iex"]
    if lacking := [platform for platform in PLATFORMS if platform not in release.downloads]:
        parts.append(f"**This release has no build for {', '.join(lacking)}.**")
    parts += ["## Timings", "Measured on the shared runner that built each zip."]
    for platform in release.downloads:
        timings = (folder / f"timings-{platform}.txt").read_text("utf-8")
        parts += [f"### {platform}", indent(timings.strip(), "    ")]
    return "\n\n".join(parts) + "\n"
