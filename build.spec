"""Freeze ai_memory.py into one executable: `pyinstaller build.spec`.

A stock one-file build unpacks all of itself at every launch. This one unpacks only what a hook
needs, and carries the rest compressed inside its archive, which is read in place. The rest
includes a second launcher, so that the unpacked whole can be copied to `runtime/` and started
from there with no unpacking at all. docs/architecture.md has the reasons.

The module's code is stored definition by definition, for ci/freeze/loader.py to load on first use.

`pyinstaller build.spec -- --floor` freezes an empty program the same way, for `make bench`.
"""

import __future__

import _sre
import ast
import builtins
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
from unittest import mock

from PyInstaller.config import CONF

SOURCE = Path(SPECPATH) / "ai_memory.py"
LOADER = Path(SPECPATH) / "ci" / "freeze" / "loader.py"
WORK = Path(workpath) / "parts"
WINDOWS = sys.platform == "win32"
ANSWERS_CODE = "ai-memory-answers.code"
COMMANDS_CODE = "ai-memory-commands.code"
BODIES = ".bodies"
PYC_HEADER = 16  # bytes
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
# The program's first piece of code, whose names are looked up only once the loader is in place.
OPENING = """\
sys.modules["_ai_memory_loader"] = _loader = type(sys)("_ai_memory_loader")
exec(marshal.loads({loader!r}), vars(_loader))
exec(marshal.loads({part!r}), globals())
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


def without_annotations(nodes: list[ast.stmt]) -> list[ast.stmt]:
    for node in ast.walk(ast.Module(nodes, [])):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return nodes


class Part:
    """A stretch of the module: the statements that run at once, and an archive of the others."""

    def __init__(self, number: int, nodes: list[ast.stmt], module: list[ast.stmt]) -> None:
        self.number = number
        self.archive = bytearray()
        self.places: dict[str, tuple[int, int]] = {}
        self.lines = {name: node.lineno for node in module for name in names_defined(node)}
        self.at_once = [left for node in nodes for left in self.take(node)]

    def store(self, data: bytes) -> tuple[int, int]:
        self.archive += data
        return len(self.archive) - len(data), len(data)

    def take(self, node: ast.stmt) -> list[ast.stmt]:
        """Store a definition, or return it if it must run at once."""
        if isinstance(node, ast.ClassDef):
            node.body = [*map(self.deferred, node.body)]
        names = names_defined(node)
        if hidden := vars(builtins).keys() & names:
            raise SystemExit(f"{hidden} would never be missed, as Python has it too; rename it")
        if not names or self.registers_itself(node) or is_constant(node):
            return [node]
        needed = sorted(self.types_of_fields(node))
        before = [ast.parse(name).body[0] for name in needed if self.lines[name] < node.lineno]
        after = [ast.parse(name).body[0] for name in needed if self.lines[name] > node.lineno]
        place = self.store(marshalled([*before, node, *after]))
        self.places |= dict.fromkeys(names, place)
        return []

    def registers_itself(self, node: ast.stmt) -> bool:
        """As it does if one of the module's own functions decorates it."""
        decorators = getattr(node, "decorator_list", ())
        return any(ast.unparse(getattr(d, "func", d)) in self.lines for d in decorators)

    def types_of_fields(self, node: ast.stmt) -> set[str]:
        """msgspec looks these up in the module, and not through its `__builtins__`."""
        classes = (own for own in ast.walk(node) if isinstance(own, ast.ClassDef) and own.bases)
        fields = (field for own in classes for field in own.body)
        types = (field.annotation for field in fields if isinstance(field, ast.AnnAssign))
        names = (own.id for kind in types for own in ast.walk(kind) if isinstance(own, ast.Name))
        return self.lines.keys() & names

    def deferred(self, method: ast.stmt) -> ast.stmt:
        if not isinstance(method, ast.FunctionDef) or not can_wait(method):
            return method
        wrapper = "staticmethod" if method.decorator_list else ""
        method.decorator_list = []
        start, size = self.store(marshalled([method]))
        call = f"_later({method.name!r}, {self.number}, {start}, {size})"
        return ast.parse(f"{method.name} = {wrapper}({call})").body[0]

    def files(self, name: str, ending: str = "") -> dict[str, bytes]:
        places = marshal.dumps(self.places)  # as a literal, a large table is slow to build
        opening = ast.parse(f"_loader.add_part({name + BODIES!r}, marshal.loads({places!r}))")
        code = marshalled([*opening.body, *self.at_once, *ast.parse(ending).body])
        return {name: code, name + BODIES: bytes(self.archive)}


def names_defined(node: ast.stmt) -> list[str]:
    """None for a statement that may do more than define them."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        # A submodule's import can't wait, since its package's name may be there already.
        has_submodule = any("." in alias.name for alias in node.names)
        return [] if has_submodule else [alias.asname or alias.name for alias in node.names]
    if isinstance(node, ast.AnnAssign):
        return [node.target.id]
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        return [target.id for target in node.targets]
    return []


def is_constant(node: ast.stmt) -> bool:
    return isinstance(getattr(node, "value", None), ast.Constant)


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


def code_parts() -> dict[str, bytes]:
    """The module's code in three, cut after each gate: an `if __name__ == "__main__"`."""
    body = ast.parse(SOURCE.read_text(encoding="utf-8")).body
    body = [node for node in body if getattr(node, "module", "") != "__future__"]
    tests = [ast.unparse(node.test) if isinstance(node, ast.If) else "" for node in body]
    first, second, _ = (n + 1 for n, test in enumerate(tests) if test == "__name__ == '__main__'")
    hook = Part(0, without_annotations(body[:first]), body)
    for source, arguments in compiled_patterns().items():
        hook.places[ai_memory.digest(source)] = hook.store(arguments)
    files = hook.files(ai_memory.HOOK_CODE, ending=f"_load({ANSWERS_CODE!r})")
    files |= Part(1, without_annotations(body[first:second]), body).files(ANSWERS_CODE)
    files |= Part(2, body[second:], body).files(COMMANDS_CODE)
    loader = marshal.dumps(compile(LOADER.read_bytes(), LOADER.name, "exec", optimize=2))
    opening = OPENING.format(loader=loader, part=files[ai_memory.HOOK_CODE])
    return files | {ai_memory.HOOK_CODE: marshalled(ast.parse(opening).body)}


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
