"""Pack each executable into a zip with its docs and licences, and write the checksums."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
LICENCES = ROOT / "ci" / "release" / "licences"

LICENCE_FILE = re.compile(r"[^/]*\.dist-info/(?:licenses/|LICEN[CS]E|COPYING)")
SHARED_LIBRARY = re.compile(r"(?i)Python|(?!.*\.cpython-).*\.(?:dll|dylib|so(?:\.[\d.]+)?)")
EXTENSION_MODULE = re.compile(r"\w+(?:\.cpython-.*\.so|(?:\.cp.*)?\.pyd)")  # in no package
# The files in LICENCES that each shared library needs. One that isn't here stops the release.
LIBRARY_LICENCES = {
    # The last two may be built into Python or its extension modules.
    r"(?:lib)?python": ("python.txt", "python-incorporated.txt", "zlib.txt", "libmpdec.txt"),
    r"libmpdec": ("libmpdec.txt",),
    r"libz\.|zlib": ("zlib.txt",),
    r"(?:lib)?ffi": ("libffi.txt",),
    r"libexpat": ("expat.txt",),  # on macOS
    r"libuuid": ("libuuid.txt",),
    r"(?:lib)?sqlite3": ("sqlite.txt",),
    r"libssl|libcrypto": ("openssl.txt",),
    r"vcruntime": ("vcruntime.txt",),
}
GLIBC_SYMBOL = re.compile(rb"GLIBC_2\.(\d+)")
OLDEST_GLIBC = 17  # 2.17, as the manual promises. A build needs what its Python was built for.


class Contents(NamedTuple):
    version: str
    platform: str
    libraries: set[str]
    modules: set[str]
    glibc: int  # the minor version that it needs, or 0 on other systems


def unpack(executable: Path, data: Path) -> None:
    command = [str(executable), "--data-dir", str(data), "init"]
    if executable.suffix == ".exe" and sys.platform != "win32":
        command[2] = f"Z:{data}"
        command.insert(0, str(ROOT / "ci" / "wine.sh"))
    homes = dict.fromkeys(("HOME", "USERPROFILE"), str(data))
    subprocess.run(command, input=b"", stdout=subprocess.PIPE, env=os.environ | homes, check=True)


def contents_of(executable: Path) -> Contents:
    """What is really bundled, as the executable itself unpacks it."""
    with tempfile.TemporaryDirectory() as scratch:
        unpack(executable, Path(scratch))
        record = next(Path(scratch).glob("runtime/*/build.json"))
        build = json.loads(record.read_bytes())
        with zipfile.ZipFile(record.parent / build["build"] / "library.zip") as library:
            code = [name for name in build["files"] + library.namelist() if name.endswith(".pyc")]
        files = (record.parent / build["build"] / name for name in build["files"])
        glibc = [int(minor) for file in files for minor in GLIBC_SYMBOL.findall(file.read_bytes())]
    names = (name.rpartition("/")[2] for name in build["files"])
    libraries = set(filter(SHARED_LIBRARY.fullmatch, names))
    code += filter(EXTENSION_MODULE.fullmatch, build["files"])
    modules = {re.split(r"[/.]", name)[0] for name in code}
    return Contents(build["version"], record.parent.name, libraries, modules, max(glibc, default=0))


def library_licences(library: str) -> dict[str, bytes]:
    for pattern, names in LIBRARY_LICENCES.items():
        if re.match(pattern, library, re.IGNORECASE):
            return {name: (LICENCES / name).read_bytes() for name in names}
    raise SystemExit(f"{library} is bundled; add its licence to {LICENCES} and LIBRARY_LICENCES")


def package_licences(package: str) -> dict[str, bytes]:
    files = [file for file in metadata.files(package) or () if LICENCE_FILE.match(file.as_posix())]
    if not files:
        raise SystemExit(f"{package} is bundled, but its wheel has no licence file")
    return {f"{package}.txt": b"\n".join(file.read_binary() for file in files)}


def licences_for(contents: Contents) -> dict[str, bytes]:
    licences = package_licences("pyinstaller")  # its bootloader starts the program
    for library in contents.libraries:
        licences |= library_licences(library)
    providers = metadata.packages_distributions()
    for module in contents.modules - sys.stdlib_module_names:
        # A private name with no provider is ours, or from another version's standard library.
        for package in providers.get(module, [] if module.startswith("_") else [module]):
            licences |= package_licences(package)
    return licences


def pack(executable: Path, output: Path, is_release: bool) -> Path:
    contents = contents_of(executable)
    if contents.glibc > OLDEST_GLIBC:
        fault = (
            f"{executable.name} needs glibc 2.{contents.glibc}, so it is not for release. "
            f"Built with conda-forge's Python, it needs 2.{OLDEST_GLIBC}."
        )
        if is_release:
            raise SystemExit(fault)
        print(fault, file=sys.stderr)
    files = {
        "ai-memory" + (".exe" if executable.suffix == ".exe" else ""): executable.read_bytes(),
        "QUICKSTART.txt": (ROOT / "docs" / "quickstart.md").read_bytes(),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_bytes(),
        "LICENSE.txt": (ROOT / "LICENSE").read_bytes(),
    }
    manual = (ROOT / "README.md", *sorted((ROOT / "docs").iterdir()))
    files |= {page.relative_to(ROOT).as_posix(): page.read_bytes() for page in manual}
    files |= {f"licenses/{name}": text for name, text in sorted(licences_for(contents).items())}
    path = output / f"ai-memory-{contents.version}-{contents.platform}.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with no date, the same files make the same zip
            entry.external_attr = (0o100755 if name.startswith("ai-memory") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def write_checksums(zips: list[Path], path: Path) -> None:
    lines = (f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in zips)
    path.write_bytes("".join(lines).encode())


def main() -> None:
    built = [path for path in ROOT.glob("dist/*") if path.name in ("ai-memory", "ai-memory.exe")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executables", nargs="*", type=Path, default=sorted(built))
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    parser.add_argument("--release", action="store_true", help="refuse what needs a newer glibc")
    options = parser.parse_args()
    if not options.executables:
        parser.error("dist/ holds no executable; run `make build`")
    options.output.mkdir(parents=True, exist_ok=True)
    zips = [pack(path.resolve(), options.output, options.release) for path in options.executables]
    write_checksums(zips, options.output / "SHA256SUMS")
    print(*zips, sep="\n")


if __name__ == "__main__":
    main()
