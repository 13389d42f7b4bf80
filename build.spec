"""Freeze ai_memory.py into one executable: `pyinstaller build.spec`.

A stock one-file build unpacks all of itself at every launch. This one unpacks only what a hook
needs, and carries the rest compressed inside its archive, which is read in place. The rest
includes a second launcher, so that the unpacked whole can be copied to `runtime/` and started
from there with no unpacking at all. docs/architecture.md has the reasons.

`pyinstaller build.spec -- --floor` freezes an empty program the same way, for `make bench`.
"""

import __future__

import _sre
import ast
import hashlib
import importlib.util
import io
import itertools
import marshal
import os
import re
import sys
import zipfile
import zlib
from pathlib import Path
from unittest import mock

from PyInstaller.config import CONF

SOURCE = Path(SPECPATH) / "ai_memory.py"
WORK = Path(workpath) / "parts"
WINDOWS = sys.platform == "win32"
ANSWERS_CODE = "ai-memory-answers.code"
COMMANDS_CODE = "ai-memory-commands.code"
BODIES = ".bodies"
STRIP = sys.platform == "linux"

sys.path.insert(0, SPECPATH)
import ai_memory  # noqa: E402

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
# A function that reads its real code at its first call. The code goes last, for other threads. The
# file stays open, since a cleaner may empty the temporary folder under a server.
LATER = f"""\
import _thread
_reading = _thread.allocate_lock()
def _open_bodies(name):
    global _bodies
    _bodies = open(sys._MEIPASS + {os.sep!r} + name, "rb", buffering=0)
def _first_call(*arguments, _own, **named):
    function, file, start, size = _own
    with _reading:
        file.seek(start)
        code = file.read(size)
    exec(marshal.loads(code), globals(), made := dict())
    real = made[function.__name__]
    function.__defaults__ = real.__defaults__
    function.__kwdefaults__.update(real.__kwdefaults__ or ())
    function.__code__ = real.__code__
    return real(*arguments, **named)
def _later(name, start, size, new=type(_first_call), stub=_first_call.__code__, names=globals()):
    function = new(stub, names, name)
    function.__kwdefaults__ = dict(_own=(function, _bodies, start, size))
    return function
"""
# What the launcher and a hook load. Windows builds have these extension modules built in.
CORE_BINARIES = re.compile(
    r"(?i)(?:libpython|python3|Python$|libz\.|zlib|vcruntime"
    r"|(?:_struct|_json|_blake2|fcntl)\.)"
)
# All that the interpreter imports from a file as it starts, and the codec of pages, for which a
# command would otherwise open the library's zip. The rest is frozen into the interpreter.
STARTUP_MODULES = re.compile(r"encodings/(?:__init__|aliases|utf_8|utf_8_sig|ascii|latin_1)\.pyc")
# These stay out of the zip, from which Python reads and unmarshals each module twice.
EVERY_COMMANDS_MODULES = set(
    "__future__ _weakrefset argparse collections contextlib contextvars copyreg datetime"
    " decimal enum fnmatch functools gettext heapq importlib ipaddress json keyword locale numbers"
    " operator pathlib platform portalocker re reprlib sqlite3 textwrap threading tomllib types"
    " typing urllib uuid warnings".split()
)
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


def without_annotations(nodes: list[ast.stmt]) -> list[ast.stmt]:
    for node in ast.walk(ast.Module(nodes, [])):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return [node for node in nodes if getattr(node, "module", "") != "__future__"]


def deferred(nodes: list[ast.stmt], bodies: bytearray) -> list[ast.stmt]:
    """With each plain function moved to `bodies` until it is called. A run calls few of them."""
    kept = []
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            node.body = deferred(node.body, bodies)
        elif isinstance(node, ast.FunctionDef) and can_wait(node):
            wrapper = "staticmethod" if node.decorator_list else ""
            node.decorator_list = []
            code = marshalled([node])
            call = f"{node.name} = {wrapper}(_later({node.name!r}, {len(bodies)}, {len(code)}))"
            node = ast.parse(call).body[0]
            bodies += code
        kept.append(node)
    return kept


def can_wait(function: ast.FunctionDef) -> bool:
    """A decorator may read it at once, `super` needs its class, and a default its scope.

    From Python 3.13, a plain function that takes on a generator's code prints a warning.
    """
    if any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function)):
        return False
    names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    defaults = filter(None, (*function.args.defaults, *function.args.kw_defaults))
    is_constant = all(isinstance(default, ast.Constant) for default in defaults)
    decorators = {*map(ast.unparse, function.decorator_list)} - {"staticmethod"}
    return is_constant and not decorators and "super" not in names


def marshalled(nodes: list[ast.stmt]) -> bytes:
    flags = __future__.annotations.compiler_flag
    return marshal.dumps(compile(ast.Module(nodes, []), SOURCE.name, "exec", flags, optimize=2))


def joined(parts: dict[str, bytes]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """One file of them all, and each one's start and size in it."""
    starts = itertools.accumulate(map(len, parts.values()), initial=0)
    places = {name: (next(starts), len(part)) for name, part in parts.items()}
    return b"".join(parts.values()), places


def code_parts() -> dict[str, bytes]:
    """The module's code in three, cut after each gate: an `if __name__ == "__main__"`."""
    body = ast.parse(SOURCE.read_text(encoding="utf-8")).body
    tests = [ast.unparse(node.test) if isinstance(node, ast.If) else "" for node in body]
    first, second, _ = (n + 1 for n, test in enumerate(tests) if test == "__name__ == '__main__'")
    parts = {  # what comes before, the part itself, and what follows it
        ai_memory.HOOK_CODE: (LATER, body[:first], f"_load({ANSWERS_CODE!r})"),
        ANSWERS_CODE: ("", body[first:second], ""),
        COMMANDS_CODE: ("", body[second:], ""),
    }
    files = {}
    for name, (before, nodes, after) in parts.items():
        bodies = bytearray()
        nodes = deferred(nodes if name == COMMANDS_CODE else without_annotations(nodes), bodies)
        opening = ast.parse(f"{before}_open_bodies({name + BODIES!r})").body
        files[name] = marshalled([*opening, *nodes, *ast.parse(after).body])
        files[name + BODIES] = bytes(bodies)
    return files


def engine_arguments(source: str) -> bytes:
    """Those with which `re` would call its engine. Raises if they don't give the same pattern."""
    with mock.patch("_sre.compile") as engine:
        re._compiler.compile(source)
    _, flags, code, groups, names, order = engine.call_args.args
    arguments = marshal.dumps((int(flags), [*map(int, code)], groups, names, order))
    if _sre.compile(source, *marshal.loads(arguments)) != re.compile(source):
        raise ValueError(f"{source!r} came out differently")
    return arguments


def compiled_patterns() -> dict[str, bytes]:
    try:
        return {source: engine_arguments(source) for source in ai_memory.Regex.sources}
    except (AttributeError, TypeError, ValueError) as error:
        print(f"WARNING: hooks will import `re`, and be slower: {error!r}", file=sys.stderr)
        return {}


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
    # A package can't be partly in a zip, and an extension module can't be in one at all.
    mixed = {Path(name).parts[0] for name, _, _ in analysis.binaries}
    loose = {}
    for name in [*files]:
        package = name.partition("/")[0].removesuffix(".pyc")
        if package in mixed:
            loose[name] = files.pop(name)
        elif package in EVERY_COMMANDS_MODULES:  # apart, as each start examines the top folder
            loose[f"modules/{name}"] = files.pop(name)
    return zipped(startup), {"library.zip": zipped(files), **loose}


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
    patterns = {ai_memory.digest(source): data for source, data in compiled_patterns().items()}
    code[ai_memory.PATTERNS], places = joined(patterns)
    facts = f"LIBRARY_FOLDER = {folder!r}\nPATTERN_PLACES = {places!r}\n"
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


analysis = Analysis(
    [str(SOURCE)], excludes=[*UNUSED_MODULES, "_ai_memory_build", "_ai_memory_libraries"]
)
CONF["code_cache"] = {}  # PYZ looks for Analysis' own lists there, and ours are new ones
# Windows 10 and later have the C runtime, and ignore a bundled one.
analysis.binaries = [e for e in analysis.binaries if not e[0].startswith(("api-ms-", "ucrtbase"))]
core = [entry for entry in analysis.binaries if CORE_BINARIES.match(Path(entry[0]).name)]
startup, library = python_modules(analysis)
if "--floor" in sys.argv:
    build_floor(core, startup)
else:
    build(analysis, core, startup, library)
