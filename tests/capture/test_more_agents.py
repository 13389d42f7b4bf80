"""OpenCode, Cursor, Copilot CLI, Qwen Code, Kimi Code, MCP clients and any other agent.

No agent runs here. Cursor's payloads follow its documentation; the others' are cut down from what
their CLIs send in test_real_more_clients.py.
"""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support.harness import ROOT, WINDOWS, snapshot, task_in, to_do_in, without_notice

APPS = {"win32": "AppData/Roaming", "darwin": "Library/Application Support"}.get(
    sys.platform, ".config"
)
HOOK_FILES = {
    "cursor": ".cursor/hooks.json",
    "copilot-cli": ".copilot/settings.json",
    "qwen-code": ".qwen/settings.json",
    "kimi-code": ".kimi-code/config.toml",
    "open-code": ".config/opencode/plugins/ai-memory.ts",
}
THEIR_HOOK = {"type": "command", "command": "notify 夜"}
THEIR_KIMI = """\
# My settings
default_model = "k2"  # the good one

[[hooks]]
event = "Stop"
command = "notify 夜"  # mine

# Where models come from
[providers.moon]
type = "kimi"
"""
THEIR_SETTINGS = {
    "cursor": {"version": 1, "hooks": {"stop": [THEIR_HOOK]}},
    "copilot-cli": {"theme": "dark", "hooks": {"Stop": [THEIR_HOOK]}},
    "qwen-code": {"theme": "dark", "hooks": {"Stop": [{"hooks": [THEIR_HOOK]}]}},
}
THEIR_HOOKS = {
    agent: json.dumps(settings, indent=4, ensure_ascii=False) + "\n"
    for agent, settings in THEIR_SETTINGS.items()
} | {"kimi-code": THEIR_KIMI}
EARLIER, TASK, LAST_WORDS = "Rename the otter module.", "Fix the cart total.", "The sum is fixed."
FAILURE = "AssertionError: wrong sum"


@pytest.fixture
def world(world):
    """Only the agents that a test sets up are found."""
    world.env["PATH"] = str(world.folder / "bin")
    return world


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def read(path):
    return path.read_bytes().decode()


def parsed(path):
    """A settings file, or the settings in OpenCode's plugin."""
    if path.suffix == ".toml":
        return tomllib.loads(read(path))
    if path.suffix == ".ts":
        return json.loads(re.search(r"const SETTINGS = (.*)", read(path))[1])
    return json.loads(re.sub(r",(?=\s*[]}])", "", re.sub(r"(?m)(^|\s)// .*", "", read(path))))


def install(world, agent, **options):
    return world.run("install-hooks", "--agent", agent, "--apply", **options)


def install_all(world, **options):
    """Returns each file with its text."""
    paths = [world.home / name for name in HOOK_FILES.values()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    world.run("install-hooks", "--apply", **options)
    return {path: read(path) for path in paths}


def verdicts(world):
    """Doctor's first finding for each of these agents that it found."""
    findings = reversed(world.json("doctor", check=False)["findings"])
    return {f["check"]: f["level"] for f in findings if f["check"] in HOOK_FILES}


# Installers


@pytest.mark.parametrize("agent", THEIR_HOOKS)
def test_installing_only_adds_can_be_repeated_and_is_undone(world, agent):
    path = write(world.home / HOOK_FILES[agent], THEIR_HOOKS[agent])
    world.run("install-hooks", "--apply")  # it finds the agent by its folder
    assert [read(backup) for backup in path.parent.glob("*.bak-*")] == [THEIR_HOOKS[agent]]
    assert "user-prompt-submit" in read(path)
    kept = iter(read(path).replace(",", "").splitlines())
    assert all(line in kept for line in THEIR_HOOKS[agent].replace(",", "").splitlines())

    before = snapshot(world.home)
    assert "nothing to change" in install(world, agent).stdout
    assert snapshot(world.home) == before

    world.run("uninstall", "--apply")
    assert read(path) == THEIR_HOOKS[agent]


def test_uninstall_leaves_nothing_of_ours_in_settings_that_had_no_hooks(world):
    theirs = {"copilot-cli": '{\n  "theme": "dark"\n}\n', "kimi-code": 'theme = "dark"  # mine\n'}
    paths = {write(world.home / HOOK_FILES[agent], text): text for agent, text in theirs.items()}
    (world.home / ".cursor").mkdir()
    world.run("install-hooks", "--apply")
    assert all("session-start" in read(path) for path in paths)
    world.run("uninstall", "--apply")
    assert {path: read(path).strip() for path in paths} == {p: t.strip() for p, t in paths.items()}
    assert parsed(world.home / HOOK_FILES["cursor"]) == {"version": 1, "hooks": {}}  # it needs both


def test_doctor_sees_hooks_and_puts_back_those_that_vanished(world):
    installed = install_all(world)
    assert verdicts(world) == dict.fromkeys(HOOK_FILES, "ok")
    for path in installed:
        path.unlink()
    assert verdicts(world) == dict.fromkeys(HOOK_FILES, "broken")
    world.run("doctor", "--fix")
    assert {path: read(path) for path in installed} == installed


def test_hooks_for_another_store_are_replaced_and_not_doubled(world):
    install_all(world, env={"AI_MEMORY_DATA_DIR": str(world.folder / "Jane's former 記憶")})
    for text in install_all(world).values():
        assert (text.count("session-start"), text.count("former")) == (1, 0)


@pytest.mark.parametrize(
    ("agent", "text"),
    [
        ("cursor", '{"version": 1, "hooks": {'),
        ("cursor", '{"version": 1, "hooks": {"stop": "notify"}}'),
        ("copilot-cli", '// mine\n{"theme": "dark"'),
        ("copilot-cli", '{"hooks": []}'),
        ("qwen-code", '{"theme": "dark", "theme": "light"}'),
        ("kimi-code", "[[hooks]\n"),
        ("kimi-code", 'hooks = [{ event = "Stop", command = "notify" }]  # mine\n'),
        ("kimi-code", '[hooks]\nevent = "Stop"\n'),
    ],
)
def test_a_file_that_cannot_be_edited_is_named_and_left(world, agent, text):
    path = write(world.home / HOOK_FILES[agent], text)
    before = snapshot(world.home)
    done = install(world, agent, check=False)
    assert done.returncode == 1
    assert f"cannot edit {path}" in done.stderr
    assert snapshot(world.home) == before


@pytest.mark.parametrize(
    "text",
    [
        '[[hooks]]\nevent = "Stop"\n# mine\ncommand = """\n[ -f done ] && notify\n"""\n',
        "hooks = []  # mine\n\n[providers.moon]\nx = 1\n",
        '[[hooks]]  # mine\r\nevent = "Stop"\r\ncommand = "notify"\r\n',
        '[[hooks]]\nevent = "Stop"\ncommand = "a"\n[tui]  # mine\nx = 1\n'
        '[[hooks]]\nevent = "Stop"\ncommand = "b"',
    ],
    ids=["long command", "empty", "windows", "scattered"],
)
def test_every_form_of_kimis_list_keeps_its_meaning_and_comments(world, text):
    path = write(world.home / HOOK_FILES["kimi-code"], text)
    theirs = parsed(path)
    install(world, "kimi-code")
    ours = parsed(path)["hooks"][len(theirs["hooks"]) :]
    assert parsed(path) == theirs | {"hooks": theirs["hooks"] + ours}
    assert {*ours[0]} == {"event", "command", "timeout"}  # Kimi Code allows no unknown key
    assert "# mine" in read(path)
    world.run("uninstall", "--apply")
    assert {"hooks": []} | parsed(path) == theirs


def test_opencodes_plugin_is_a_file_of_its_own_that_is_kept_current(world):
    path = world.home / HOOK_FILES["open-code"]
    theirs = write(path.with_name("notify.ts"), "export const Notify = async () => ({})\n")
    install(world, "opencode")
    plugin = read(path)
    assert "nothing to change" in install(world, "opencode").stdout
    write(path, plugin.replace("session.idle", "session.older"))
    assert verdicts(world) == {"open-code": "broken"}
    install(world, "opencode")
    assert read(path) == plugin
    world.run("uninstall", "--apply")
    assert [*path.parent.glob("*.ts")] == [theirs]


def test_the_agents_own_variables_move_their_files(world):
    moved = {
        "XDG_CONFIG_HOME": "opencode/plugins/ai-memory.ts",
        "COPILOT_HOME": "settings.json",
        "QWEN_HOME": "settings.json",
        "KIMI_CODE_HOME": "config.toml",
    }
    paths = [world.folder / variable / name for variable, name in moved.items()]
    for path in paths:
        path.parent.mkdir(parents=True)
    world.run("install-hooks", "--apply", env={name: str(world.folder / name) for name in moved})
    assert all("session-start" in read(path) for path in paths)
    assert not any(path.is_file() for path in world.home.rglob("*"))


@pytest.mark.skipif(WINDOWS, reason="it needs a POSIX shell")
@pytest.mark.parametrize("agent", THEIR_HOOKS)
def test_the_written_command_runs_from_an_awkward_path(world, agent):
    world.data = world.folder / "Jane's 記憶 $HOME & co (x86)"
    install(world, agent, env={"AI_MEMORY_DATA_DIR": str(world.data)})
    listed = json.dumps(parsed(world.home / HOOK_FILES[agent]))
    commands = map(json.loads, re.findall(r'"command": ("(?:[^"\\]|\\.)*")', listed))
    [command] = [command for command in commands if "user-prompt-submit" in command]
    payload = {"session_id": "one", "cwd": str(world.project), "prompt": TASK}
    stdin = json.dumps(payload).encode()
    subprocess.run(command, shell=True, input=stdin, env=world.env, cwd=world.home, check=True)
    assert world.texts("prompt") == [TASK]
    assert [event["agent"] for event in world.events("open")] == [agent]


# Payloads


def tool(name, fields, **arguments):
    return {"tool_name": name, "tool_input": arguments, **fields}


def cursor_session(world):
    root = "/" + world.project.as_posix().lstrip("/")  # on Windows it writes /c:/Users
    common = {"conversation_id": "one", "cursor_version": "3.20.17", "workspace_roots": [root]}
    passed = {"tool_output": json.dumps({"exitCode": 0, "stdout": "1 passed"}), "duration": 5432}
    return common, [
        ("sessionStart", {"session_id": "one", "is_background_agent": False}),
        ("beforeSubmitPrompt", {"prompt": TASK, "attachments": []}),
        ("postToolUseFailure", tool("Shell", {"error_message": FAILURE}, command="pytest")),
        ("postToolUse", tool("Write", {"cwd": ""}, file_path=str(world.project / "cart.py"))),
        ("postToolUse", tool("Shell", passed, command="pytest")),
        ("afterAgentResponse", {"text": LAST_WORDS}),
        ("stop", {"status": "completed", "loop_count": 0}),
    ]


def copilot_session(world):
    def result(text):
        return {"tool_result": {"result_type": "success", "text_result_for_llm": text}}

    def shell(output, status):
        ending = f"<shellId: 0 completed with exit code {status}>"
        return "PostToolUse", tool("Bash", result(f"{output}\n{ending}"), command="pytest")

    said = {"type": "assistant.message", "data": {"content": LAST_WORDS}}
    aside = {"type": "assistant.message", "agentId": "two", "data": {"content": "No badgers."}}
    log = write(world.folder / "events.jsonl", f"{json.dumps(aside)}\n{json.dumps(said)}\n")
    subagent = {"session_id": "two", "agent_id": "two", "parent_agent_id": "one"}
    common = {"session_id": "one", "cwd": str(world.project), "timestamp": "2026-05-01T10:00:00Z"}
    return common, [
        ("SessionStart", {"source": "new", "initial_prompt": TASK}),
        ("UserPromptSubmit", {"prompt": TASK}),
        shell(FAILURE, 1),
        ("PostToolUse", tool("Edit", result("Updated."), path=str(world.project / "cart.py"))),
        shell("1 passed", 0),
        ("UserPromptSubmit", subagent | {"prompt": "Look for badgers."}),
        ("Stop", {"transcript_path": str(log), "stop_reason": "end_turn"}),
    ]


def qwen_session(world):
    report = "Command: pytest\nDirectory: (root)\nOutput: {}\nError: (none)\nExit Code: {}\n"
    report += "Signal: (none)\nProcess Group PGID: (none)"
    failed = {"error": report.format(FAILURE, 1)}
    passed = {"tool_response": {"llmContent": report.format("1 passed", 0)}}
    attached = "\n--- Content from referenced files ---\nContent from notes.txt:\nwalrus\n"
    edited = {"tool_response": {"llmContent": "The file has been updated."}}
    return {"session_id": "one", "cwd": str(world.project)}, [
        ("SessionStart", {"source": "startup"}),
        ("UserPromptSubmit", {"prompt": TASK + attached, "submitted_prompt": TASK}),
        ("PostToolUseFailure", tool("run_shell_command", failed, command="pytest")),
        ("UserPromptSubmit", {"prompt": ""}),  # it sends one after every tool
        ("PostToolUse", tool("edit", edited, file_path=str(world.project / "cart.py"))),
        ("PostToolUse", tool("run_shell_command", passed, command="pytest")),
        ("Stop", {"last_assistant_message": LAST_WORDS}),
    ]


def kimi_session(world):
    said = {"type": "content.part", "part": {"type": "text", "text": LAST_WORDS}}
    log = world.home / ".kimi-code/sessions/wd_shop/one/agents/main/wire.jsonl"
    write(log, json.dumps({"event": said, "time": 1_777_000_000_000}) + "\n")
    return {"session_id": "one", "cwd": str(world.project)}, [
        ("SessionStart", {"source": "startup"}),
        ("UserPromptSubmit", {"prompt": [{"type": "text", "text": TASK}]}),
        ("PostToolUseFailure", tool("Bash", {"error": {"message": FAILURE}}, command="pytest")),
        ("PostToolUse", tool("Edit", {"tool_output": "Replaced 1 occurrence"}, path="cart.py")),
        ("PostToolUse", tool("Bash", {"tool_output": "1 passed\n"}, command="pytest")),
        ("Stop", {}),
    ]


def opencode_session(world):
    def result(output, status):
        return {"tool_response": {"output": output, "exit_code": status}}

    return {"session_id": "one", "cwd": str(world.project)}, [
        ("SessionStart", {"source": "startup"}),
        ("UserPromptSubmit", {"prompt": [{"type": "text", "text": TASK}]}),
        ("PostToolUse", tool("bash", result(FAILURE, 1), command="pytest")),
        ("PostToolUse", tool("edit", result("Done.", None), filePath="cart.py")),
        ("PostToolUse", tool("bash", result("1 passed", 0), command="pytest")),
        ("Reply", {"text": LAST_WORDS}),
        ("Stop", {}),
    ]


# Each agent's session, which of its hooks prints the handoff, and how that output begins.
SESSIONS = {
    "cursor": (cursor_session, 0, '{"additional_context":"ai-memory: '),
    "copilot-cli": (copilot_session, 0, '{"additionalContext":"ai-memory: '),
    "qwen-code": (qwen_session, 0, '{"hookSpecificOutput":{"hookEventName":"SessionStart"'),
    "kimi-code": (kimi_session, 1, "ai-memory: "),
    "open-code": (opencode_session, 0, "ai-memory: "),
}


def send(world, agent, event, payload, *flags, env=None):
    """What a hook prints. It starts outside the project, as Cursor's do."""
    flags += ("--output", "text") if agent in ("kimi-code", "open-code") else ()
    stdin = json.dumps(payload | {"hook_event_name": event}).encode()
    words = ("hook", "--event", event, "--agent", agent, *flags)
    done = world.run(*words, stdin=stdin, cwd=world.home, env=env)
    assert done.stderr == ""
    return done.stdout


def leave_work(world):
    session = world.session("codex")
    session.prompt(EARLIER)
    session.end()


def agents_recorded(world):
    return sorted(event["agent"] for event in world.events("open"))


@pytest.mark.frozen
@pytest.mark.parametrize("agent", SESSIONS)
def test_an_agent_is_handed_work_in_its_own_form_and_hands_on_its_own(world, agent):
    leave_work(world)
    session, told_at, opening = SESSIONS[agent]
    common, calls = session(world)
    printed = [send(world, agent, event, common | fields) for event, fields in calls]
    told = printed.pop(told_at)
    assert told.startswith(opening) and EARLIER in told
    assert {*map(without_notice, printed)} == {"{}\n" if told.startswith("{") else ""}

    assert agents_recorded(world) == sorted(["codex", agent])
    assert sorted(world.texts("prompt")) == [TASK, EARLIER]
    assert world.texts("reply") == [LAST_WORDS]
    commands = [(event["ok"], event["output"]) for event in world.events("command")]
    assert commands == [(False, FAILURE), (True, "1 passed")]
    assert [event["paths"] for event in world.events("edit")] == [["cart.py"]]
    assert TASK in world.handoff("claude-code")


@pytest.mark.parametrize(
    ("agent", "event", "fields", "reasons"),
    [
        ("cursor", "stop", {"status": "aborted"}, ["interrupt"]),
        ("cursor", "stop", {"status": "error"}, ["error"]),
        ("cursor", "postToolUseFailure", {"is_interrupt": True}, ["interrupt"]),
        ("copilot-cli", "ErrorOccurred", {"error_context": "model_call"}, ["limit"]),
        ("copilot-cli", "ErrorOccurred", {"error_context": "tool_execution"}, []),
        ("qwen-code", "StopFailure", {"error": "rate_limit"}, ["limit"]),
        ("kimi-code", "StopFailure", {"error": None, "error_message": "429 Slow down"}, ["limit"]),
    ],
)
def test_a_turn_that_is_cut_short_says_why(world, agent, event, fields, reasons):
    common, _ = SESSIONS[agent][0](world)
    send(world, agent, event, common | {"error": {"message": "429 Slow down"}} | fields)
    assert [stop["reason"] for stop in world.events("stop")] == reasons


def test_kimis_todo_list_is_a_plan(world):
    todos = [{"title": "Fix the sum", "status": "done"}, {"title": "Add tax", "status": "pending"}]
    common, calls = kimi_session(world)
    for event, fields in (calls[1], ("PostToolUse", tool("TodoList", {}, todos=todos))):
        send(world, "kimi-code", event, common | fields)
    assert to_do_in(world.handoff()) == ["Add tax"]


def test_cursors_commands_are_timed(world):
    common, calls = cursor_session(world)
    send(world, "cursor", "postToolUse", common | calls[4][1])
    assert [event.get("ms") for event in world.events("command")] == [5432]


def test_cursors_first_prompt_may_overtake_its_start(world):
    leave_work(world)
    common, (start, prompt, *_) = cursor_session(world)
    printed = [send(world, "cursor", event, common | fields) for event, fields in (prompt, start)]
    assert "".join(printed).count("pending handoff") == 1
    assert agents_recorded(world) == ["codex", "cursor"]


def test_cursors_background_agent_takes_no_handoff(world):
    leave_work(world)
    common, _ = cursor_session(world)
    assert send(world, "cursor", "sessionStart", common | {"is_background_agent": True}) == "{}\n"
    assert EARLIER in world.handoff()


# Agents that run Claude Code's hooks

BORROWERS = {"cursor": None, "copilot-cli": {"COPILOT_CLI": "1"}}


@pytest.mark.parametrize("agent", BORROWERS)
def test_borrowed_hooks_record_the_agent_that_ran_them(world, agent):
    leave_work(world)
    session, _, opening = SESSIONS[agent]
    common, calls = session(world)
    told, _ = (
        send(world, "claude-code", event, common | fields, env=BORROWERS[agent])
        for event, fields in calls[:2]
    )
    assert told.startswith(opening) and EARLIER in told
    assert agents_recorded(world) == sorted(["codex", agent])


@pytest.mark.parametrize("agent", BORROWERS)
def test_borrowed_hooks_are_silent_beside_the_agents_own(world, agent):
    install(world, agent)
    leave_work(world)
    common, calls = SESSIONS[agent][0](world)
    for event, fields in calls[:3]:
        assert send(world, "claude-code", event, common | fields, env=BORROWERS[agent]) == "{}\n"
        send(world, agent, event, common | fields, env=BORROWERS[agent])
    assert sorted(world.texts("prompt")) == [TASK, EARLIER]
    assert world.texts("command") == ["pytest"]


@pytest.mark.parametrize(
    ("agent", "fields", "env"),
    [
        ("grok", {"workspaceRoot": "/shop"}, {}),
        ("devin", {}, {"DEVIN_PROJECT_DIR": "/shop"}),
    ],
)
def test_a_borrower_that_may_ignore_our_output_takes_no_handoff(world, agent, fields, env):
    leave_work(world)
    payload = {"hook_event_name": "SessionStart", "session_id": "one", "cwd": str(world.project)}
    variables = env | {"CLAUDE_PROJECT_DIR": str(world.project)}
    done = world.run(stdin=json.dumps(payload | fields).encode(), env=variables)  # without `args`
    assert done.stdout == "{}\n"
    assert agents_recorded(world) == sorted(["codex", agent])
    assert EARLIER in world.handoff()


def test_vs_code_is_handed_work_through_claude_codes_hooks_too(world):
    leave_work(world)
    payload = {"hook_event_name": "SessionStart", "session_id": "one", "cwd": str(world.project)}
    payload["timestamp"] = "2026-05-01T10:00:00Z"
    variables = {"CLAUDE_PROJECT_DIR": str(world.project)}
    done = world.run(stdin=json.dumps(payload).encode(), env=variables)  # without `args`
    assert EARLIER in json.loads(done.stdout)["hookSpecificOutput"]["additionalContext"]
    assert agents_recorded(world) == ["codex", "vscode"]


def test_claude_code_started_by_another_agent_is_still_claude_code(world):
    install(world, "copilot-cli")
    inherited = {"COPILOT_CLI": "1", "DEVIN_PROJECT_DIR": "/shop", "CLAUDE_CODE_SESSION_ID": "one"}
    world.session(env=inherited, session_id="one").prompt(TASK)
    assert agents_recorded(world) == ["claude-code"]


# Any other agent


def documented_calls(world):
    """The events and payloads in the manual's table."""
    page = read(ROOT / "docs" / "agents.md")
    manual = page.partition("| `--event` |")[2].partition("`--output`")[0]
    common = {"session_id": "7f3a", "cwd": str(world.project)}
    rows = re.findall(r"(?m)^\| `([a-z-]+)` \| `(\{.*\})` \|", manual)
    return [(event, common | json.loads(fields)) for event, fields in rows]


@pytest.mark.parametrize("output", ["text", "json"])
def test_the_generic_payload_works_as_documented(world, output):
    leave_work(world)
    calls = documented_calls(world)
    told, *rest = (send(world, "my-agent", *call, "--output", output) for call in calls)
    if output == "json":
        told = json.loads(told)["hookSpecificOutput"]["additionalContext"]
    assert told.startswith("ai-memory: pending handoff") and EARLIER in told
    assert {*rest} == {"{}\n" if output == "json" else ""}

    assert [stop["reason"] for stop in world.events("stop")] == ["done", "limit", "interrupt"]
    assert [event["ok"] for event in world.events("command")] == [False]
    assert len(world.events("session-end")) == 2
    handoff = world.handoff()
    for fact in ("my-agent", TASK, "cart.py", "1 failed", "Add tax", LAST_WORDS):
        assert fact in handoff


def test_without_output_an_unknown_agent_is_recorded_and_takes_no_handoff(world):
    leave_work(world)
    assert {send(world, "my-agent", *call) for call in documented_calls(world)[:2]} == {"{}\n"}
    assert agents_recorded(world) == ["codex", "my-agent"]
    assert EARLIER in task_in(world.handoff())


# MCP

# Each client's file, the key of its servers, and the fields that it needs beside the command.
MCP_FILES = {
    "zed": (
        f"{APPS}/Zed/settings.json" if WINDOWS else ".config/zed/settings.json",
        "context_servers",
        {},
    ),
    "vscode": (f"{APPS}/Code/User/mcp.json", "servers", {"type": "stdio"}),
    "claude-desktop": (f"{APPS}/Claude/claude_desktop_config.json", "mcpServers", {}),
    "cursor": (".cursor/mcp.json", "mcpServers", {}),
    "open-code": (".config/opencode/opencode.json", "mcp", {"type": "local"}),
    "copilot-cli": (".copilot/mcp-config.json", "mcpServers", {"type": "local", "tools": ["*"]}),
    "qwen-code": (".qwen/settings.json", "mcpServers", {}),
    "kimi-code": (".kimi-code/mcp.json", "mcpServers", {}),
}
COMMENTED = {
    "beside another": """\
// My settings
{
  "theme": "https://example.com/*", // dark
  "KEY": {
    // Ours at work
    "docs": { "command": "docs-server" }, // 夜
  },
}
""",
    "no servers": '// My settings\r\n{\r\n  "theme": "dark" // mine\r\n}\r\n',
    "empty": '{\n  "KEY": {\n    // none yet\n  }\n}\n',
    "only a comment": "// My settings",
}


@pytest.mark.parametrize("client", MCP_FILES)
def test_each_client_gets_a_server_that_runs_and_loses_nothing(world, client):
    name, key, fields = MCP_FILES[client]
    theirs = json.dumps({"theme": "dark", key: {"docs": {"command": "docs"}}}, indent=4) + "\n"
    path = write(world.home / name, theirs)
    world.run("install-mcp", "--apply")  # it finds the client by its folder
    servers = parsed(path)[key]
    entry = servers.pop("ai-memory")
    assert servers == {"docs": {"command": "docs"}}
    command = entry.pop("command")
    program, *arguments = command if client == "open-code" else [command, *entry.pop("args")]
    assert entry == fields
    request = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}\n'
    assert "memory_query" in world.run(*arguments, program=program, stdin=request).stdout

    assert "nothing to change" in world.run("install-mcp", "--client", client, "--apply").stdout
    world.run("uninstall", "--apply")
    assert read(path) == theirs


@pytest.mark.parametrize("text", COMMENTED.values(), ids=COMMENTED)
def test_comments_in_an_editors_settings_outlive_installing_and_uninstalling(world, text):
    rows = [MCP_FILES[client] for client in ("zed", "vscode", "open-code")]
    names = {name.replace("opencode.json", "opencode.jsonc"): key for name, key, _ in rows}
    paths = {write(world.home / n, text.replace("KEY", key)): key for n, key in names.items()}
    for command in ("install-mcp", "uninstall"):
        world.run(command, "--apply")
        for path, key in paths.items():
            servers = parsed(path).get(key, {})
            assert ("ai-memory" in servers) == (command == "install-mcp")
            assert ("docs" in servers) == ("docs" in text)
            assert all(comment in read(path) for comment in re.findall(r"// [^\r\n]*", text))
    assert not (world.home / MCP_FILES["open-code"][0]).exists()


def test_unreadable_mcp_settings_are_left_with_an_entry_to_add_by_hand(world):
    paths = [write(world.home / name, '{"theme": ') for name, _, _ in MCP_FILES.values()]
    before = snapshot(world.home)
    done = world.run("install-mcp", "--apply", check=False)
    assert done.returncode == 1
    assert all(f"cannot edit {path}" in done.stderr for path in paths)
    assert done.stderr.count("add this by hand") == len(paths)
    assert snapshot(world.home) == before


@pytest.mark.skipif(not WINDOWS, reason="only Windows has app packages")
def test_claude_desktop_as_a_windows_package_gets_its_private_file(world):
    private = world.home / "AppData/Local/Packages/Claude_pzs8/LocalCache/Roaming/Claude"
    private.mkdir(parents=True)
    world.run("install-mcp", "--apply")
    assert "ai-memory" in parsed(private / "claude_desktop_config.json")["mcpServers"]


def test_a_client_without_hooks_is_pointed_to_mcp(world):
    done = install(world, "zed", check=False)
    assert done.returncode == 1
    assert "install-mcp --client zed" in done.stderr


# Instructions


def markdown_files(world):
    return {path.name: read(path) for path in world.project.glob("*.md")}


def test_instructions_make_agents_md_which_uninstall_removes(world):
    block = world.run("install-instructions", "--print").stdout.replace("\r\n", "\n")
    assert "memory_handoff_accept" in block
    assert markdown_files(world) == {}
    world.run("install-instructions")
    assert markdown_files(world) == {"AGENTS.md": block}
    world.run("uninstall", "--apply")
    assert markdown_files(world) == {}


@pytest.mark.parametrize("newline", ["\r\n", "\n"], ids=["windows", "unix"])
def test_instructions_join_the_files_that_exist_once_and_are_undone(world, newline):
    theirs = dict.fromkeys(("CLAUDE.md", "GEMINI.md"), f"# 店{newline}{newline}Use tabs.{newline}")
    for name, text in theirs.items():
        write(world.project / name, text)
    world.run("install-instructions")
    installed = markdown_files(world)
    assert installed.keys() == theirs.keys()
    for name, text in installed.items():
        assert text.startswith(theirs[name]) and "memory_query" in text
        assert text.count("\n") == text.count(newline)
    world.run("install-instructions")
    assert markdown_files(world) == installed
    world.run("uninstall", "--only", "instructions", "--apply")
    assert markdown_files(world) == theirs


def test_an_older_block_is_replaced_where_it_stands(world):
    older = "Above.\n<!-- ai-memory:start -->\nStale.\n<!-- ai-memory:end -->\nBelow.\n"
    path = write(world.project / ".github" / "rules.md", older)
    world.run("install-instructions", "--target", ".github/rules.md")
    assert re.fullmatch(r"(?s)Above.\n<!--.*memory_query.*-->\nBelow.\n", read(path))
    assert "Stale." not in read(path)
    assert markdown_files(world) == {}


def test_instructions_refuse_a_block_that_never_ends(world):
    text = "<!-- ai-memory:start -->\nMy own rules.\n"
    write(world.project / "AGENTS.md", text)
    done = world.run("install-instructions", check=False)
    assert done.returncode == 1
    assert "not one pair" in done.stderr
    assert markdown_files(world) == {"AGENTS.md": text}
