"""The manual, held to the program."""

import argparse
import re
import sys

import msgspec
import pytest

import ai_memory
from ci import manual
from tests.support.harness import BINARY, ROOT, WINDOWS

pytestmark = pytest.mark.skipif(WINDOWS, reason="the same on every system, and slow under Wine")

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
MOST_WORDS = 22_000
COMMAND_ROW = re.compile(r"(?m)^\| `([a-z-]+(?: [a-z]+(?=[ `]))?)(.*?)` \| (.+) \|$")


def reference(name):
    return (DOCS / name).read_text("utf-8")


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def shown_flags(command):
    """The first long spelling of each flag that its help shows."""
    shown = (s for s, about in command.flags().items() if about.get("help") != argparse.SUPPRESS)
    return {re.search(r"--[\w-]+", spellings)[0] for spellings in shown if spellings[0] == "-"}


def test_the_reference_has_each_command_with_its_flags_and_summary():
    tables = re.findall(r"(?s)\| Command \| Does \|.*?\n(?!\|)", reference("commands.md"))
    documented = {
        name: (set(re.findall(r"--[\w-]+", flags)), does.partition("<br>")[0].lower())
        for name, flags, does in COMMAND_ROW.findall("".join(tables))
    }
    commands = ai_memory.COMMANDS.items()
    assert documented == {name: (shown_flags(c), c.summary.lower()) for name, c in commands}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_make_manual_has_nothing_to_change(page):
    text = page.read_text("utf-8")
    lacking = re.sub(r"(?m)^\| `(?:why |memory_why|GET P/why).*\n", "", text)
    stale = text.replace("| `why ", "| `gone ").replace("| `memory_why", "| `memory_gone")
    assert text not in (lacking, stale)
    assert {manual.renewed(own) for own in (text, lacking, stale)} == {text}


def test_the_reference_has_each_route():
    rows = "".join(re.findall(r"(?m)^\| `(?:GET|POST).*?\|", reference("api.md")))
    documented = {re.sub(r"<\w+>", "x", call.split()[-1]) for call in quoted(rows)}
    project = "/api/v1/workspaces/default/projects/shop/"
    paths = {re.sub(r"\AP/", project, path) for path in documented if "/" in path} - {"/healthz"}
    routes = {pattern for _, pattern, _ in ai_memory.ROUTES if "web" not in pattern}
    served = {path: [route for route in routes if re.fullmatch(route, path)] for path in paths}
    assert all(served.values()) and {own[0] for own in served.values()} == routes


def test_the_reference_has_each_setting_and_variable():
    settings = {f"capture.{key}" for key in ai_memory.CAPTURE_KEYS}
    for table in msgspec.structs.fields(ai_memory.Settings):
        kind = getattr(table.type, "__args__", [table.type])[0]
        if issubclass(kind, msgspec.Struct):
            settings |= {f"{table.name}.{key.encode_name}" for key in msgspec.structs.fields(kind)}
    source = (ROOT / "ai_memory.py").read_text("utf-8")
    variables = set(re.findall(r"AI_MEMORY_[A-Z_]*[A-Z]\b", source))
    assert {"decay.lambda", "llm.model", "AI_MEMORY_PERSIST"} <= settings | variables
    assert (settings | variables) - quoted(reference("settings.md")) == set()


def test_the_reference_has_each_mcp_tool_with_its_arguments():
    rows = re.findall(r"(?m)^\| `((?:memory|context)_\w+)` \|(.*?)\|", reference("api.md"))
    assert {name: quoted(arguments) | {"project", "cwd"} for name, arguments in rows} == {
        name: set(ai_memory.tool_arguments(name)[1]["properties"]) for name in ai_memory.MCP_TOOLS
    }


def test_the_reference_has_each_agent():
    assert ai_memory.CLIENTS.keys() - quoted(reference("agents.md")) == set()


def test_the_format_has_each_kind_of_entry_and_each_field():
    tables = (ai_memory.EVENT_SHAPES, ai_memory.ERASURE_SHAPES, ai_memory.REGISTRY_SHAPES)
    names = {*ai_memory.ANY_ENTRY[1], *ai_memory.CARD_SHAPE[1]}
    for shapes in (*tables, ai_memory.MARK_SHAPES, *ai_memory.PROJECT_LOGS.values()):
        names |= {name for kind, (_, fields) in shapes.items() for name in (kind, *fields)}
    assert names - quoted((DOCS / "format.md").read_text("utf-8")) == set()


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in (README, ROOT / "CHANGELOG.md", *PAGES):
        prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (heading and heading not in anchors(target)):
                broken.append((page.name, path, heading))
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = README.read_text("utf-8")
    paths = (page.relative_to(ROOT).as_posix() for page in PAGES)
    assert [path for path in paths if f"({path})" not in readme] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in (README, *PAGES)) < MOST_WORDS


NOT_IN_THE_MODULE = {"CALLS", "PLAYED", "PLAYERS", "memory_branches"}  # the tests', and an example


def test_the_architecture_names_only_what_the_module_has():
    source = (ROOT / "ai_memory.py").read_text("utf-8")
    names = set(re.findall(r"`(\w+)`", prose_of(DOCS / "architecture.md"))) - NOT_IN_THE_MODULE
    assert len(names) > 50 and names - set(re.findall(r"\w+", source)) == set()


def test_the_readmes_handoff_is_what_the_demo_prints_and_nothing_is_left_behind(world):
    demo = ("-m", "ci.release.demo", BINARY)
    printed = world.run(*demo, program=sys.executable, cwd=ROOT).stdout
    example = re.search(r"(?s)## Current task.*?(?=```)", README.read_text("utf-8"))[0]
    assert example in printed and [*world.temp.iterdir()] == []
