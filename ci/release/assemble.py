"""Gather what a release publishes: the zips that were built, the ways to install them, and notes.

It writes OUTPUT/files/, all of which is attached to the release, and OUTPUT/notes.md.
"""

import argparse
import shutil
from pathlib import Path

from ci.release.notes import release_notes
from ci.release.release import release_in
from ci.release.routes import route_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, help="the folder with each system's zip and timings")
    parser.add_argument("output", type=Path, help="a folder that is not there yet")
    parser.add_argument("--repository", required=True, help="https://HOST/OWNER/NAME")
    parser.add_argument("--tag", default="", help="fail unless the zips are of this version")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} is there already, and its old files would be published")

    release = release_in(options.builds, options.repository, options.tag)
    texts = route_files(release) | {"SHA256SUMS": release.checksums()}
    notes = release_notes(release, options.builds)
    (files := options.output / "files").mkdir(parents=True)
    for download in release.downloads.values():
        shutil.copyfile(options.builds / download.name, files / download.name)
    for name, text in texts.items():
        (files / name).write_bytes(text.encode())
    (options.output / "notes.md").write_bytes(notes.encode())


if __name__ == "__main__":
    main()
