"""The facts of one release, from which its scripts, manifests and notes are made."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

WINDOWS = "windows-x86_64"
PLATFORMS = ("linux-x86_64", "macos-arm64", "macos-x86_64", WINDOWS)
SUMMARY = "One shared memory for coding agents"

# Both go between quotation marks in five languages, so neither may hold anything to escape.
ZIP_NAME = re.compile(rf"ai-memory-(\d[\w.+-]*)-({'|'.join(PLATFORMS)})\.zip", re.ASCII)
REPOSITORY = re.compile(r"https?://[\w.:-]+/([\w-]+)/[\w.-]+", re.ASCII)


class Download(NamedTuple):
    name: str
    url: str
    sha256: str


class Release(NamedTuple):
    repository: str
    owner: str
    version: str
    address: str  # of the folder that holds its files
    downloads: dict[str, Download]  # by platform; one whose build failed is not here

    def checksums(self) -> str:
        return "".join(f"{file.sha256}  {file.name}\n" for file in self.downloads.values())


def release_in(folder: Path, repository: str, tag: str = "") -> Release:
    if not (place := REPOSITORY.fullmatch(repository)):
        raise SystemExit(f"{repository} is not an address like https://HOST/OWNER/NAME")
    zips = [
        name for path in sorted(folder.glob("*.zip")) if (name := ZIP_NAME.fullmatch(path.name))
    ]
    versions = sorted({name[1] for name in zips})
    if len(versions) != 1:
        raise SystemExit(
            f"{folder} must hold the zips of one version, and has {versions or 'none'}"
        )
    [version] = versions
    if tag and tag != f"v{version}":
        raise SystemExit(f"the tag is {tag}, but the zips are of version {version}")
    address = f"{repository}/releases/download/v{version}"
    downloads = {}
    for name in zips:
        sha256 = hashlib.sha256((folder / name[0]).read_bytes()).hexdigest()
        downloads[name[2]] = Download(name[0], f"{address}/{name[0]}", sha256)
    return Release(repository, place[1], version, address, downloads)
