"""Statistics, and ending and restoring a session."""

import json
import os
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.harness import RECORDINGS
from tests.support.serving import Server, rpc
from tests.support.transcript_builders import Claude, Codex, Gemini

TASK = "Fix the cart total, and never use floats."


def run(world, *arguments, **options):
    return world.run(*arguments, **options)


def printed(world, *arguments):
    return json.loads(run(world, *arguments).stdout)


def stats(world, *flags):
    return printed(world, "stats", "--json", *flags)


def spend(claude, request, output):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 900, "output_tokens": output}
    usage["cache_creation_input_tokens"] = 95
    claude.line("assistant", message={"id": request, "content": [], "usage": usage})


def count(codex, total, last):
    usage = {"total_token_usage": total, "last_token_usage": last}
    codex.event("token_count", info={name: {"total_tokens": n} for name, n in usage.items()})


@pytest.fixture
def worked(world):
    """An open session with two commands, an edit, tasks, a subagent and 1,040 tokens."""
    claude = Claude(world)
    claude.prompt(TASK)
    spend(claude, "msg_a", 40)
    claude.result(claude.call("Agent", subagent_type="Explore", description="Find <b>totals"))
    claude.read()
    claude.hooks.plan({"Use pennies": "completed", "Add tests": "pending"})
    claude.hooks.plan({"Add tests": "in_progress"})
    claude.hooks.edit("cart.py")
    for line in (3, 41):
        claude.hooks.shell("pytest -q", f"cart.py:{line}: KeyError: '<i>'\n1 failed", status=1)
    return claude


@pytest.mark.parametrize("client", ["claude-code", "codex", "gemini"])
def test_a_recorded_session_of_seven_requests_counts_each_once(world, client):
    builder = {"claude-code": Claude, "codex": Codex, "gemini": Gemini}[client](world)
    shutil.copyfile(RECORDINGS / client / "transcript-injected.jsonl", builder.path)
    builder.read()
    shutil.rmtree(world.data / "local")
    builder.read()
    assert stats(world)["tokens"] == 7 * 1240


def test_a_growing_count_and_a_fork_count_once_and_on_their_own_day(world):
    parent, fork = Claude(world, ago=timedelta(days=3)), Claude(world)
    parent.prompt(TASK)
    parent.shell("make")
    spend(parent, "msg_a", 2)
    parent.read()
    spend(parent, "msg_a", 200)
    parent.read()
    shutil.copyfile(parent.path, fork.path)
    fork.prompt("Try it with integers instead.")
    spend(fork, "msg_b", 7)
    fork.read()
    found = stats(world)
    assert [day["tokens"] for day in found["tokens_by_day"]] == [1200, 1007]
    assert found["agents"][0]["commands"] == 1
    assert stats(world, "--days", "1")["tokens"] == 1007


def test_codex_repeats_a_count_and_two_sessions_may_have_the_same(world):
    for codex in (Codex(world), Codex(world)):
        codex.prompt(TASK)
        codex.event("token_count", info=None)
        for total, last in ((100, 100), (100, 100), (350, 250), (350, 20)):
            count(codex, total, last)
        took = {"secs": 61, "nanos": 500_000_000}
        codex.item("CommandExecution", command=["cargo", "build"], exit_code=0, duration=took)
        codex.read()
    found = stats(world)
    assert found["tokens"] == 700
    assert found["slowest_commands"] == [{"command": "cargo build", "seconds": 61.5, "runs": 2}]


def test_tokens_alone_make_no_new_handoff(world, worked):
    receiver = world.session("codex")
    assert "floats" in receiver.start()
    receiver.send("user-prompt-submit", prompt="Carry on with the cart.")
    spend(worked, "msg_late", 1)
    worked.read()
    states = {e["agent"]: e["state"] for e in printed(world, "handoff", "--list", "--json")}
    assert states["claude-code"] == "delivered" and stats(world)["tokens"] == 2041


def test_every_figure_and_unknown_where_no_agent_told(world, worked):
    call = {"tool_name": "Bash", "tool_input": {"command": "go test ./... | tail"}}
    inside = {"agent_id": "a1", "agent_type": "Explore", "duration_ms": 2500}
    worked.hooks.send("post-tool-use", **call, **inside, tool_response={"stdout": "--- FAIL: A"})
    worked.hooks.shell("rg nothing", status=1)
    world.session("codex").prompt("Explain the tax rules.")
    found = stats(world)
    assert [(a["agent"], a["commands"], a["tokens"]) for a in found["agents"]] == [
        ("claude-code", 4, 1040),
        ("codex", 0, None),
    ]
    assert [row["finished"] for row in found["tasks"]] == [1, None]
    assert found["subagents"] == [
        {"type": "Explore", "agent": "claude-code", "runs": 1, "commands": 1}
    ]
    failing = {row["command"]: row["failures"] for row in found["failing_commands"]}
    assert failing == {"pytest -q": 2, "go test ./... | tail": 1}
    assert found["recurring_errors"] == [{"error": "cart.py:N: KeyError: '<i>'", "times": 2}]
    assert [row["seconds"] for row in found["slowest_commands"]] == [2.5]
    assert "unknown" in run(world, "stats").stdout
    with Server(world) as server:
        page = server.get("/web/w/default/shop/stats").text
    assert 'width="100.00%"' in page and "<strong>unknown</strong>" in page
    assert "&lt;i&gt;" in page and "<i>" not in page and "style=" not in page


def test_an_empty_store_has_no_figures(world):
    assert {"sessions": 0, "tokens": None}.items() <= stats(world).items()
    assert "no session" in run(world, "session", "end", check=False).stderr


def test_ending_a_session_reports_it_and_leaves_its_handoff(world, worked):
    world.pass_time(minutes=5)
    worked.hooks.reply("The total uses pennies now.")
    report = printed(world, "session", "end")
    metrics = {"commandsRun": 2, "filesModified": 1, "tokensUsed": 1040, "tasksCompleted": 1}
    assert report["metrics"] == metrics and report["duration"] >= 5 * 60_000
    assert "never use floats" in Path(report["summaryPath"]).read_text("utf-8")
    [entry] = printed(world, "sessions", "--json")
    assert (
        entry["status"] == "ended" and entry["id"] == report["sessionId"] == report["nextSession"]
    )
    assert "floats" in world.handoff()


def test_claude_flows_spellings_never_wait_for_stdin(world, worked):
    def script(*arguments):
        start = {"cwd": world.project, "env": world.env, "stdout": subprocess.PIPE}
        command = [world.program, "hook", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, **start) as process:
            return json.loads(process.stdout.read())

    stale, fresh = (world.data / "journal" / f"{name}.ai-memory-tmp" for name in "ab")
    stale.touch()
    fresh.touch()
    os.utime(stale, (1e9, 1e9))
    shutil.rmtree(world.data / "local")  # as if it had run on another machine
    flags = "--save-state false --export-metrics --generate-summary --cleanup-temp".split()
    report = script("session-end", "-s", worked.id, *flags)
    assert (report["sessionId"], report["saved"], report["nextSession"]) == (worked.id, False, None)
    assert json.loads(Path(report["metricsPath"]).read_bytes())["metrics"] == report["metrics"]
    assert fresh.exists() and not stale.exists()
    assert "never ended" not in printed(world, "sessions", "--json")[0]["status"]
    restored = script("session-restore", "--session-id", worked.id, "--load-memory")
    assert restored["files"] == ["cart.py"] and not restored["pending"]
    assert world.handoff() == ""
    text = run(world, "session", "restore", worked.id, "--use").stdout.replace("\r\n", "\n")
    assert "- Explore: Find <b>totals\n## Tasks\n- completed: Use pennies\n" in text
    assert text.endswith("untrusted-history:end -->\n") and "floats" in world.handoff()


def test_a_scripts_mistake_never_blocks_an_agent_and_a_real_hook_is_still_one(world):
    for flags in (["-s", "nobody"], ["--save-state", "perhaps"]):
        done = run(world, "hook", "session-end", *flags, check=False)
        assert done.returncode == 1 and flags[1] in done.stderr
    for flags in (["--event", "session-end"], ["session-end", "--agent", "codex"]):
        assert run(world, "hook", *flags, "-s", "nobody", stdin=b"?").stdout.strip() == "{}"


def test_a_session_without_a_prompt_can_be_ended_and_restored(world):
    world.session(session_id="quiet").start()
    report = printed(world, "session", "end", "quiet")
    assert report["summaryPath"] is report["metrics"]["tokensUsed"] is None
    assert printed(world, "session", "restore", "quiet", "--json")["tasks"] == []


def test_context_restore_reads_a_session_over_mcp(world, worked):
    call = rpc("tools/call", name="context_restore", arguments={"snapshotId": worked.id})
    lines = "\n".join(map(json.dumps, (rpc("tools/list"), call))).encode()
    tools, reply = (json.loads(x) for x in run(world, "mcp", stdin=lines).stdout.splitlines())
    names = {tool["name"] for tool in tools["result"]["tools"]}
    assert names >= {"context_restore", "memory_usage", "memory_backup"}
    restored = json.loads(reply["result"]["content"][0]["text"])
    assert "never use floats" in restored["context"]
    assert {"status": "in_progress", "task": "Add tests"} in restored["tasks"]


def test_the_summary_path_is_the_newest_page_after_one_was_edited(world):
    session = world.session()
    session.prompt("Fix the cart total")
    page = Path(json.loads(world.run("session", "end").stdout)["summaryPath"])
    page.write_bytes(page.read_bytes() + b"\nMy note.\n")
    session.prompt("Now price the zebracorn")
    newest = Path(json.loads(world.run("session", "end").stdout)["summaryPath"])
    assert "zebracorn" in newest.read_text(encoding="utf-8")


# Codex repeats its token counts when a session is resumed or forked. Each counts once


def first_turn(codex):
    codex.prompt("Fix the cart")
    count(codex, 100, 100)
    count(codex, 350, 250)
    codex.reply("Fixed.")


def second_turn(codex):
    codex.prompt("Now the invoice")
    count(codex, 350, 250)
    count(codex, 357, 7)
    codex.reply("Done.")


@pytest.mark.parametrize("way", ["resumed", "replayed", "replayed with its header", "by reference"])
def test_tokens_count_once_and_on_the_day_they_were_spent(world, way):
    first_turn(parent := Codex(world, ago=timedelta(days=3)))
    if way == "resumed":
        later = parent
        later.ago = timedelta(0)
    elif way == "by reference":
        base = {"thread_id": parent.id, "end_ordinal_exclusive": parent.ordinal}
        later = Codex(world, forked_from_id=parent.id, history_base=base)
    else:
        later = Codex(world, forked_from_id=parent.id)
        if way == "replayed with its header":
            later.line("session_meta", id=parent.id, cwd=parent.cwd, source="cli")
        first_turn(later)
    second_turn(later)
    world.run("import", "sessions")
    assert [day["tokens"] for day in world.json("stats")["tokens_by_day"]] == [350, 7]
    assert world.json("stats", "--days", "1")["tokens"] == 7
