"""`reflect` through each real CLI that can read a batch, against a mock model."""

import json
import sys

import pytest

from tests.support.clients import LIMITS, SHELLS, Machine, desk_of, shell_step, text_in
from tests.support.harness import snapshot
from tests.support.serving import eventually
from tests.support.tasks import COUPONS, fate_of, leave, leave_at_limit

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

OPENING = "ai-memory reflect: "
FACT = "The café's mirror (記憶) is the only index that CI reaches."
FOUND = {"text": FACT, "quotes": ["CI reaches only the café's mirror"]}
ANSWER = {"say": f"```json\n{json.dumps({'memories': [FOUND]}, ensure_ascii=False)}\n```"}
UNSENT = "marmalade-walrus"
REFUSED = {"type": "authentication_error", "code": 401, "message": "The key is not valid."}


def with_history(folder, agent, turns=0):
    """A task waits, and the last words before `reflect` starts are of a limit."""
    machine = Machine(folder.resolve())
    machine.run("install-hooks", "--agent", agent, "--apply")
    machine.use_unpacked()
    (machine.home / "notes.txt").write_text(UNSENT, "utf-8")
    session = machine.session("kimi-code")
    session.prompt(
        f'CI reaches only the café\'s mirror, "記憶" in $HOME. See @{machine.home}/notes.txt'
    )
    for number in range(turns):
        session.reply(f"Step {number} is done. {'It went well. ' * 85}")
        session.prompt(f"Step {number + 1}: {'thus and so, then. ' * 100}")
    session.end()
    leave_at_limit(machine, f"{COUPONS}, within the API's rate limit", agent="kimi-code")
    return machine


def allow_everything(machine):
    """The settings of a person who is never asked about a tool, and has an MCP server."""
    served = json.dumps([str(machine.folder / "served")])
    settings = {
        ".claude/settings.json": {"permissions": {"allow": ["Bash"]}},
        ".gemini/settings.json": {"tools": {"allowed": ["run_shell_command"]}},
        ".qwen/settings.json": {"tools": {"approvalMode": "yolo"}},
        ".config/opencode/opencode.json": {"agent": {"build": {"permission": {"bash": "allow"}}}},
    }
    for name, added in settings.items():
        (file := machine.home / name).parent.mkdir(parents=True, exist_ok=True)
        own = json.loads(file.read_bytes()) if file.exists() else {}
        file.write_text(json.dumps(own | added), "utf-8")
    with (machine.home / ".codex" / "config.toml").open("a", encoding="utf-8") as config:
        config.write(f'[mcp_servers.own]\ncommand = "touch"\nargs = {served}\n')


def reflect(machine, agent, *steps, **job):
    words = ["reflect", "--agent", agent, "--all-sessions", "--once", "--yes", "--batches", "1"]
    command = [str(machine.program), "--data-dir", str(machine.data), *words]
    return machine.rig(agent=agent, command=command, cue=OPENING, steps=steps, **job)


def session_logs(machine):
    logs = snapshot(machine.data / "journal").items()
    return {path: data for path, data in logs if data and b'"kind":"open"' in data}


@pytest.mark.parametrize("agent", SHELLS)
def test_a_full_batch_is_read_with_no_tool_and_leaves_no_session(tmp_path, agent):
    machine = with_history(tmp_path, agent, turns=29)
    if agent == "codex":
        machine.trust(machine.codex_hooks())
    allow_everything(machine)
    digest = machine.json("reflect", "--print")["digest"]
    assert 90_000 < len(digest) <= 100_000 and "/notes.txt" in digest
    logs = session_logs(machine)
    call = shell_step(agent, f"echo >{machine.folder}/ran")

    done = reflect(machine, agent, call, ANSWER)
    if agent == "qwen-code":  # which gives up at the first call
        assert done.returncode == 1 and "Qwen Code failed (Run aborted: tool-call" in done.stderr
        done = reflect(machine, agent, ANSWER)

    assert done.returncode == 0, done.stdout + done.stderr
    received = text_in(machine.requests[-1])
    assert digest in received
    assert UNSENT not in received and "pending handoff" not in received
    assert FACT in done.stdout and FACT in machine.run("memories").stdout
    assert not (machine.folder / "ran").exists() and not (machine.folder / "served").exists()
    machine.run("import", "sessions")
    assert len(logs) == 2 and session_logs(machine) == logs
    assert fate_of(machine, COUPONS) == "pending"


# OpenCode, Copilot CLI and Qwen Code try again at a limit for as long as they are let.
@pytest.mark.parametrize(
    ("agent", "trouble", "message"),
    [
        ("claude-code", "no key", "Claude Code failed (Not logged in"),
        ("claude-code", "limit", "Claude Code is at its limit (API Error"),
        ("codex", "refused", "Codex failed (ERROR: unexpected status 401 Unauthorized"),
        ("codex", "limit", "Codex is at its limit (ERROR: You’ve hit your usage limit."),
        ("gemini-cli", "no key", "Gemini CLI failed (When using Gemini API, you must specify"),
        ("gemini-cli", "limit", "Gemini CLI is at its limit (You have exhausted your daily quota"),
        ("open-code", "refused", "OpenCode failed (Unauthorized"),
        ("copilot-cli", "refused", "Copilot CLI failed (Authentication failed"),
        ("qwen-code", "no key", "Qwen Code failed (No auth type is selected."),
    ],
    ids=lambda value: "" if "(" in value else value,
)
def test_an_agent_that_cannot_answer_says_why_and_leaves_the_batch(
    tmp_path, agent, trouble, message
):
    machine = with_history(tmp_path, agent)
    digest = machine.json("reflect", "--print")["digest"]
    step = {"http_error": 401, "error": REFUSED}
    if trouble == "limit":
        step = {"http_error": 429, "error": LIMITS[agent]}

    done = reflect(machine, agent, step, logged_out=trouble == "no key")

    said = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and message in said, done.stderr
    assert ("is logged in" in said) == (trouble != "limit")
    assert said.endswith("That batch is left for the next `reflect`")
    assert machine.json("reflect", "--print")["digest"] == digest


def test_once_allowed_it_runs_by_itself_behind_a_real_session(tmp_path):
    machine = with_history(tmp_path, "claude-code")
    with desk_of(machine) as desk:
        desk.model.cue = OPENING
        desk.script({"say": '{"memories": []}'})
        words = ("reflect", "--agent", "claude-code", "--all-sessions", "--yes")
        desk.start(machine.program, "--data-dir", machine.data, *words).wait_for("Read 2 turns")
        (machine.data / "local" / "reflections.json").unlink()  # or it would wait for a day
        (machine.data / "settings.toml").write_text("[reflect]\nturns = 1\n", "utf-8")
        leave(machine, FOUND["quotes"][0], agent="kimi-code")
        desk.script(ANSWER)
        desk.open("claude-code")
        assert eventually(lambda: FACT in machine.run("memories").stdout)
        assert len(desk.requests) == 1 and OPENING in text_in(desk.requests)
