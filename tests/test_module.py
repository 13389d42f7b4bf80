"""The rules that keep one large module in order, and its stand-ins for slow imports."""

import ast
import json
import os
import random
import re
import subprocess
import symtable
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest import mock

import platformdirs
import pytest

import ai_memory
from tests.support.harness import ROOT, World
from tests.support.properties import PROPERTIES, check

SOURCE = (ROOT / "ai_memory.py").read_text(encoding="utf-8")
ABOVE_THE_GATE, BELOW_THE_GATE = re.split("(?m)^# --- The gate.*", SOURCE)
HOOK_IMPORTS = {"__future__", "_blake2", "_json", "_thread", "os", "sys", "time"}
PRIVATE_MODULES = {"_blake2", "_json"}  # each with a public one to fall back on
LOCK_IMPORTS = {"fcntl", "msvcrt", "_winapi"}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def globals_used(table):
    used = {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return used.union(*map(globals_used, table.get_children()))


def names_in(code):
    """The module-level names that some code defines, and those that it uses."""
    table = symtable.symtable(code, "section", "exec")
    defined = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
    return defined, globals_used(table)


def used_too_early(source):
    """Each part's heading, with the names that it takes from a later part."""
    opening, *parts = re.split(r"(?m)^(?=# Part \d+\.)", source)
    names = [names_in(part) for part in parts]
    known = names_in(opening)[0]
    found = {}
    for number, (defined, used) in enumerate(names):
        known |= defined
        later = set().union(*(defined for defined, _ in names[number + 1 :]))
        if early := used & (later - known):
            found[parts[number].partition("\n")[0]] = early
    return found


def test_no_name_is_given_to_two_things():
    body = ast.parse(SOURCE).body
    names = [node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    targets = (target for node in body if isinstance(node, ast.Assign) for target in node.targets)
    names += [target.id for target in targets if isinstance(target, ast.Name)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_a_part_uses_only_the_parts_before_it():
    assert used_too_early(SOURCE) == {}
    slipped = SOURCE.replace("def now_ms() -> int:\n", "def now_ms() -> int:\n    Wiki\n")
    assert used_too_early(slipped) == {"# Part 1. Base": {"Wiki"}}


def test_a_hook_uses_no_name_from_below_the_gate():
    defined, used = names_in(ABOVE_THE_GATE)
    assert used & (names_in(BELOW_THE_GATE)[0] - defined) == set()
    assert len(used) > 100


def test_the_opening_is_a_map_of_the_parts():
    mapped = re.findall(r"(?m)^ +(\d+)  (\w+(?: \w+)?)  ", ai_memory.__doc__)
    assert mapped == re.findall(r"(?m)^# Part (\d+)\. (.+)", SOURCE) != []


def test_no_name_is_defined_twice():
    names = [node.name for node in ast.parse(SOURCE).body if hasattr(node, "name")]
    names += re.findall(r"(?m)^([A-Z_]+)(?::.*?)? = ", SOURCE)
    assert {name for name in names if names.count(name) > 1} == set()


def test_the_first_half_imports_next_to_nothing():
    body = ast.parse(ABOVE_THE_GATE).body
    imported = {node.module for node in body if isinstance(node, ast.ImportFrom)}
    imported |= {a.name for node in body if isinstance(node, ast.Import) for a in node.names}
    assert imported == HOOK_IMPORTS - PRIVATE_MODULES


def test_a_running_hook_imports_only_that_list_and_the_regex_engine(world):
    def imports(*arguments, stdin=""):
        command = [sys.executable, "-X", "importtime", *arguments]
        done = subprocess.run(
            command, input=stdin.encode(), capture_output=True, cwd=ROOT, env=world.env, check=True
        )
        assert b"hook warning" not in done.stderr
        return set(re.findall(r"(?m)\| +([\w.]+)\s*$", done.stderr.decode()))

    allowed = imports("-c", f"import re, runpy, {', '.join(HOOK_IMPORTS)}") | LOCK_IMPORTS
    payload = {"session_id": "test", "cwd": str(world.project), "prompt": "Fix it. token=abc123"}
    payload |= {"tool_name": "Bash", "tool_input": {"command": "make"}}
    for event in ("user-prompt-submit", "post-tool-use", "stop", "session-start"):
        loaded = imports("-m", "ai_memory", "hook", "--event", event, stdin=json.dumps(payload))
        assert "_json" in loaded
        assert loaded - allowed == set(), event


WATCH_THE_ENVIRONMENT = """
import os, sys
def watched(read):
    def reading(*arguments):
        frame = sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame and frame.f_globals["__name__"] == "ai_memory":
            print(frame.f_lineno)
        return read(*arguments)
    return reading
type(os.environ).__getitem__ = watched(type(os.environ).__getitem__)
os.getcwd = watched(os.getcwd)
import ai_memory
"""


def test_loading_it_reads_neither_the_environment_nor_the_working_folder(world):
    """A fork would keep what was read."""
    printed = world.run("-c", WATCH_THE_ENVIRONMENT, program=sys.executable, cwd=ROOT).stdout
    lines = {SOURCE.split("\n")[int(number) - 1] for number in printed.split()}
    assert lines == set()


def test_the_public_names_are_the_entry_point_and_the_version():
    assert sorted(ai_memory.__all__) == ["__version__", "main"]
    assert callable(ai_memory.main)
    assert re.fullmatch(r"\d+\.\d+\.\d+", ai_memory.__version__)


@pytest.mark.parametrize("xdg", [None, "", "  ", "/srv/data"], ids=repr)
def test_the_default_data_folder_is_the_one_platformdirs_names(monkeypatch, xdg):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    if xdg is not None:
        monkeypatch.setenv("XDG_DATA_HOME", xdg)
    expected = platformdirs.user_data_dir("ai-memory", appauthor=False)
    assert ai_memory.default_data_folder() == expected


def milliseconds(moment):
    return (moment - EPOCH) // timedelta(milliseconds=1)


def test_parse_time_agrees_with_datetime():
    chance = random.Random(1)
    moments = [EPOCH + timedelta(microseconds=chance.randrange(5 * 10**15)) for _ in range(3000)]
    moments += [
        datetime(year, 3, 1, tzinfo=UTC) - timedelta(hours=1) for year in (2000, 2024, 2100)
    ]
    for moment in moments:
        for precision in ("seconds", "milliseconds", "microseconds"):
            stamp = moment.isoformat(timespec=precision).replace("+00:00", "Z")
            assert ai_memory.parse_time(stamp) == milliseconds(datetime.fromisoformat(stamp)), stamp


@pytest.mark.parametrize("stamp", [None, 17, "", "yesterday", "2026-03-01"])
def test_parse_time_gives_zero_for_anything_else(stamp):
    assert ai_memory.parse_time(stamp) == 0


def test_the_json_stand_ins_agree_with_json():
    value = {"text": 'a "b" \\ \n \0 語 🛒 \u2028', "list": [1, -2.5, True, None, {}], "": []}
    line = ai_memory.json_line(value)
    assert line.count(b"\n") == 1
    assert json.loads(line) == ai_memory.parse_object(json.dumps(value)) == value


# Each property of support/properties.py, on a few fixed seeds


CASES = {
    "payloads": 20,
    "transcripts": 60,
    "dialogues": 300,
    "queries": 25,
    "redaction": 3000,
    "innocence": 500,
    "storage": 14,
    "purging": 4,
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_it_holds(name, tmp_path):
    world = World(tmp_path.resolve())
    with mock.patch.dict(os.environ, world.env, clear=True):
        for seed in range(CASES[name]):
            check(name, seed, world.folder)


def test_the_scripts_use_only_names_that_the_module_has():
    """Most benchmarks run too long for CI, so a renaming would break them unseen."""
    used = set()
    for script in (ROOT / "ci").rglob("*.py"):
        text = script.read_text(encoding="utf-8")
        called = "".join(re.findall(r"import ai_memory as (\w+)", text)) or "ai_memory"
        used |= {*re.findall(rf"(?<![\w/\"]){called}\.(?!py\b)(\w+)", text)}
    assert len(used) > 20
    assert [name for name in used if not hasattr(ai_memory, name)] == []
