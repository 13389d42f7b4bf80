"""Faults that users of similar tools reported, where no other test covers the scenario."""

import contextlib
import json
import re
import shutil
import socket
import sqlite3
import subprocess

import portalocker
import pytest

from tests.support.harness import BINARY, WINDOWS, snapshot
from tests.support.remembering import say, texts, tool
from tests.support.serving import Server, eventually

GOAL = "Add a coupon field to the cart."
GIT = shutil.which("git")
posix_only = pytest.mark.skipif(WINDOWS, reason="needs a POSIX system")


def test_reading_and_searching_start_no_hook(world):
    """Each hook can blink a console, and most of an agent's tool calls only look."""
    files = {"claude-code": ".claude/settings.json", "codex": ".codex/hooks.json"}
    files["gemini-cli"] = ".gemini/settings.json"
    for agent, file in files.items():
        world.run("install-hooks", "--agent", agent, "--apply")
        hooks = json.loads((world.home / file).read_bytes())["hooks"]
        per_tool = [entry for event in hooks if "Tool" in event for entry in hooks[event]]
        assert per_tool or agent != "claude-code"
        for entry in per_tool:
            for name in ("Read", "Grep", "Glob", "WebFetch", "read_file", "mcp__docs__search"):
                assert not re.fullmatch(entry.get("matcher") or ".*", name), (agent, entry)


def is_killed_while_ending(world, session):
    """Kill the hook once it has logged the end, while it waits for the ledger's lock to say so.

    False if it gave up waiting first, as it may on a busy machine.
    """
    session.prompt("Go on.")  # so that the end is news, also on a second try
    [log] = world.data.glob("journal/*/*/claude-code-*.jsonl")
    [lock] = world.data.glob("local/projects/*.lock")
    ledger = log.with_name("ledger.jsonl")
    published, ends = ledger.read_bytes(), log.read_bytes().count(b'"session-end"')
    command = [world.program, "hook", "--event", "session-end", "--agent", "claude-code"]
    with lock.open("r+b") as held:
        portalocker.lock(held, portalocker.LOCK_EX)
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=world.env) as hook:
            hook.stdin.write(json.dumps(session.fields).encode())
            hook.stdin.close()
            assert eventually(lambda: log.read_bytes().count(b'"session-end"') > ends)
            hook.kill()
    return hook.returncode != 0 and ledger.read_bytes() == published


@posix_only
def test_killing_the_session_end_hook_costs_no_event_and_no_handoff(world):
    session = world.session()
    session.prompt(GOAL)
    with Server(world) as server:
        call = session.fields | {"tool_name": "Bash", "tool_response": {"stdout": ""}}
        url = "/hook?event=post-tool-use&agent=claude-code"
        steps = [call | {"tool_input": {"command": f"make part{n}"}} for n in range(250)]
        assert server.post("/hook/batch", [{"url": url, "body": s} for s in steps]).status == 200
    assert eventually(lambda: is_killed_while_ending(world, session))
    assert GOAL in world.handoff()
    assert len(world.events("command")) == 250


@posix_only
def test_a_killed_server_frees_its_port_and_hooks_never_needed_it(world):
    with Server(world) as first:
        first.work(world.project, "Print an invoice.")
        first.process.kill()
        first.process.wait()
    say(world, GOAL)
    with Server(world, "--bind", f"127.0.0.1:{first.port}") as second:
        assert eventually(lambda: second.api("search", q="coupon"))
        assert GOAL in second.session(world.project, "codex").start()


def test_a_port_that_never_answers_holds_up_no_hook_and_no_command(world):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        payload = json.dumps({"session_id": "one", "cwd": str(world.project), "prompt": GOAL})
        hook = ("hook", "--event", "user-prompt-submit", "--server-url", f"http://{address}")
        assert not world.run(*hook, stdin=payload.encode()).stderr
        assert "--bind" in world.run("serve", "--bind", address, check=False).stderr
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert GOAL in world.handoff()


@posix_only
def test_the_server_outlives_a_cleaner_of_the_temporary_folder(world):
    with Server(world, program=BINARY) as server:
        [unpacked] = world.temp.glob("_MEI*")
        for path in unpacked.rglob("*"):
            if path.is_file():
                path.unlink()
        server.work(world.project, GOAL)
        page = server.write_page("a.md", "# Otters\n\n| a |\n| - |\n| &copy; |", cwd=world.project)
        project = page.parent.name
        assert server.api("search", q="otters")
        assert server.get("/web").status == 200
        assert "©" in server.get(f"/web/w/default/{project}/p/a.md").text
        assert server.get("/web/health").status == 200


@pytest.mark.skipif(WINDOWS or not GIT, reason="needs git")
def test_git_sees_nothing_of_ours_after_sessions_memories_and_pages(world):
    def git(*words):
        return subprocess.check_output([GIT, *words], cwd=world.project, env=world.env)

    git("init", "-q")
    before = snapshot(world.project)
    session = say(world, "From now on, never push to main.", GOAL)
    session.shell("make > build.log")
    session.end()
    for command in (["maintain"], ["remember", "Prices are in cents."], ["consolidate"]):
        world.run(*command)
    tool(world, "write_page", path="CLAUDE.md", body="Otters.")
    assert "never push to main" in world.handoff().lower()
    assert snapshot(world.project) == before
    assert git("status", "--porcelain", "--ignored") == b""


def test_parallel_sessions_keep_a_handoff_each_with_agent_branch_and_state(world):
    first, second = world.session(), world.session("codex")
    first.prompt(GOAL)
    second.prompt("Print an invoice for each order.")
    first.shell("pytest tests/test_coupon.py", "1 failed", status=1)
    second.edit("invoice.py")
    second.reply("The invoice prints.")
    body, _, earlier = world.handoff("gemini-cli").partition("coupon")
    assert "Codex" in body and "main" in body and "invoice.py" in body and "UTC" in body
    assert "test_coupon" not in body + earlier
    shown = [world.run("handoff", each["id"]).stdout for each in world.json("handoff", "--list")]
    assert [("test_coupon" in text, "invoice" in text) for text in shown] == [
        (False, True),
        (True, False),
    ]


def test_the_index_never_uses_a_write_ahead_log(world):
    say(world, GOAL)
    assert world.json("search", "coupon")
    [index] = (p for p in world.data.glob("local/*") if p.is_file() and is_database(p))
    assert index.read_bytes()[18:20] == b"\1\1"  # 2 in WAL mode
    with contextlib.closing(sqlite3.connect(index)) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() != ("wal",)


def is_database(path):
    return path.read_bytes().startswith(b"SQLite format 3")


def test_a_handoff_taken_by_an_unrelated_session_can_be_had_again(world):
    say(world, GOAL)
    [wanted] = world.json("handoff", "--list")
    other = world.session("codex")
    assert GOAL in other.start()
    other.prompt("What is the capital of Peru?")
    world.run("handoff", "--use", wanted["id"])
    assert GOAL in world.handoff("gemini-cli")


def test_codexs_last_message_is_kept_though_its_session_never_ends(world):
    session = world.session("codex")
    session.start()
    session.prompt(GOAL)
    session.reply("The field is in place. Next, validate the coupon codes.")
    assert "validate the coupon codes" in world.handoff("claude-code")


def test_capture_can_be_limited_to_repositories_that_opt_in(world):
    (world.folder / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = false")
    (world.project / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = true")
    world.session(cwd=world.repository("client")).prompt("Their merger is in May.")
    world.session().prompt(GOAL)
    assert world.texts("prompt") == [GOAL]
    assert b"merger" not in world.stored_bytes()


def test_an_agents_own_memory_file_does_not_come_back_as_ours(world):
    path = world.home / ".claude" / "projects" / "shop" / "memory" / "a.md"
    note = "Always feed the otters."
    session = world.session()
    session.prompt(GOAL)
    session.tool("Read", {"file": {"content": note}}, file_path=str(path))
    session.tool("Write", file_path=str(path), content=note)
    session.shell(f"cat {path.as_posix()}", note)
    session.end()
    world.run("maintain")
    assert texts(world) == []
    assert b"otters" not in world.stored_bytes()


def test_a_project_copied_in_is_found_and_reindex_runs_beside_the_server(world):
    with Server(world) as server:
        folder = world.data / "pages" / "billing-0123456789ab"
        folder.mkdir(parents=True)
        (folder / "a.md").write_bytes(b"Otters.")
        assert eventually(lambda: server.api("search", q="otters"))
        world.run("reindex")
        assert [hit["path"] for hit in server.api("search", q="otters")] == ["a.md"]
