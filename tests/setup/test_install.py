"""`init`, `install-hooks`, `uninstall` and `run`."""

import json
import os
import re
import shlex
import shutil
import sys
import tomllib

import pytest

from tests.support.harness import BINARY, PROGRAM, WINDOWS
from tests.support.terminal import init_at_a_terminal

posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX modes, links, shells or terminals")

FILES = {
    "claude-code": ".claude/settings.json",
    "codex": ".codex/hooks.json",
    "gemini-cli": ".gemini/settings.json",
}
AWKWARD = "Jane's 記憶　$HOME & co (x86)"


def group(command, **fields):
    return {**fields, "hooks": [{"type": "command", "command": command}]}


THEIRS = {
    "model": "opus",
    "hooks": {
        "SessionStart": [group("echo こんにちは", matcher="startup")],
        "Notification": [group("notify-send done")],
    },
    "permissions": {"allow": ["Bash(npm test:*)"], "deny": []},
}


def seed(world, agent="claude-code", content=THEIRS):
    path = world.home / FILES[agent]
    path.parent.mkdir(exist_ok=True)
    if not isinstance(content, bytes):
        content = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
    path.write_bytes(content)
    return path


def add_agents(world, *agents):
    """Make these agents, and no others, present."""
    world.env["PATH"] = str(world.folder / "bin")
    for agent in agents or FILES:
        (world.home / FILES[agent]).parent.mkdir()


def hooks_of(world, agent):
    return json.loads((world.home / FILES[agent]).read_bytes())["hooks"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def backups(path):
    return sorted(path.parent.glob(f"{path.name}.bak-*"))


def test_init_makes_the_store_and_only_prints_how_to_install_hooks(world):
    world.installer = BINARY
    add_agents(world, "codex", "gemini-cli")
    said = world.run("init").stdout
    assert re.findall(r"install-hooks --agent (\S+) --apply", said) == ["codex", "gemini-cli"]
    assert str(world.data) in said
    assert tomllib.loads((world.data / "settings.toml").read_text("utf-8"))["format"] == 1
    [launcher] = world.data.glob(f"runtime/*/{PROGRAM}")
    assert world.run("--version", program=launcher).stdout.startswith("ai-memory ")
    assert files_in(world.home) == {}


def test_init_can_be_repeated_without_losing_settings_or_memory(world):
    add_agents(world, "codex")
    world.run("install-hooks", "--apply")
    (world.data / "settings.toml").write_bytes(b"[handoff]\nbudget = 3000\n")
    world.session().prompt("Rename the billing module.")
    before = files_in(world.data) | files_in(world.home)
    assert "install-hooks" not in world.run("init").stdout
    assert files_in(world.data) | files_in(world.home) == before


@posix_only
def test_the_command_that_init_prints_works_as_typed(world):
    world.installer = BINARY
    add_agents(world, "codex")
    said = world.run("--data-dir", world.folder / AWKWARD, "init").stdout
    [command] = re.findall(r"or only: (.* install-hooks .*)", said)
    world.run("-c", command, program="/bin/sh")
    words = shlex.split(hooks_of(world, "codex")["Stop"][0]["hooks"][0]["command"])
    assert str(world.folder / AWKWARD) in words


@posix_only
@pytest.mark.parametrize(
    ("typed", "installed"),
    [(b"y\n", [*FILES]), (b"\x04", [])],
    ids=["yes", "end of input"],
)
def test_init_on_a_terminal_installs_every_agents_hooks_if_agreed(world, typed, installed):
    add_agents(world)
    init_at_a_terminal(world, typed)
    assert [agent for agent, file in FILES.items() if (world.home / file).exists()] == installed


@posix_only
def test_init_makes_the_store_owner_only(world):
    world.installer = BINARY
    world.data.mkdir(mode=0o755)
    world.run("init")
    assert [p for p in (world.data, *world.data.rglob("*")) if p.stat().st_mode & 0o077] == []


def test_init_refuses_a_file_as_the_data_directory_and_leaves_it_alone(world):
    world.data.write_bytes(b"notes")
    mode = world.data.stat().st_mode
    done = world.run("init", check=False)
    assert done.returncode == 1
    assert str(world.data) in done.stderr
    assert (world.data.read_bytes(), world.data.stat().st_mode) == (b"notes", mode)


def test_a_dry_run_writes_nothing_and_shows_what_apply_then_writes(world):
    path = seed(world)
    before = files_in(world.home)
    shown = world.run("install-hooks", "--agent", "claude-code").stdout
    assert "--apply" in shown
    assert files_in(world.home) == before
    assert not world.data.exists()
    world.run("install-hooks", "--agent", "claude-code", "--apply")
    new = set(path.read_text("utf-8").splitlines()) - set(before[path].decode().splitlines())
    assert new
    assert new <= {line[1:] for line in shown.splitlines() if line.startswith("+")}


def test_the_change_shown_gives_away_no_key_from_the_settings(world):
    key = "sk-ant-api03-" + "Ab3x" * 20
    path = seed(world, content=json.dumps({"env": {"ANTHROPIC_API_KEY": key}}).encode())
    assert key not in world.run("install-hooks", "--agent", "claude-code", "--apply").stdout
    assert key in path.read_text("utf-8")


def test_installing_backs_up_keeps_what_is_theirs_and_changes_nothing_the_second_time(world):
    original = {path: path.read_bytes() for path in (seed(world, agent) for agent in FILES)}
    world.run("install-hooks", "--apply")
    for path, content in original.items():
        assert [backup.read_bytes() for backup in backups(path)] == [content]
        settings = json.loads(path.read_bytes())
        assert list(settings) == list(THEIRS)
        assert settings | {"hooks": THEIRS["hooks"]} == THEIRS
        assert settings["hooks"]["Notification"] == THEIRS["hooks"]["Notification"]
        theirs, ours = settings["hooks"]["SessionStart"]  # Codex ties trust to the position
        assert [theirs] == THEIRS["hooks"]["SessionStart"]
        assert "session-start" in json.dumps(ours)
    installed = files_in(world.home)
    world.run("install-hooks", "--apply")
    assert files_in(world.home) == installed


def test_each_agent_gets_entries_in_its_own_form(world):
    add_agents(world)
    said = world.run("install-hooks", "--apply").stdout
    claude, codex, gemini = (hooks_of(world, agent) for agent in FILES)
    turn = {"SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"}
    assert set(claude) >= turn | {"PostToolUse", "PostToolUseFailure", "StopFailure"}
    assert set(codex) >= turn
    assert set(gemini) >= {"SessionStart", "BeforeAgent", "AfterAgent", "SessionEnd"}
    assert "PreCompress" not in gemini  # it fires before every request to the model
    for [entry] in claude.values():
        [handler] = entry["hooks"]
        assert world.data.joinpath("runtime") in world.data.joinpath(handler["command"]).parents
        assert handler["args"][-2:] == ["--agent", "claude-code"]
    assert not any("args" in entry["hooks"][0] for [entry] in (*codex.values(), *gemini.values()))
    assert all(entry["hooks"][0]["timeout"] >= 5000 for [entry] in gemini.values())  # milliseconds
    assert codex["SessionEnd"][0]["hooks"][0]["timeout"] <= 3  # the most that Codex allows
    assert "trust" in said and "/hooks" in said
    assert os.listdir(world.home / ".codex") == ["hooks.json"]  # trust is the user's to give


def test_all_events_adds_the_rest_for_every_tool(world):
    add_agents(world)
    world.run("install-hooks", "--apply")
    world.run("install-hooks", "--apply", "--all-events")
    claude, codex, gemini = (hooks_of(world, agent) for agent in FILES)
    rest = {"PreToolUse", "PreCompact", "PostCompact", "SubagentStart", "SubagentStop"}
    assert set(claude) > rest and set(codex) > rest
    assert set(gemini) > {"BeforeTool", "AfterTool"}
    for hooks in (claude, codex, gemini):
        assert all([*entry] == ["hooks"] for [entry] in hooks.values())


def test_installing_for_another_data_directory_replaces_our_entries_in_place(world):
    world.run("install-hooks", "--agent", "codex", "--apply")
    hooks = hooks_of(world, "codex")
    hooks["Stop"].append(group("say done"))
    path = seed(world, "codex", {"hooks": hooks})
    world.run("--data-dir", world.folder / "moved", "install-hooks", "--agent", "codex", "--apply")
    ours, theirs = json.loads(path.read_bytes())["hooks"]["Stop"]
    assert str(world.folder / "moved") in ours["hooks"][0]["command"]
    assert theirs == group("say done")


def test_moved_settings_folders_are_followed(world):
    names = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
    moved = world.folder / "moved"
    expected = {
        moved / "0/settings.json",
        moved / "1/hooks.json",
        moved / "2/.gemini/settings.json",
    }
    for path in expected:
        path.parent.mkdir(parents=True)
    world.env |= {name: str(moved / str(number)) for number, name in enumerate(names)}
    world.run("install-hooks", "--apply")
    assert set(files_in(moved)) == expected
    assert files_in(world.home) == {}
    world.run("uninstall", "--apply")
    assert not any(b"ai-memory" in path.read_bytes() for path in expected)


def test_install_hooks_asks_for_a_name_when_it_finds_no_agent(world):
    done = world.run("install-hooks", "--apply", env={"PATH": str(world.temp)}, check=False)
    assert done.returncode == 1
    assert "--agent" in done.stderr


def test_a_files_style_survives_installing_and_uninstalling(world):
    def styled(indent):
        return json.dumps(THEIRS, indent=indent, ensure_ascii=False)

    contents = [
        b"\xef\xbb\xbf" + (styled(4) + "\n").replace("\n", "\r\n").encode(),
        styled("\t").encode(),
        (styled(2) + "\n").encode(),
    ]
    paths = [seed(world, agent, content) for agent, content in zip(FILES, contents, strict=True)]
    world.run("install-hooks", "--apply")
    windows, tabbed, plain = (path.read_bytes() for path in paths)
    assert all(b"session-start" in content for content in (windows, tabbed, plain))
    assert windows.startswith(b'\xef\xbb\xbf{\r\n    "model"')
    assert windows.count(b"\n") == windows.count(b"\r\n")
    assert b"\n " not in tabbed
    assert b"\r" not in plain
    world.run("uninstall", "--apply")
    assert [path.read_bytes() for path in paths] == contents


@pytest.mark.frozen
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n  "model": "opus",\n}\n', "line [23]"),
        (b'{\n  // mine\n  "model": "opus"\n}\n', "comments"),
        (b'{"model": "opus", "model": "haiku"}', "model"),
        (b'{"hooks": []}', "hooks"),
        (b'{"hooks": {"Stop": {}}}', "Stop"),
        ('{"model": "opus"}'.encode("utf-16"), "UTF-8"),
    ],
    ids=["trailing comma", "comment", "key twice", "hooks a list", "event an object", "UTF-16"],
)
def test_a_file_that_cannot_be_edited_safely_is_refused_with_the_cause(world, content, cause):
    path = seed(world, content=content)
    other = seed(world, "codex", b"")
    done = world.run("install-hooks", "--apply", check=False)
    assert done.returncode == 1
    assert str(path) in done.stderr
    assert re.search(cause, done.stderr.replace(str(path), ""))
    assert files_in(path.parent) == {path: content}
    assert b"session-start" in other.read_bytes()


def test_a_file_that_cannot_be_read_does_not_stop_the_other_agents(world):
    add_agents(world)
    (world.home / FILES["claude-code"]).mkdir()
    done = world.run("install-hooks", "--apply", check=False)
    assert done.returncode == 1
    assert str(world.home / FILES["claude-code"]) in done.stderr
    assert "SessionStart" in hooks_of(world, "codex")


def test_a_read_only_file_is_refused(world):
    path = seed(world)
    path.chmod(0o444)
    before = files_in(world.home)
    done = world.run("install-hooks", "--agent", "claude-code", "--apply", check=False)
    assert done.returncode == 1
    assert "read-only" in done.stderr.replace(str(path), "")
    assert files_in(world.home) == before


@posix_only
def test_a_symlinked_file_stays_a_link_and_keeps_its_mode(world):
    link, target = seed(world), world.home / "dotfiles" / "claude.json"
    target.parent.mkdir()
    link.rename(target)
    link.symlink_to("../dotfiles/claude.json")
    target.chmod(0o640)
    for command, has_hooks in (("install-hooks", True), ("uninstall", False)):
        world.run(command, "--agent", "claude-code", "--apply")
        assert link.is_symlink()
        assert (b"session-start" in target.read_bytes()) == has_hooks
        assert target.stat().st_mode & 0o777 == 0o640
    assert os.listdir(target.parent) == [target.name]
    assert [backup.stat().st_mode & 0o007 for backup in backups(link)] == [0, 0]


def test_uninstall_removes_ours_only_with_apply_and_keeps_the_memory(world):
    add_agents(world)
    world.run("install-hooks", "--apply", "--all-events")
    world.session().prompt("Rename the billing module.")
    hooks = hooks_of(world, "claude-code")
    hooks["Stop"][0]["hooks"] += group("say done")["hooks"]
    path = seed(world, content={"hooks": hooks})
    before = files_in(world.home)
    assert "session-start" in world.run("uninstall").stdout
    assert files_in(world.home) == before
    world.run("uninstall", "--apply")
    assert hooks_of(world, "claude-code") == {"Stop": [group("say done")]}
    assert [backup.read_bytes() for backup in backups(path)] == [before[path]]
    assert not any(b"ai-memory" in (world.home / file).read_bytes() for file in FILES.values())
    assert "billing module" in world.handoff()


def test_uninstall_for_one_agent_leaves_the_others(world):
    add_agents(world)
    world.run("install-hooks", "--apply")
    world.run("uninstall", "--agent", "codex", "--apply")
    kept = [name for name, file in FILES.items() if b"hook" in (world.home / file).read_bytes()]
    assert kept == ["claude-code", "gemini-cli"]


def test_hooks_that_only_resemble_ours_are_never_touched(world):
    commands = [
        "/opt/acme-ai-memory hook --event stop",
        "cd ~/src/ai-memory && ./notify hook --event stop",
        "ai-memory handoff > last.md",
        "other-tool --data-dir ~/ai-memory hook --event stop --agent codex",
    ]
    theirs = [group(command) for command in commands]
    seed(world, content={"hooks": {"Stop": theirs}})
    world.run("install-hooks", "--agent", "claude-code", "--apply")
    assert hooks_of(world, "claude-code")["Stop"][:-1] == theirs
    world.run("uninstall", "--apply")
    assert hooks_of(world, "claude-code") == {"Stop": theirs}


def call_as_the_agent_would(world, agent, event, **fields):
    [handler] = hooks_of(world, agent)[event][0]["hooks"]
    if "args" in handler:
        program, *arguments = handler["command"], *handler["args"]
    elif WINDOWS:
        program, *arguments = shutil.which("pwsh"), "-NoProfile", "-Command", handler["command"]
    else:
        program, *arguments = shutil.which("bash"), "-c", handler["command"]
    if not program:
        pytest.skip("the agent's shell is not installed")
    payload = json.dumps({"cwd": str(world.project), **fields}).encode()
    return world.run(*arguments, program=program, stdin=payload, env={"AI_MEMORY_DATA_DIR": None})


@pytest.mark.parametrize("agent", FILES)
def test_the_written_commands_run_from_an_awkward_path_and_are_recognised_again(world, agent):
    data = world.folder / (AWKWARD if WINDOWS else AWKWARD + ' "`id`" \\')
    world.env["AI_MEMORY_DATA_DIR"] = str(data)
    world.run("install-hooks", "--agent", agent, "--apply")
    event = "BeforeAgent" if agent == "gemini-cli" else "UserPromptSubmit"
    call_as_the_agent_would(world, agent, event, session_id="a", prompt="Rename the 請求 module.")
    started = call_as_the_agent_would(world, agent, "SessionStart", session_id="b")
    assert "請求 module" in json.loads(started.stdout)["hookSpecificOutput"]["additionalContext"]
    assert list(data.glob("journal/*/*/*.jsonl"))
    world.run("uninstall", "--apply")
    assert json.loads((world.home / FILES[agent]).read_bytes()) == {}


def test_geminis_command_succeeds_silently_when_the_runtime_is_gone(world):
    world.run("install-hooks", "--agent", "gemini-cli", "--apply")
    shutil.rmtree(world.data)
    done = call_as_the_agent_would(world, "gemini-cli", "BeforeAgent", prompt="Hello")
    assert (done.returncode, done.stderr) == (0, "")


def fake_agent(world, name):
    """A program on the PATH, wrapped as npm wraps one, that prints how it was started."""
    script = world.folder / "bin" / "agent.py"
    script.parent.mkdir()
    started = "{'arguments': sys.argv[1:], 'variables': dict(os.environ)}"
    script.write_text(f"import json, os, sys\nprint(json.dumps({started}))\nsys.exit(7)\n", "utf-8")
    wrapper = script.with_name(f"{name}.cmd" if WINDOWS else name)
    command = f'"{sys.executable}" "{script}"'
    wrapper.write_text(f"@{command} %*\n" if WINDOWS else f'#!/bin/sh\n{command} "$@"\n', "utf-8")
    wrapper.chmod(0o755)
    world.env["PATH"] = f"{script.parent}{os.pathsep}{world.env['PATH']}"


def test_run_passes_on_arguments_and_status_but_nothing_of_the_bundle(world):
    world.installer = BINARY
    fake_agent(world, "claude")
    arguments = ["--help", "-p", "two words", "--data-dir", "theirs", "--", "-x"]
    done = world.run("run", "claude", *arguments, check=False)
    started = json.loads(done.stdout)
    assert done.returncode == 7
    assert started["arguments"][-len(arguments) :] == arguments
    assert not [name for name in started["variables"] if name.startswith(("_PYI", "LD_LIBRARY"))]
    assert files_in(world.home) == {}


def test_run_refuses_settings_that_would_displace_our_hooks(world):
    fake_agent(world, "claude")
    done = world.run("run", "claude", "--settings=mine.json", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--settings" in done.stderr


def test_run_gives_codex_the_entries_that_would_be_installed_and_no_trust(world):
    fake_agent(world, "codex")
    world.env["AI_MEMORY_DATA_DIR"] = str(world.folder / "R&D (100%)")
    done = world.run("run", "codex", check=False)
    arguments = json.loads(done.stdout)["arguments"]
    assert "trust" in done.stderr
    assert set(arguments[::2]) == {"-c"}
    assert not re.search(r"[&|<>^%]", "".join(arguments))  # npm's codex.cmd would act on these
    world.run("install-hooks", "--agent", "codex", "--apply")
    assert tomllib.loads("\n".join(arguments[1::2])) == {"hooks": hooks_of(world, "codex")}
    assert json.loads(world.run("run", "codex", check=False).stdout)["arguments"] == []


def test_run_says_what_to_do_for_gemini_which_takes_no_hooks_for_one_launch(world):
    fake_agent(world, "gemini")
    done = world.run("run", "gemini", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "install-hooks --agent gemini-cli --apply" in done.stderr
    world.run("install-hooks", "--agent", "gemini-cli", "--apply")
    assert world.run("run", "gemini", check=False).returncode == 7


def test_run_names_an_agent_that_is_not_installed(world):
    done = world.run("run", "codex", env={"PATH": str(world.temp)}, check=False)
    assert done.returncode == 1
    assert "codex" in done.stderr and "PATH" in done.stderr
