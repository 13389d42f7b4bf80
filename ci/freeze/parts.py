"""Cuts the module's code into the files that loader.py reads, definition by definition."""

import __future__

import _sre
import ast
import builtins
import marshal
import re
import sys
from pathlib import Path
from unittest import mock

import ai_memory

SOURCE = Path(ai_memory.__file__)
LOADER = Path(__file__).with_name("loader.py")
ANSWERS_CODE = "ai-memory-answers.code"
COMMANDS_CODE = "ai-memory-commands.code"
BODIES = ".bodies"
# The program's first piece of code, whose names are looked up only once the loader is in place.
OPENING = """\
sys.modules["_ai_memory_loader"] = _loader = type(sys)("_ai_memory_loader")
exec(marshal.loads({loader!r}), vars(_loader))
exec(marshal.loads({part!r}), globals())
"""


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
    has_plain_defaults = all(isinstance(default, ast.Constant) for default in defaults)
    decorators = {*map(ast.unparse, function.decorator_list)} - {"staticmethod"}
    return has_plain_defaults and not decorators and "super" not in names


def marshalled(nodes: list[ast.stmt], source: Path = SOURCE) -> bytes:
    flags = __future__.annotations.compiler_flag
    return marshal.dumps(compile(ast.Module(nodes, []), source.name, "exec", flags, optimize=2))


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
    loader = marshalled(without_annotations(ast.parse(LOADER.read_bytes()).body), LOADER)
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
