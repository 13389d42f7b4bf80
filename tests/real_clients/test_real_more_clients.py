"""OpenCode, Copilot CLI, Qwen Code and Kimi Code, run for real against the mock model."""

import json
import sys

import pytest

from tests.support.clients import (
    LAST_WORDS,
    OPEN_ITEMS,
    PLAN,
    RIGHT,
    TASK,
    TEST,
    WRONG,
    Machine,
    assert_tells_of_the_work,
    text_in,
)
from tests.support.harness import BINARY, assert_in_order, to_do_in

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

# Each tool's name, then the names of its arguments.
TOOLS = {
    "open-code": ("bash", "write filePath content", "edit filePath oldString newString"),
    "copilot-cli": ("bash", "create path file_text", "edit path old_str new_str"),
    "qwen-code": (
        "run_shell_command",
        "write_file file_path content",
        "edit file_path old_string new_string",
    ),
    "kimi-code": ("Bash", "Write path content", "Edit path old_string new_string"),
}
PLANS = {
    "open-code": [
        "todowrite",
        {"todos": [{"content": t, "status": s, "priority": "low"} for t, s in PLAN.items()]},
    ],
    "qwen-code": [
        "todo_write",
        {"todos": [{"id": t, "content": t, "status": s} for t, s in PLAN.items()]},
    ],
    "kimi-code": [
        "TodoList",
        {
            "todos": [
                {"title": t, "status": s.replace("completed", "done")} for t, s in PLAN.items()
            ]
        },
    ],
}
SUBAGENTS = {
    "open-code": ("task", {"subagent_type": "general"}),
    "copilot-cli": ("task", {"agent_type": "general-purpose", "name": "look", "mode": "sync"}),
    "qwen-code": ("agent", {"subagent_type": "general-purpose", "run_in_background": False}),
    "kimi-code": ("Agent", {}),
}
QWEN_SETTINGS = {"tools": {"todoWrite": {"enabled": True}}}
EARLIER = "Rename the otter module."


def call(tool, *values):
    name, *keys = tool.split()
    return {"call": [name, dict(zip(keys, map(str, values), strict=True))]}


def work(agent, project):
    shell, write, edit = TOOLS[agent]
    test = call(f"{shell} command description", "python3 -B test_cart.py", "Test")
    delegate, options = SUBAGENTS[agent]
    return [
        call(write, project / "cart.py", f"def total(items):\n{WRONG}\n"),
        call(write, project / "test_cart.py", TEST),
        test,
        call(edit, project / "cart.py", WRONG, RIGHT),
        test,
        *([{"call": PLANS[agent]}] if agent in PLANS else []),
        {"call": [delegate, {"description": "Look", "prompt": "Look for badgers.", **options}]},
        {"say": "There are no badgers."},
        {"say": LAST_WORDS},
    ]


def with_earlier_work(folder, agent):
    machine = Machine(folder.resolve(), "Jane's 記憶 $HOME & co (x86)")
    (machine.home / ".qwen").mkdir()  # its plan tool is off unless asked for
    (machine.home / ".qwen" / "settings.json").write_text(json.dumps(QWEN_SETTINGS), "utf-8")
    machine.run("install-hooks", "--agent", agent, "--apply")
    session = machine.session()
    session.prompt(EARLIER)
    session.end()
    return machine


@pytest.mark.parametrize("agent", TOOLS)
def test_an_agent_is_handed_work_has_our_tools_and_hands_on_its_own(tmp_path, agent):
    machine = with_earlier_work(tmp_path, agent)
    # Copilot CLI and Qwen Code expand a $NAME in a server's path, and have no way to escape it.
    served = {"AI_MEMORY_DATA_DIR": str(machine.data).replace("$", "")}
    machine.run("install-mcp", "--client", agent, "--apply", env=served)
    [received] = machine.play(agent, TASK, work(agent, machine.project))
    assert EARLIER in received
    assert "memory_query" in text_in(machine.requests)

    assert machine.recorded("prompt") == {EARLIER: 1, TASK: 1}
    assert [event["ok"] for event in machine.events("command")] == [False, True]
    logs = machine.data.glob("journal/**/*.jsonl")
    assert not any(b"pending handoff" in log.read_bytes() for log in logs)
    assert not (machine.data / "local" / "errors.jsonl").exists()
    states = {entry["agent"]: entry for entry in machine.json("handoff", "--list")}
    assert [*states] == [agent, "claude-code"]
    assert states["claude-code"]["delivery"] == "pending"  # its task was another one

    handoff = machine.json("handoff", states[agent]["id"])["handoff"]["text"]
    assert machine.recorded("reply") == {LAST_WORDS: 1}  # Copilot's log may lag behind its hooks
    assert_tells_of_the_work(handoff)
    assert "## Last task: answered" in handoff and f"Agent, last: {LAST_WORDS}" in handoff
    if agent in PLANS:
        assert to_do_in(handoff) == OPEN_ITEMS
    results = [line for line in handoff.splitlines() if "badgers" in line]
    assert results == ["- Subagent's result (Look): There are no badgers."]


# Kimi Code is set to give up. The others try again, and are killed as they do.
@pytest.mark.parametrize(
    ("agent", "status"), [("open-code", 137), ("copilot-cli", 137), ("kimi-code", 1)]
)
def test_work_is_handed_on_after_a_rate_limit(tmp_path, agent, status):
    machine = with_earlier_work(tmp_path, agent)
    limit = {"http_error": 429, "error": {"type": "rate_limit_error", "message": "Rate limit."}}
    steps = [work(agent, machine.project)[0], limit | {"once": True}, {"signal": "SIGKILL"}]
    machine.play(agent, TASK, steps, status=status)
    handoff = machine.json("handoff", machine.json("handoff", "--list")[0]["id"])["handoff"]["text"]
    heading = "## Current task: unfinished, stopped by a usage or rate limit"
    assert_in_order(handoff, "(it hit a rate limit)", heading, f"> {TASK}", "Edited cart.py")


def test_copilot_running_claude_codes_hooks_beside_its_own_is_recorded_once(tmp_path):
    machine = with_earlier_work(tmp_path, "copilot-cli")
    machine.run("install-hooks", "--agent", "claude-code", "--apply")
    (machine.home / ".claude").rename(machine.project / ".claude")  # it reads only a project's
    borrowed = machine.project / ".claude" / "settings.json"
    settings = json.loads(borrowed.read_bytes())
    settings["hooks"]["Stop"][0]["hooks"].append({"type": "command", "command": "touch borrowed"})
    borrowed.write_text(json.dumps(settings), "utf-8")
    variables = {"COPILOT_ALLOW_ALL": "true", "AI_MEMORY_DATA_DIR": str(machine.data)}
    [received] = machine.play("copilot-cli", env=variables)
    assert EARLIER in received
    assert (machine.project / "borrowed").exists()
    assert machine.recorded("prompt") == {EARLIER: 1, "Carry on.": 1}
    assert sorted(event["agent"] for event in machine.events("open")) == [
        "claude-code",
        "copilot-cli",
    ]


# OpenCode without our plugin: its database is imported, and `continue` starts it


# Runs `continue` in a terminal, and presses Ctrl-C until it ends once the reply is on the screen.
AT_TERMINAL = """
import contextlib, os, pty, select, sys, termios
child, screen = pty.fork()
if not child:
    termios.tcsetwinsize(0, (50, 160))
    os.execv(sys.argv[1], [*sys.argv[1:4], "continue", "opencode"])
shown = b""
with contextlib.suppress(OSError):
    while True:
        if select.select([screen], [], [], 2)[0]:
            shown += os.read(screen, 65536)
        elif b"Quokka" in shown and b"\\x1b[?1049l" not in shown:
            os.write(screen, b"\\x03")
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("has_plugin", [False, True])
def test_its_database_is_imported_with_nothing_counted_twice(tmp_path, has_plugin):
    machine = Machine(tmp_path.resolve())
    if has_plugin:
        machine.run("install-hooks", "--agent", "open-code", "--apply")
    machine.play("open-code", TASK, work("open-code", machine.project))
    machine.run("import", "sessions")
    assert machine.recorded("prompt") == {TASK: 1}
    assert machine.recorded("command") == {"python3 -B test_cart.py": 2}
    assert [*{e["id"]: e["ok"] for e in machine.events("command")}.values()] == [False, True]
    assert machine.recorded("reply") == {LAST_WORDS: 1}
    [session] = machine.json("sessions")
    handoff = machine.run("handoff", session["id"]).stdout
    assert_tells_of_the_work(handoff)
    assert "## Last task: answered" in handoff and to_do_in(handoff) == OPEN_ITEMS


def test_continue_starts_it_on_the_task_and_records_what_it_did(tmp_path):
    machine = Machine(tmp_path.resolve())
    machine.leave_work()
    launcher = [sys.executable, "-c", AT_TERMINAL, str(BINARY), "--data-dir", str(machine.data)]
    job = {"prompt": "", "steps": [{"say": "Quokka"}], "env": {"TERM": "xterm-256color"}}
    done = machine.rig(agent="open-code", launcher=launcher, **job)
    assert done.returncode == 0, done.stderr
    assert TASK in text_in(machine.requests)
    assert machine.recorded("reply") == {"Quokka": 1}
