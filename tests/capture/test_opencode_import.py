"""OpenCode's database, with the columns and values that version 1.19 writes."""

import contextlib
import itertools
import json
import sqlite3

import pytest

from tests.support.harness import assert_in_order, snapshot

TASK = "Round the cart total to whole cents"
TABLES = """
CREATE TABLE session (id, parent_id, directory, time_updated);
CREATE TABLE message (id, session_id, time_created, data);
CREATE TABLE part (id, message_id, data);
"""


@pytest.fixture
def database(world):
    (world.home / ".config" / "opencode").mkdir(parents=True)
    (folder := world.home / ".local" / "share" / "opencode").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "opencode.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {TABLES}")
        yield db  # still open, as it is while OpenCode runs


CLOCK = itertools.count(1_790_000_000_000, 1000)


def add(db, session, role, *parts, **fields):
    at = next(CLOCK)
    data = json.dumps({"role": role, **fields})
    db.execute("INSERT INTO message VALUES (?, ?, ?, ?)", (f"msg_{at}", session, at, data))
    for number, part in enumerate(parts):
        row = f"prt_{at}{number}", f"msg_{at}", json.dumps(part)
        db.execute("INSERT INTO part VALUES (?, ?, ?)", row)
    db.execute("UPDATE session SET time_updated = ? WHERE id = ?", (at, session))


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def shell(command, status):
    state = {"status": "completed", "input": {"command": command}, "metadata": {"exit": status}}
    return {"type": "tool", "tool": "bash", "state": state | {"output": ""}}


def test_a_session_is_imported_once_grows_and_leaves_the_database_alone(world, database):
    for row in (("main", None), ("subagent", "main")):
        database.execute("INSERT INTO session VALUES (?, ?, ?, 0)", (*row, str(world.project)))
    add(database, "main", "user", text(TASK), text("An earlier handoff", synthetic=True))
    add(database, "subagent", "user", text("Look for badgers."))
    add(database, "main", "assistant", shell("make lint", 0), shell("make test", 2))
    before = snapshot(world.home)
    assert "1 transcript imported" in world.run("import", "sessions").stdout
    assert snapshot(world.home) == before

    timed_out = shell("make serve", None)
    add(database, "main", "assistant", timed_out, text("It is rounded."), finish="stop")
    world.run("import", "sessions")
    assert world.texts("prompt") == [TASK]
    assert [event["ok"] for event in world.events("command")] == [True, False, False]
    handoff = world.run("handoff", world.json("sessions")[0]["id"]).stdout
    assert_in_order(handoff, "answered", TASK, "`make test` FAILED", "It is rounded.")


def test_a_database_of_another_layout_is_named_and_does_not_stop_init(world, database):
    database.execute("DROP TABLE session")
    done = world.run("import", "sessions", check=False)
    assert done.returncode == 1 and "opencode.db" in done.stderr and "--agent" in done.stderr
    assert "add hooks for OpenCode" in world.run("init").stdout
