"""Fails if the module has outgrown its budget, or has a function with too many branches."""

import ast
import sys
from pathlib import Path

from radon.complexity import cc_visit
from radon.visitors import Function

SOURCE = Path(__file__).resolve().parent.parent / "ai_memory.py"
# Lower these as the module shrinks. New code is paid for by design, and never by dense lines.
MOST_LINES = 28_465
MOST_NAMES = 1_400
HIGHEST_COMPLEXITY = 20  # as radon counts it


def top_level_names(source: str) -> set[str]:
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def main() -> int:
    source = SOURCE.read_text(encoding="utf-8")
    functions = [block for block in cc_visit(source) if isinstance(block, Function)]
    functions += [inner for function in functions for inner in function.closures]
    measures = {
        "lines": (source.count("\n"), MOST_LINES),
        "top-level names": (len(top_level_names(source)), MOST_NAMES),
        "as the highest complexity": (max(f.complexity for f in functions), HIGHEST_COMPLEXITY),
    }
    for name, (measured, most) in measures.items():
        print(f"{measured:,} {name}, of at most {most:,}")
    for function in functions:
        if function.complexity > HIGHEST_COMPLEXITY:
            print(f"{SOURCE.name}:{function.lineno}: {function.fullname} {function.complexity}")
    return 1 if any(measured > most for measured, most in measures.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
