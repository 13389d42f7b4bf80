"""Write the manual's rows for commands, tools and routes from their declarations: `make manual`.

A command's row is made whole. A tool's keeps its own last cell, and so does a route's. One that the
manual lacks is added to the last table of its kind, from where it may be moved.
"""

import argparse
import re
from pathlib import Path

import ai_memory

REFERENCE = Path(__file__).resolve().parent.parent / "docs" / "reference"
# The table of common flags explains these.
COMMON = set(
    "--project --global --all-projects --json --apply --dry-run --agent --client"
    " --since --until --file --branch --event --namespace".split()
)
METAVARS = dict.fromkeys(("project", "agent", "client", "branch", "namespace"), "NAME")
METAVARS |= dict.fromkeys(("limit", "days", "runs", "sessions"), "N") | {"ttl": "SECONDS"}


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


def command_row(name: str) -> str:
    command = ai_memory.COMMANDS[name]
    calls, notes = [name], [command.summary[0].upper() + command.summary[1:]]
    for spellings, settings in command.flags().items():
        if settings.get("help") != argparse.SUPPRESS:
            argument, call = usage_of(spellings, settings)
            calls.append(call)
            if settings.get("help") and argument not in COMMON:
                notes.append(f"`{argument}`: {settings['help']}")
    return f"| `{' '.join(calls)}` | {'<br>'.join(notes)} |"


def with_row(page: str, pattern: str, row: str, kind: str) -> str:
    """In the place of the row that matches, or else after the last row of that kind."""
    if found := re.search(rf"(?m)^{pattern}.*", page):
        return page[: found.start()] + row + page[found.end() :]
    end = [*re.finditer(rf"(?m)^{kind}.*\n", page)][-1].end()
    return f"{page[:end]}{row}\n{page[end:]}"


def commands_page(page: str) -> str:
    for name in ai_memory.COMMANDS:
        row = rf"\| `{name}(?: [^a-z`].*?| [a-z]+\\\|.*?)?` \| [A-Z][^|]*\|$"
        page = with_row(page, row, command_row(name), r"\| `[a-z-]+ \[--")
    return page


def api_page(page: str) -> str:
    for name, declared in ai_memory.MCP_TOOLS.items():
        schema = ai_memory.tool_arguments(name)[1]
        own = (field for field in schema["properties"] if field not in ("project", "cwd"))
        arguments = ", ".join(f"**`{f}`**" if f in schema["required"] else f"`{f}`" for f in own)
        written = re.search(rf"(?m)^\| `{name}` \|[^|]*\| (.*) \|$", page)
        row = f"| `{name}` | {arguments} | {written[1] if written else declared.description} |"
        page = with_row(page, rf"\| `{name}` \|", row.replace("|  |", "| |"), r"\| `memory_")
    for route, declared in ai_memory.Request.ROUTED.items():
        if not re.search(rf"P/{route}`", page):
            takes = ", ".join(f"`{own.name}`" for own in declared.parameters("route"))
            row = f"| `GET P/{route}` | {takes} | {declared.description} |"
            page = with_row(page, rf"\| `GET P/{route}`", row, r"\| `GET P/")
    return page


PAGES = {REFERENCE / "commands.md": commands_page, REFERENCE / "api.md": api_page}

if __name__ == "__main__":
    for path, renewed in PAGES.items():
        path.write_text(renewed(path.read_text("utf-8")), "utf-8", newline="\n")
