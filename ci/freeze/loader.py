"""How the frozen program loads its code: each piece of it when it is first used.

parts.py puts this file at the start of the program, as the module `_ai_memory_loader`. It runs
before every hook, so it imports nothing that the interpreter has not loaded already.
"""

import _thread
import builtins
import marshal
import os
import sys

TYPE_CHECKING = False  # the build takes the annotations out
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FunctionType, ModuleType
    from typing import Any

BUNDLE = sys._MEIPASS
PROGRAM = vars(sys.modules["__main__"])
LOADING = _thread.RLock()  # one definition may need another
UNPACKING = _thread.allocate_lock()  # apart, or a hook's watchdog would have to wait for it


class Archive:
    """A file of marshalled values. It stays open, since a cleaner may remove it under a server."""

    def __init__(self, name: str) -> None:
        self.file = open(BUNDLE + os.sep + name, "rb", buffering=0)  # noqa: SIM115
        self.reading = _thread.allocate_lock()

    def read(self, start: int = 0, size: int = -1) -> Any:
        with self.reading:
            self.file.seek(start)
            data = self.file.read(size)
        return marshal.loads(data)


class Definitions(dict):
    """The program's `__builtins__`, where Python looks last for a global name.

    A run uses a small share of the module's functions, classes, tables and imports. So the
    statement that defines one is carried out only when its name is first missed.
    """

    def __init__(self) -> None:
        super().__init__(vars(builtins))
        self.parts = []

    def __missing__(self, name: str) -> object:
        with LOADING:
            for archive, places in self.parts:
                if name in places and name not in PROGRAM:
                    exec(archive.read(*places[name]), PROGRAM)
        return PROGRAM[name]


def add_part(file: str, places: dict[str, tuple[int, int]]) -> None:
    """`places` tells where in the file each name's definition is."""
    DEFINITIONS.parts.append((Archive(file), places))


def first_call(*arguments: object, _own: tuple, **named: object) -> object:
    """Takes the method's real code in place of its own. That goes last, for other threads."""
    method, archive, start, size = _own
    made = {}
    exec(archive.read(start, size), method.__globals__, made)
    real = made[method.__name__]
    method.__defaults__ = real.__defaults__
    method.__kwdefaults__.update(real.__kwdefaults__ or ())
    method.__code__ = real.__code__
    return real(*arguments, **named)


def later(name: str, part: int, start: int, size: int) -> FunctionType:
    """A method that reads its code at its first call."""
    method = type(first_call)(first_call.__code__, PROGRAM, name)
    method.__kwdefaults__ = {"_own": (method, DEFINITIONS.parts[part][0], start, size)}
    return method


def compiled_pattern(key: str) -> tuple | None:
    """The arguments for `_sre.compile`, or None if the build has none."""
    archive, places = DEFINITIONS.parts[0]
    return archive.read(*places[key]) if key in places else None


class Library:
    """Imports from the zip, by an index that the build made. `zipimport` reads each twice."""

    def __init__(self) -> None:
        self.places = Archive("library.index").read()
        self.archive = Archive("library.zip")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.places:
            return None
        file = os.path.join(BUNDLE, *self.places[name][0].split("/"))
        spec = type(sys.__spec__)(name, self, origin=file)
        spec.has_location = True
        if os.path.basename(file) == "__init__.pyc":
            spec.submodule_search_locations = [os.path.dirname(file)]  # for its extension modules
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _, start, size, opening = self.places[module.__spec__.name]
        names = vars(module)
        loading = _thread.RLock()

        def load_the_rest(attribute: str) -> object:
            if attribute.startswith("__"):  # the import system asks for these
                raise AttributeError(attribute)
            with loading:
                if names.get("__getattr__") is load_the_rest:
                    whole = dict(names)  # apart, so that no other thread sees half of it
                    exec(self.archive.read(start, size), whole)
                    names.update(whole)
                    del names["__getattr__"]
            return getattr(module, attribute)

        if opening is None:
            exec(self.archive.read(start, size), names)
        else:  # see DEFERRED_MODULES in build.spec
            exec(opening, names)
            names["__getattr__"] = load_the_rest


def open_library(is_packed: bool) -> None:
    with UNPACKING:
        if any(isinstance(finder, Library) for finder in sys.meta_path):
            return
        if is_packed:
            unpack()
        sys.meta_path.insert(0, Library())


def unpack() -> None:
    import zlib

    from _ai_memory_libraries import FILES

    for name, packed in FILES.items():
        path = os.path.join(BUNDLE, *name.split("/"))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(zlib.decompress(packed))
    sys.path_importer_cache.clear()  # the finders have listed the folder already


def fill_closed_streams() -> None:
    """Or an archive would get such a stream's descriptor, and be read as the hook's input."""
    STDERR = 2
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(descriptor)


fill_closed_streams()
DEFINITIONS = Definitions()
# Python finds a global faster than it finds what is in a dictionary of our own class.
PROGRAM |= {name: value for name, value in vars(builtins).items() if not name.startswith("_")}
PROGRAM |= {"__builtins__": DEFINITIONS, "_later": later}
