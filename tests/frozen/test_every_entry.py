"""Each command and each hook, on the executable. Most other tests run the source, in a fork.

The build leaves modules and codecs out, and a hook starts before the rest can be imported. So each
case does real work, in a project with the files that make a hook read more than its payload.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

import ai_memory
from tests.support.harness import BINARY, PROGRAM, WINDOWS, assert_fits_a_hook
from tests.support.mock_provider import MockProvider
from tests.support.remembering import say
from tests.support.rust_store import Rust
from tests.support.serving import Server, rpc
from tests.support.syncing import GIT
from tests.support.transcript_builders import BUILDERS

TASK = "Fix the total of the café's cart 表"
SECRET = "Zq7Xw2" + "Kv9Jm4plum"
FILES = {
    ".env": f"DB_PASSWORD={SECRET}\n".encode(),
    ".env.local": f"API_TOKEN={SECRET}2\r\n".encode("utf-16"),  # as PowerShell writes it
    ".ai-memory.toml": '[capture]\nignore_paths = ["secrets/**"]\n'.encode("utf-8-sig"),
    ".gitignore": b".env*\n",
    "AGENTS.md": b"Amounts are pennies.\n",
    "cart.py": b"total = 0\n",
}


def furnish(world):
    for name, data in FILES.items():
        (world.project / name).write_bytes(data)
    return world


# Commands

# A command's arguments, and something that it then prints. They run in this order, on one store.
CALLS = {
    "init": ("--yes", "Claude Code"),
    "install-hooks": ("--agent kimi-code --apply", "Kimi Code"),
    "install-mcp": ("--client codex --apply", "Codex"),
    "install-instructions": ("", "AGENTS.md"),
    "import": ("ai-memory ../rust --json", "blog"),
    "maintain": ("", ""),
    "status": ("", "Data directory"),
    "doctor": ("--fix", "a handoff arrived"),
    "llm-test": ("--json", '"model"'),
    "bench": ("--runs 1 --sessions 1", " ms"),
    "run": ("claude", "the agent ran"),
    "continue": ("claude", "the agent ran"),
    "hook": ("--event user-prompt-submit --check-capture", "keep"),
    "handoff": ("--full", TASK),
    "why": ("cart.py", TASK),
    "log": ("", "cart"),
    "sessions": ("", "claude-code"),
    "projects": ("", "shop"),
    "session restore": ("-s first", TASK),
    "session end": ("-s first --export-metrics --json", "first"),
    "stats": ("--json", "claude-code"),
    "write-page": ("--path money.md --tag billing --body 'Amounts are pennies.'", "money.md"),
    "read-page": ("--path money.md", "pennies"),
    "reindex": ("", "page"),
    "search": ("pennies", "money.md"),
    "lint": ("--json", "["),
    "mcp": ("", "memory_query"),
    "delete-page": ("--path money.md", "money.md"),
    "remember": ("'Never use floats for money.'", "Remembered"),
    "reflect": ("--from -", "whole pennies"),
    "suggestions": ("--json", "["),
    "rules": ("--write", "AGENTS.md"),
    "memories": ("", "floats"),
    "consolidate": ("--json", "{"),
    "forget-sweep": ("--json", "{"),
    "bridge": ("sync --apply --json", "{"),
    "forget": ("floats", "floats"),
    "changes": ("", "forgotten"),
    "undo": ("--json", "{"),
    "memory store": ("owner Ana", ""),
    "memory get": ("owner", "Ana"),
    "memory list": ("", "owner"),
    "memory query": ("Ana", "owner"),
    "memory stats": ("--json", "{"),
    "memory export": ("../values.json", "1"),
    "memory delete": ("owner", ""),
    "memory import": ("../values.json", "1"),
    "memory cleanup": ("", "0"),
    "memory clear": ("--namespace default", "1"),
    "sync": ("../remote.git --json", "{"),
    "backup": ("--to ../backup.tar.gz", "backup.tar.gz"),
    "restore": ("--from ../backup.tar.gz --force", "Restored"),
    "audit-contamination": ("--json", "["),
    "redact": ("--confirm --json", "{"),
    "session erase": ("first --confirm --json", "{"),
    "purge-project": ("--confirm", "shop"),
    "completions": ("bash", "complete"),
    "uninstall": ("--apply", "settings.json"),
}
INPUT = {"hook": {"prompt": TASK}, "mcp": rpc("tools/list")}
INPUT["reflect"] = {"memories": [{"text": "Totals are whole pennies.", "quotes": [TASK]}]}
STATUS = {"doctor": 1}  # Codex has yet to trust its hooks
LONG_PATH_PREFIX = "\\\\?\\"  # Windows' own, which a shell doesn't take
NAMING_A_FOLDER = {"init", "status", "delete-page", "backup", "restore", "uninstall"}
CAN_RUN = {"sync": GIT, "run": not WINDOWS, "continue": not WINDOWS}  # the agent here is a script


def test_no_command_lacks_a_case():
    assert {*CALLS, "serve"} == set(ai_memory.COMMANDS)


def set_the_scene(world):
    for builder in BUILDERS:
        transcript = builder(world)
        transcript.prompt("Print an invoice.")
        transcript.reply("Printed.")
    first = world.session(session_id="first")
    first.prompt(TASK)
    first.edit("cart.py")
    first.hit_limit()
    rust = Rust(world.folder / "rust")
    with contextlib.closing(rust.db):
        rust.project("blog", world.repository("blog"))
        rust.page("posts.md", "Posts are in MDX.")
    (agent := world.folder / "bin" / "claude").parent.mkdir()
    agent.write_text(f"#!{sys.executable}\nprint('the agent ran')\n")
    agent.chmod(0o700)
    world.env["PATH"] = str(agent.parent)
    if GIT:
        command = [GIT, "init", "-q", "--bare", world.folder / "remote.git"]
        subprocess.run(command, env=world.env, check=True)


def test_each_command(world):
    set_the_scene(furnish(world))
    failed = {}
    with MockProvider() as provider:
        variables = {"llm-test": provider.env(), "sync": {"PATH": os.path.dirname(GIT or "")}}
        for name, (arguments, expected) in CALLS.items():
            if CAN_RUN.get(name, True):
                done = world.run(
                    *name.split(),
                    *shlex.split(arguments),
                    stdin=json.dumps(INPUT.get(name, {})).encode(),
                    env=variables.get(name),
                    program=BINARY,
                    check=False,
                )
                is_right = done.returncode == STATUS.get(name, 0) and expected in done.stdout
                if not is_right or (name in NAMING_A_FOLDER and LONG_PATH_PREFIX in done.stdout):
                    failed[name] = done.stdout + done.stderr
    assert not failed, "\n".join(f"{name}: {printed}" for name, printed in failed.items())


def test_serve(world):
    say(furnish(world), TASK)
    world.run("write-page", "--path", "money.md", "--body", "Amounts are *pennies*.")
    with Server(world) as server:
        assert server.api("search", q="pennies", project="shop")
        assert "<em>pennies</em>" in server.get("/web/w/default/shop/p/money.md").text
        assert "memory_query" in server.post("/mcp", rpc("tools/list")).text


def test_search_finds_other_forms_of_a_word_and_hooks_do_without_the_stemmer(world):
    world.run("write-page", "--path", "pay.md", "--body", "Оплата проходит через банковскую карту.")
    assert [hit["path"] for hit in world.json("search", "банковскими", program=BINARY)] == [
        "pay.md"
    ]
    world.run("remember", "Оплата идёт через банк.")
    world.program = shutil.copytree(world.program.parent, world.folder / "copy") / PROGRAM
    [stemmer] = world.program.parent.glob("lib-*/Stemmer*")
    stemmer.unlink()
    say(world, "Исправь оплату через банк.")
    assert "Исправь" in world.handoff()
    assert_nothing_went_wrong(world)


# Hooks

EVENTS = [*dict.fromkeys(ai_memory.HOOK_EVENTS.values())]


def assert_nothing_went_wrong(world):
    assert not (world.data / "local" / "errors.jsonl").exists()
    assert world.traces(SECRET) == []


@pytest.mark.parametrize("agent", ai_memory.AGENTS)
def test_each_hook_event(world, agent):
    """One payload has the fields of every agent's dialect."""
    say(furnish(world), "Rename the coupon module.")
    project, prompt = str(world.project), f"{TASK}. Never use floats. Log in with {SECRET}."
    payload = {
        **dict.fromkeys(("session_id", "conversation_id", "conversationId"), "one"),
        **dict.fromkeys(("prompt", "submitted_prompt", "lastUserInput"), prompt),
        **dict.fromkeys(("workspace_roots", "workspacePaths"), [project]),
        **dict.fromkeys(("last_assistant_message", "text"), "The total is fixed."),
        "cwd": project,
        "tool_name": "Bash",
        "tool_input": {"command": "cat .env && pytest -q"},
        "tool_response": {"stdout": FILES[".env"].decode()},
    }
    for event in EVENTS:
        words = ("hook", "--event", event, "--agent", agent)
        done = world.run(*words, stdin=json.dumps(payload).encode())
        assert done.stderr == "", event
        assert_fits_a_hook(done.stdout)
    assert any(TASK in text for text in world.texts("prompt"))
    assert_nothing_went_wrong(world)


@pytest.mark.parametrize("form", ["single file", "unpacked"])
@pytest.mark.parametrize("name", FILES)
def test_a_hook_reads_one_such_file_with_no_other_to_load_its_libraries(world, name, form):
    (world.project / name).write_bytes(FILES[name])
    world.program = BINARY if form == "single file" else world.program
    session = world.session()
    session.start()
    session.prompt(TASK)
    session.shell(f"cat {name}", "total = 0")
    session.edit(name)
    session.reply("Done.")
    assert TASK in world.handoff()
    assert_nothing_went_wrong(world)


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_hook_reads_each_agents_transcript(world, builder):
    transcript = builder(furnish(world))
    transcript.prompt(TASK)
    transcript.reply("The total is fixed.")
    transcript.hooks.end()
    assert "The total is fixed." in world.handoff()
    assert_nothing_went_wrong(world)
