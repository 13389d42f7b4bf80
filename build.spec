"""Freeze ai_memory.py into one executable: `pyinstaller build.spec`.

A stock one-file build unpacks all of itself at every launch. This one unpacks only what a hook
needs, and carries the rest compressed inside its archive, which is read in place. The rest
includes a second launcher, so that the unpacked whole can be copied to `runtime/` and started
from there with no unpacking at all. docs/architecture.md has the reasons.

ci/freeze/ cuts the module's code into pieces, and loads each on first use.

`pyinstaller build.spec -- --floor` freezes an empty program the same way, for `make bench`.
"""

import hashlib
import importlib.util
import io
import marshal
import os
import platform
import re
import sys
import zipfile
import zlib
from pathlib import Path

from PyInstaller.config import CONF

SOURCE = Path(SPECPATH) / "ai_memory.py"
WORK = Path(workpath) / "parts"
WINDOWS = sys.platform == "win32"
PYC_HEADER = 16  # bytes
STRIP = sys.platform == "linux"

sys.path.insert(0, SPECPATH)
import ai_memory  # noqa: E402
from ci.freeze.parts import BODIES, COMMANDS_CODE, code_parts  # noqa: E402

# Both launchers hold only this, the same in every version. An upgrade can then replace the
# runtime's launcher while a hook is halfway through reading it.
STUB = f"""\
import gc, marshal, sys
def _load(name):
    with open(sys._MEIPASS + {os.sep!r} + name, "rb", buffering=0) as file:
        code = marshal.loads(file.read())
    exec(code, globals())
gc.disable()  # a hook is over before a collection could pay; commands turn it on again
_load({ai_memory.HOOK_CODE!r})
_load({COMMANDS_CODE!r})
"""
# What the launcher and a hook load. Windows builds have these extension modules built in.
CORE_BINARIES = re.compile(
    r"(?i)(?:libpython|python3|Python$|libz\.|zlib|vcruntime"
    r"|(?:_struct|_json|_blake2|fcntl)\.)"
)
# All that the interpreter imports from a file as it starts. The rest is frozen into it.
STARTUP_MODULES = re.compile(r"encodings/(?:__init__|aliases|utf_8|utf_8_sig|ascii|latin_1)\.pyc")
# Libraries import these for the sake of calls that few commands make. Each starts out as the code
# given here, and is loaded when it is asked for more.
DEFERRED_MODULES = {
    **dict.fromkeys("ipaddress msgspec.inspect msgspec.json msgspec.toml msgspec.yaml".split(), ""),
    "platform": f"def system(): return {platform.system()!r}",  # for uuid
    "gettext": (  # for argparse, of which no translation is bundled
        "def gettext(text): return text\n"
        "def ngettext(one, several, number): return one if number == 1 else several"
    ),
}
# It only gathers names from its package, and with them importlib.metadata, email and logging,
# which take as long as the rest of a command. We import the few modules that we use by name.
EMPTIED_MODULES = ("portalocker",)
UNUSED_MODULES = [
    *("_pydecimal", "_hashlib", "_wmi", "bz2", "lzma", "readline", "tkinter"),
    *("asyncio", "multiprocessing", "pydoc", "unittest", "doctest", "pdb"),
    # On macOS truststore asks for the system's version, which is kept in an XML file.
    *(() if sys.platform == "darwin" else ("xml",)),
    *(("psutil",) if sys.platform == "linux" else ()),
    # portalocker takes pywin32 where the tests' packages have brought it, and does without it.
    *("pywintypes", "win32con", "win32file", "winerror"),
    *(
        "attr",
        "attrs",
        "redis",
        "tomli_w",
        "_ruamel_yaml",
        "yaml",
        "brotli",
        "h2",
        "socks",
        "OpenSSL",
        "cryptography",
        "idna",
        "linkify_it",
        "setuptools",
        "typing_extensions",
    ),
    *("_codecs_cn", "_codecs_hk", "_codecs_iso2022", "_codecs_jp", "_codecs_kr", "_codecs_tw"),
]
UNCOMPRESSED = dict.fromkeys(
    ("BINARY", "DATA", "EXECUTABLE", "EXTENSION", "PYMODULE", "PYSOURCE", "PYZ"), False
)


def write_part(name: str, data: bytes) -> str:
    path = WORK / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


def as_pyc(code: object) -> bytes:
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def zipped(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return buffer.getvalue()


def python_modules(analysis: Analysis) -> tuple[bytes, dict[str, bytes]]:
    """A zip of the bytecode that the interpreter starts with, and the files for all the rest."""
    base = next(source for name, source, _ in analysis.datas if name == "base_library.zip")
    with zipfile.ZipFile(base) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    for module, source, _ in analysis.pure:
        name = module.replace(".", "/") + ("/__init__" if source.endswith("__init__.py") else "")
        if source.endswith(".py") and module not in EMPTIED_MODULES:
            code = compile(Path(source).read_bytes(), name + ".py", "exec", optimize=2)
            files[name + ".pyc"] = as_pyc(code)
        else:  # or a namespace package, which a zip can only hold as a plain one
            files[module.replace(".", "/") + "/__init__.pyc"] = as_pyc(compile("", name, "exec"))
    startup = {name: files.pop(name) for name in [*files] if STARTUP_MODULES.fullmatch(name)}
    library = zipped(files)
    return zipped(startup), {"library.zip": library, "library.index": index_of(library)}


def index_of(library: bytes) -> bytes:
    """Each module's file, the start and size of its code in the zip, and what stands in for it."""
    places = {}
    for entry in zipfile.ZipFile(io.BytesIO(library)).infolist():
        module = entry.filename.removesuffix(".pyc").removesuffix("/__init__").replace("/", ".")
        start = entry.header_offset + len(entry.FileHeader()) + PYC_HEADER
        opening = DEFERRED_MODULES.get(module)
        opening = None if opening is None else compile(opening, module, "exec")
        places[module] = (entry.filename, start, entry.file_size - PYC_HEADER, opening)
    return marshal.dumps(places)


def binary_data(name: str, source: str, kind: str) -> bytes:
    from PyInstaller.building.utils import process_collected_binary

    return Path(process_collected_binary(source, name, use_strip=STRIP)).read_bytes()


def version_information() -> object:
    from PyInstaller.utils.win32 import versioninfo as info

    numbers = (*map(int, ai_memory.__version__.split(".")), 0)
    texts = {
        "ProductName": "ai-memory",
        "FileDescription": "ai-memory: one shared memory for coding agents",
        "ProductVersion": ai_memory.__version__,
        "FileVersion": ai_memory.__version__,
        "OriginalFilename": "ai-memory.exe",
        "LegalCopyright": "The ai-memory authors, MIT licence",
    }
    table = info.StringTable("040904B0", [info.StringStruct(*pair) for pair in texts.items()])
    language = info.VarFileInfo([info.VarStruct("Translation", [0x409, 1200])])
    return info.VSVersionInfo(
        info.FixedFileInfo(numbers, numbers), [info.StringFileInfo([table]), language]
    )


def executable(name: str, script: str, modules: list, files: list, **options: object) -> EXE:
    """No run-time hooks, no compression, no UPX, and UTF-8 whatever the code page."""
    return EXE(
        PYZ(modules),
        [("start", write_part("start.py", script.encode()), "PYSOURCE")],
        files,
        [("X utf8", None, "OPTION")],
        name=name,
        cdict=UNCOMPRESSED,
        strip=STRIP,
        upx=False,
        console=True,
        version=version_information() if WINDOWS else None,
        **options,
    )


def as_data(files: dict[str, bytes]) -> list:
    return [(name, write_part(name, data), "DATA") for name, data in files.items()]


def build(analysis: Analysis, core: list, startup: bytes, library: dict[str, bytes]) -> None:
    rest = {e[0]: binary_data(*e) for e in analysis.binaries if e not in core}
    code = code_parts()
    rest |= library | {name: code.pop(name) for name in (COMMANDS_CODE, COMMANDS_CODE + BODIES)}
    contents = [sys.version.encode(), *code.values(), *rest.values()]
    folder = "lib-" + hashlib.sha256(b"".join(contents)).hexdigest()[:12]
    facts = f"LIBRARY_FOLDER = {folder!r}\n"
    code["_ai_memory_build.pyc"] = as_pyc(compile(facts, "_ai_memory_build", "exec"))
    launcher = executable(
        "launcher", STUB, [], [], exclude_binaries=True, contents_directory=folder
    )
    rest["launcher"] = Path(launcher.name).read_bytes()
    packed = {name: zlib.compress(data, 6) for name, data in rest.items()}
    carrier = write_part("_ai_memory_libraries.py", f"FILES = {packed!r}\n".encode())
    modules = [("_ai_memory_libraries", carrier, "PYMODULE")]
    executable("ai-memory", STUB, modules, as_data(code | {"base_library.zip": startup}) + core)


def build_floor(core: list, startup: bytes) -> None:
    files = as_data({"base_library.zip": startup}) + core
    empty = executable("empty", "", [], [], exclude_binaries=True)
    COLLECT(empty, files, name="empty", strip=STRIP, upx=False)


analysis = Analysis([str(SOURCE)], excludes=UNUSED_MODULES)
CONF["code_cache"] = {}  # PYZ looks for Analysis' own lists there, and ours are new ones
# Windows 10 and later have the C runtime, and ignore a bundled one.
analysis.binaries = [e for e in analysis.binaries if not e[0].startswith(("api-ms-", "ucrtbase"))]
core = [entry for entry in analysis.binaries if CORE_BINARIES.match(Path(entry[0]).name)]
startup, library = python_modules(analysis)
if "--floor" in sys.argv:
    build_floor(core, startup)
else:
    build(analysis, core, startup, library)
