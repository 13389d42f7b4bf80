"""Write the manual's tables of commands, tools and routes from their declarations: `make manual`.

A page has a comment such as `<!-- generated:tools -->` before each, and `<!-- /generated -->`
after it. All between the two is replaced.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import ai_memory

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGES = (DOCS / "commands.md", DOCS / "api.md")
GENERATED = re.compile(r"(?s)(<!-- generated:(\w+) -->\n).*?(?=<!-- /generated -->)")
# The table of common flags explains these.
COMMON = set(
    "--project --global --all-projects --json --apply --dry-run --confirm --agent --client"
    " --since --until --file --branch --event --namespace".split()
)
# Where one of them means something of its own.
UNCOMMON = {("reflect", "--agent"), ("reflect", "--all-projects"), ("sync", "--confirm")}
METAVARS = dict.fromkeys(("project", "agent", "client", "branch", "namespace"), "NAME")
METAVARS |= dict.fromkeys(("limit", "days", "runs", "sessions", "batches"), "N")
METAVARS |= {"ttl": "SECONDS"}


def table(*rows: Iterable[str]) -> str:
    heading, *body = (f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in rows)
    return "\n".join((heading, re.sub(r"[^|]+", " --- ", heading), *body))


def usage_of(spellings: str, settings: dict) -> tuple[str, str]:
    """An argument's name, and how it is written in a call."""
    choices = "\\|".join(settings.get("choices", ()))
    if not spellings.startswith("-"):
        name = settings.get("metavar", spellings.upper())
        is_optional = settings.get("nargs") in ("?", "*", argparse.REMAINDER)
        return name, f"[{choices or name}]" if is_optional else choices or name
    name = re.search(r"--[\w-]+", spellings)[0]
    value = choices or settings.get("metavar", METAVARS.get(name[2:], name[2:].upper()))
    value = value if choices else value.replace("|", "\\|")
    value = f"[{value}]" if settings.get("nargs") == "?" else value
    call = name if settings.get("action") == "store_true" else f"{name} {value}"
    return name, call if settings.get("required") else f"[{call}]"


def command_row(name: str) -> tuple[str, str]:
    command = ai_memory.COMMANDS[name]
    calls, notes = [name], [command.summary[0].upper() + command.summary[1:]]
    for spellings, settings in command.flags().items():
        if settings.get("help") != argparse.SUPPRESS:
            argument, call = usage_of(spellings, settings)
            calls.append(call)
            if settings.get("help") and (argument not in COMMON or (name, argument) in UNCOMMON):
                notes.append(f"`{argument}`: {settings['help']}")
    return f"`{' '.join(calls)}`", "<br>".join(notes)


def commands() -> str:
    """In the groups that `ai-memory --help` has."""
    groups = {"Every day": ai_memory.EVERYDAY_COMMANDS}
    groups |= {title: words.split() for title, words in ai_memory.OTHER_COMMANDS.items()}
    listed = {word for words in groups.values() for word in words}
    first_words = dict.fromkeys(name.split()[0] for name in ai_memory.COMMANDS)
    groups["More"] = [word for word in first_words if word not in listed]
    sections = []
    for title, words in groups.items():
        names = (name for word in words for name in ai_memory.COMMANDS if name.split()[0] == word)
        sections.append(f"## {title}\n\n{table(('Command', 'Does'), *map(command_row, names))}")
    return "\n\n".join(sections)


def tool_row(name: str) -> tuple[str, str, str]:
    schema = ai_memory.tool_arguments(name)[1]
    own = (field for field in schema["properties"] if field not in ("project", "cwd"))
    arguments = ", ".join(f"**`{f}`**" if f in schema["required"] else f"`{f}`" for f in own)
    return f"`{name}`", arguments, ai_memory.MCP_TOOLS[name].description


def tools() -> str:
    core = ai_memory.CORE_TOOLS
    groups = {"Core tool": core, "Other tool": sorted(ai_memory.MCP_TOOLS.keys() - core)}
    return "\n\n".join(
        table((title, "Arguments", "Does"), *map(tool_row, names))
        for title, names in groups.items()
    )


def routes() -> str:
    rows = []
    for route, declared in ai_memory.Request.ROUTED.items():
        takes = ", ".join(f"`{own.name}`" for own in declared.parameters("route"))
        rows.append((f"`GET P/{route}`", takes, declared.description))
    return table(("Route", "Takes", "Does"), *rows)


TABLES = {"commands": commands, "tools": tools, "routes": routes}


def renewed(page: str) -> str:
    return GENERATED.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n\n", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(renewed(path.read_text("utf-8")), "utf-8", newline="\n")
