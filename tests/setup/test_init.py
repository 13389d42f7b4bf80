"""The first five minutes: `init`, the PATH, the help, the bare command and the MCP tools."""

import json
import os
import re
import subprocess
import sys

import pytest

import ai_memory
from tests.support.harness import WINDOWS, snapshot
from tests.support.serving import eventually, rpc

# On Windows `init --yes` edits the real registry; test_windows.py does so and puts it back.
posix_only = pytest.mark.skipif(WINDOWS, reason="the PATH is set by a link and a shell profile")

TASK = "Round the cart total to whole cents"
OWN_LINES = "alias ll='ls -l'\n"


@pytest.fixture
def newcomer(world):
    """Someone with Claude Code, one earlier session of it, and a bash profile."""
    world.env["SHELL"] = "/bin/bash"
    (world.home / ".bashrc").write_text(OWN_LINES)
    (world.home / ".bash_profile").write_text(". ~/.bashrc\n")
    record = {"type": "user", "uuid": "1", "cwd": str(world.project)}
    record |= {"timestamp": "2026-05-01T10:00:00Z", "message": {"role": "user", "content": TASK}}
    (history := world.home / ".claude" / "projects" / "shop").mkdir(parents=True)
    (history / "earlier.jsonl").write_text(json.dumps(record) + "\n")
    return world


def init_at_terminal(world, typed):
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    try:
        command = [world.program, "init"]
        subprocess.run(command, env=world.env, timeout=120, check=True, **streams)
        return os.read(keyboard, 65536).decode()
    finally:
        os.close(keyboard)
        os.close(terminal)


def in_shell(world, line):
    return world.run("-c", line, program="/bin/bash").stdout


@posix_only
def test_one_yes_sets_up_everything_and_uninstall_takes_it_back(newcomer):
    world, link = newcomer, newcomer.home / ".local" / "bin" / "ai-memory"
    before = snapshot(world.home)
    assert "None of that was done" in init_at_terminal(world, b"n\n")
    assert snapshot(world.home) == before and world.events("prompt") == []

    shown = init_at_terminal(world, b"\n")
    assert shown.count("[Y/n]") == 1 and "] 1/1" in shown
    assert "works in new terminals" in shown
    assert "UserPromptSubmit" in (world.home / ".claude" / "settings.json").read_text()
    assert "ai-memory" in json.loads((world.home / ".claude.json").read_bytes())["mcpServers"]
    assert TASK in in_shell(world, ". ~/.bash_profile; ai-memory sessions")

    world.env["SHELL"] = "/bin/zsh"  # the line goes from whichever shell's profile has it
    world.run("uninstall", program=link)
    assert link.exists()
    world.run("uninstall", "--apply", program=link)
    assert not os.path.lexists(link)
    assert (world.home / ".bashrc").read_text() == OWN_LINES
    assert (world.home / ".bash_profile").read_text() == ". ~/.bashrc\n"


@posix_only
def test_the_thing_to_try_works_in_the_same_terminal_and_a_second_init_has_nothing_to_do(newcomer):
    newcomer.env["AI_MEMORY_DATA_DIR"] = None
    last_line = newcomer.run("init", "--yes").stdout.splitlines()[-1]
    assert TASK in in_shell(newcomer, last_line.partition(": ")[2])
    again = in_shell(newcomer, ". ~/.bash_profile; ai-memory init")
    assert "nothing to set up" in again and again.endswith(": ai-memory log --all-projects\n")


@posix_only
def test_someone_elses_program_keeps_its_place_on_the_path(newcomer):
    (theirs := newcomer.home / ".local" / "bin" / "ai-memory").parent.mkdir(parents=True)
    theirs.write_text("theirs")
    assert "is another file" in newcomer.run("init", "-y", program=newcomer.program).stdout
    newcomer.run("uninstall", "--apply", program=newcomer.program)
    assert theirs.read_text() == "theirs"
    assert (newcomer.home / ".bashrc").read_text() == OWN_LINES


def test_status_calls_broken_what_doctor_does(world):
    for agent in ("claude-code", "codex", "gemini-cli"):
        world.run("install-hooks", "--agent", agent, "--apply")
    (world.home / ".claude" / "settings.json").write_text("{}")
    findings = world.json("doctor", check=False)["findings"]
    broken = {f["check"]: f["detail"] for f in findings if f["level"] == "broken"}
    agents = world.json("status")["agents"]
    assert {agent["agent"]: agent["problem"] for agent in agents if agent["problem"]} == broken
    assert sorted(broken) == ["claude-code", "codex"]  # which has not been told to trust them


def test_help_puts_ten_commands_first_and_names_every_other_once(world):
    everyday, _, rest = world.run("--help").stdout.partition("Sessions:")
    first = re.findall(r"(?m)^  ([\w-]+)  ", everyday)
    others = re.findall(r"(?:: +|, )([\w-]+)", ": " + rest.partition("For example")[0])
    choices = world.run("nonsense", check=False).stderr.partition("choose from")[2]
    assert len(first) == 10 and first[0] == "init"
    assert sorted(first + others) == sorted(re.findall(r"[\w-]+", choices))


def test_the_bare_command_says_what_is_open_and_takes_a_piped_payload_for_a_hook(world):
    assert "Nothing is set up yet" in world.run().stdout
    payload = {"hook_event_name": "UserPromptSubmit", "session_id": "one", "prompt": TASK}
    assert json.loads(world.run(stdin=json.dumps(payload).encode()).stdout) == {}
    world.session(session_id="one").end()
    opening, task, *_ = world.run().stdout.splitlines()
    assert opening == "Unfinished in shop:" and TASK in task


def ask_server(world, *words, request, **options):
    done = world.run(*words, stdin=json.dumps(request).encode() + b"\n", **options)
    return json.loads(done.stdout)["result"]


def test_a_new_entry_offers_the_core_tools_and_an_old_one_keeps_all(world):
    def tools_after_install(*flags):
        install = ("install-mcp", "--client", "claude-code", "--apply", *flags)
        world.run(*install, program=world.program)
        entry = json.loads((world.home / ".claude.json").read_bytes())["mcpServers"]["ai-memory"]
        listed = ask_server(world, *entry["args"], request=rpc("tools/list"))
        return {tool["name"] for tool in listed["tools"]}

    core, every = tools_after_install(), tools_after_install("--tools", "all")
    assert len(core) == 9 and core < every and len(every) >= 24
    assert tools_after_install() == every


def test_a_server_started_in_system32_makes_no_project_of_it(world):
    world.session().prompt(TASK)
    (folder := world.folder / "Windows" / "System32").mkdir(parents=True)
    call = rpc("tools/call", name="memory_write_page", arguments={"path": "a", "body": "Text."})
    ask_server(world, "mcp", request=call, cwd=folder)
    assert "system32" not in world.run("projects").stdout.lower()


def test_bench_counts_in_a_turn_only_the_hooks_that_an_agent_waits_for(world):
    report = world.json("bench", "--runs", 1, "--sessions", 1, program=world.program)
    ms = {r["event"]: r["median_ms"] for r in report["results"] if r["route"] == "installed"}
    turn = ms["user-prompt-submit"] + ms["stop"]
    assert report["turn_ms"]["open-code"] == pytest.approx(turn, abs=0.1)
    assert report["turn_ms"]["claude-code"] == pytest.approx(
        turn + 8 * ms["post-tool-use"], abs=0.1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it fakes another system")
def test_on_a_mac_no_new_profile_hides_the_one_that_bash_reads(monkeypatch, tmp_path):
    (tmp_path / ".profile").write_text(OWN_LINES)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setattr(ai_memory, "xdg_config", lambda *below: str(tmp_path.joinpath(*below)))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert ai_memory.ShellProfile.with_path().path == tmp_path / ".profile"


@posix_only
def test_init_leaves_a_large_history_to_the_background(newcomer):
    [small] = newcomer.home.glob(".claude/projects/*/*.jsonl")
    large = small.with_name("large.jsonl")
    large.write_bytes(small.read_bytes().replace(b"cart", b"tax") + b"\n" + b" " * (11 << 20))
    os.utime(large, (1e9, 1e9))
    told = newcomer.run("init", "--yes", env={"AI_MEMORY_BACKGROUND": None}).stdout
    assert "Imported 1 session. The rest follow in the background" in told
    eventually(lambda: newcomer.json("status")["importing"] is None)
    assert len(newcomer.json("sessions")) == 2
