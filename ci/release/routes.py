"""The ways to install a release: two scripts, and the files for Homebrew, Scoop and winget."""

import json
import re
from pathlib import Path

from ci.release.release import SUMMARY, WINDOWS, Release

TEMPLATES = Path(__file__).with_name("templates")
WINGET_SCHEMA = "1.10.0"
AFTER_INSTALLING = (
    "Run `ai-memory init` to connect your agents{}. Their hooks run a copy of the program, so run "
    "`ai-memory uninstall --apply` before you remove this package."
)


def filled(template: str, release: Release, **more: str) -> str:
    facts = {"SUMMARY": SUMMARY, "REPOSITORY": release.repository, "VERSION": release.version}
    facts |= {"DOWNLOADS": release.address, **more}
    text = (TEMPLATES / template).read_text("ascii")  # PowerShell 5.1 would misread any other
    return re.sub(r"@([A-Z_0-9]+)@", lambda found: facts[found[1]], text)


def homebrew_source(release: Release, system: str, machine: str) -> list[str]:
    """Homebrew refuses a tap whose formula lacks a URL on any system. So one with no build names
    another's zip, and a requirement that it can't meet."""
    built = [platform for platform in release.downloads if platform != WINDOWS]
    on_this_system = [platform for platform in built if platform.startswith(system)]
    if (platform := f"{system}-{machine}") in built:
        refusal = []
    elif on_this_system:
        platform = on_this_system[0]
        refusal = [f"depends_on arch: :{platform.partition('-')[2]}"]
    else:
        platform = built[0]
        refusal = [f"depends_on :{platform.partition('-')[0]}"]
    download = release.downloads[platform]
    return [f'url "{download.url}"', f'sha256 "{download.sha256}"', *refusal]


def homebrew_formula(release: Release) -> str:
    blocks = []
    for system in ("macos", "linux"):
        lines = [f"  on_{system} do"]
        for processor, machine in (("arm", "arm64"), ("intel", "x86_64")):
            source = (f"      {line}" for line in homebrew_source(release, system, machine))
            lines += [f"    on_{processor} do", *source, "    end"]
        blocks.append("\n".join([*lines, "  end"]))
    return filled("ai-memory.rb", release, HOMEBREW_SOURCES="\n\n".join(blocks))


def scoop_manifest(release: Release) -> str:
    download = release.downloads[WINDOWS]
    manifest = {
        "version": release.version,
        "description": SUMMARY,
        "homepage": release.repository,
        "license": "MIT",
        "architecture": {"64bit": {"url": download.url, "hash": download.sha256}},
        # `bin` would make a shim, which `init` takes for another program of the same name.
        "env_add_path": ".",
        # Into a pipe, `init` asks nothing and edits no settings. It only renews what hooks run.
        "post_install": '& "$dir\\ai-memory.exe" init | Out-Null',
        "notes": AFTER_INSTALLING.format(""),
    }
    return json.dumps(manifest, indent=4) + "\n"


def winget_manifests(release: Release) -> dict[str, str]:
    download = release.downloads[WINDOWS]
    package = f"{release.owner[:32]}.ai-memory"  # the most that winget allows in each part
    installer = {
        "Architecture": "x64",
        "InstallerUrl": download.url,
        "InstallerSha256": download.sha256.upper(),
    }
    parts = {
        ("version", ""): {"DefaultLocale": "en-US"},
        ("installer", ".installer"): {
            "InstallerType": "zip",
            "NestedInstallerType": "portable",
            "NestedInstallerFiles": [{"RelativeFilePath": "ai-memory.exe"}],
            "Installers": [installer],
        },
        ("defaultLocale", ".locale.en-US"): {
            "PackageLocale": "en-US",
            "Publisher": "The ai-memory authors",
            "PackageName": "ai-memory",
            "PackageUrl": release.repository,
            "License": "MIT",
            "ShortDescription": SUMMARY,
            "InstallationNotes": AFTER_INSTALLING.format(", and again after each upgrade"),
        },
    }
    manifests = {}
    for (kind, ending), fields in parts.items():
        schema = f"https://aka.ms/winget-manifest.{kind}.{WINGET_SCHEMA}.schema.json"
        whole = {"PackageIdentifier": package, "PackageVersion": release.version, **fields}
        whole |= {"ManifestType": kind, "ManifestVersion": WINGET_SCHEMA}
        lines = [f"# yaml-language-server: $schema={schema}", "", *yaml_lines(whole)]
        manifests[f"{package}{ending}.yaml"] = "\n".join(lines) + "\n"
    return manifests


def yaml_lines(fields: dict) -> list[str]:
    """Strings and lists of tables are all that winget needs, so releasing installs no library."""
    lines = []
    for key, value in fields.items():
        if isinstance(value, str):
            lines.append(f"{key}: {json.dumps(value)}")
        else:
            lines.append(f"{key}:")
            for first, *rest in map(yaml_lines, value):
                lines += [f"- {first}", *(f"  {line}" for line in rest)]
    return lines


def route_files(release: Release) -> dict[str, str]:
    """A route is left out when none of the systems that it serves was built."""
    files = {}
    if release.downloads.keys() - {WINDOWS}:
        files["install.sh"] = filled("install.sh", release, CHECKSUMS="\n" + release.checksums())
        files["ai-memory.rb"] = homebrew_formula(release)
    if download := release.downloads.get(WINDOWS):
        facts = {"WINDOWS_URL": download.url, "WINDOWS_SHA256": download.sha256}
        files["install.ps1"] = filled("install.ps1", release, **facts)
        files["ai-memory.json"] = scoop_manifest(release)
        files |= winget_manifests(release)
    return files
