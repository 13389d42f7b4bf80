"""Upgrading the unpacked runtime, and clearing up after killed runs of the single file."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ai_memory
from tests.support.harness import BINARY, PROGRAM, ROOT, WINDOWS
from tests.support.remembering import remember, say

NEWER = "9" + ai_memory.__version__[1:]  # as long as ours, to take its place in compiled code


def relabelled(world):
    """The unpacked program under another version and another build's name, with no build."""
    folder = shutil.copytree(world.program.parent, world.folder / "newer")
    [old] = folder.glob("lib-*")
    library = old.rename(folder / "lib-ffffffffffff")
    changes = {library / ai_memory.HOOK_CODE: (ai_memory.__version__, NEWER)}
    for file in (folder / PROGRAM, library / "launcher", library / "_ai_memory_build.pyc"):
        changes[file] = (old.name, library.name)
    for file, (before, after) in changes.items():
        assert before.encode() in file.read_bytes(), file
        file.write_bytes(file.read_bytes().replace(before.encode(), after.encode()))
    return folder / PROGRAM


def rebuilt(world):
    """It takes a minute, and alone shows that another build gets another folder."""
    folder = world.folder / "newer"
    source = (ROOT / "ai_memory.py").read_text(encoding="utf-8")
    source = source.replace(f'"{ai_memory.__version__}"', f'"{NEWER}"', 1)
    folder.mkdir()
    (folder / "ai_memory.py").write_text(source, encoding="utf-8")
    shutil.copy(ROOT / "build.spec", folder)
    shutil.copytree(ROOT / "ci" / "freeze", folder / "ci" / "freeze")
    env = os.environ | {"PYINSTALLER_CONFIG_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "PyInstaller", "build.spec"]
    done = subprocess.run(command, input=b"", capture_output=True, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return folder / "dist" / PROGRAM


def hooks_during(world, job):
    """Run hooks one after another until `job` is done, and return their commands."""
    session, commands = world.session(), []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while not running.done() or not commands:
            commands.append(f"make part{len(commands)}")
            try:
                session.shell(commands[-1])
            except (FileNotFoundError, AssertionError) as error:
                # Windows can only rename a running launcher away, and then put the new one there.
                is_unread = "PKG archive" in str(error) or "open archive file" in str(error)
                is_between = isinstance(error, FileNotFoundError) or is_unread
                assert WINDOWS and is_between, error
                commands.pop()
        running.result()
    return commands


@contextlib.contextmanager
def long_command(world, program):
    """A command that is still running, since it waits for an agent that waits for input."""
    tools = world.folder / "tools"
    tools.mkdir(exist_ok=True)
    agent = tools / ("claude.cmd" if WINDOWS else "claude")
    agent.write_text("@echo up\n@set /p x=\n@exit 0" if WINDOWS else "#!/bin/sh\necho up\nread x\n")
    agent.chmod(0o755)
    env = world.env | {"PATH": str(tools) + os.pathsep + world.env["PATH"]}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([program, "run", "claude"], env=env, **pipes) as process:
        assert process.stdout.readline().strip() == b"up"
        yield process
        process.communicate(b"done\n")


@pytest.mark.parametrize("made", [relabelled, pytest.param(rebuilt, marks=pytest.mark.system)])
def test_a_newer_build_upgrades_in_place_while_it_is_in_use(world, made):
    install = ("install-hooks", "--agent", "codex", "--apply")
    newer, hooks = made(world), world.home / ".codex" / "hooks.json"
    world.run(*install)
    before, launcher = hooks.read_bytes(), next(world.data.glob(f"runtime/*/{PROGRAM}"))
    previous, world.program = next(launcher.parent.glob("lib-*")), launcher
    oldest = shutil.copytree(previous, previous.with_name("lib-000000000000"))

    with long_command(world, launcher) as running:
        commands = hooks_during(world, lambda: world.run(*install, program=newer))
        assert NEWER in world.run("--version", program=launcher).stdout
    assert running.returncode == 0
    assert world.texts("command") == commands
    assert hooks.read_bytes() == before
    assert previous.exists() and not oldest.exists()

    world.run(*install)  # the older download doesn't undo it
    assert NEWER in world.run("--version", program=launcher).stdout


def replace_launcher_as_on_windows(world, monkeypatch, refuses):
    """Returns what a hook would find after each rename, with None for no launcher."""
    runtime = ai_memory.Runtime(ai_memory.Store(str(world.data)))
    runtime.folder.mkdir(parents=True)
    runtime.launcher.write_bytes(b"old")
    seen, replace = [], os.replace

    def watched(source, target):
        if str(source).endswith(".new") and refuses():
            raise PermissionError
        replace(source, target)
        seen.append(runtime.launcher.read_bytes() if runtime.launcher.exists() else None)

    with monkeypatch.context() as patch, contextlib.suppress(PermissionError):
        patch.setattr(os, "replace", watched)
        patch.setattr(ai_memory, "WINDOWS", True)
        runtime.replace_launcher(b"new")
    return seen


def test_an_upgrade_waits_for_a_running_hook_and_leaves_no_gap(world, monkeypatch):
    is_running = iter([True, True, False])
    seen = replace_launcher_as_on_windows(world, monkeypatch, lambda: next(is_running))
    assert seen[-1] == b"new" and None not in seen


def test_the_old_launcher_stays_if_a_scanner_holds_the_new_one(world, monkeypatch):
    assert replace_launcher_as_on_windows(world, monkeypatch, lambda: True)[-1] == b"old"


def unpacked_copies(world):
    return {path.name for path in world.temp.glob("_MEI*")}


def kill_a_hook(world):
    """Kill the launcher once it has unpacked, as an agent does at its timeout.

    Not before its child reads: Wine never ends a child whose parent died in starting it.
    """
    more_than_a_pipe_holds = b" " * 200_000
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([BINARY, "hook"], env=world.env, start_new_session=True, **pipes) as hook:
        hook.stdin.write(more_than_a_pipe_holds)
        hook.stdin.flush()
        hook.kill() if WINDOWS else os.killpg(hook.pid, signal.SIGKILL)
        hook.communicate()


@pytest.mark.parametrize("command", [["status"], ["hook", "--event", "session-start"]])
def test_what_killed_runs_leave_is_cleared(world, command):
    for _ in range(3):
        kill_a_hook(world)
    assert len(unpacked_copies(world)) == 3
    world.run(*command, stdin=json.dumps({"session_id": "next"}).encode(), program=BINARY)
    assert unpacked_copies(world) == set()


def test_other_programs_folders_are_untouched(world):
    kill_a_hook(world)
    [ours] = unpacked_copies(world)
    theirs = world.temp / (ours + "x")  # named for a process that is gone, like ours
    shutil.copytree(world.temp / ours, theirs, ignore=shutil.ignore_patterns("*ai?memory*"))
    kept_by_hand = shutil.copytree(world.temp / ours, world.temp / "_MEI-copy")
    files = [*theirs.rglob("*"), *kept_by_hand.rglob("*")]
    world.run("status", program=BINARY)
    assert unpacked_copies(world) == {theirs.name, kept_by_hand.name}
    assert [*theirs.rglob("*"), *kept_by_hand.rglob("*")] == files


def test_a_running_command_keeps_its_folder_even_if_its_launcher_was_killed(world):
    with long_command(world, BINARY) as launcher:
        launcher.kill()
        launcher.wait()
        files = list(world.temp.glob("_MEI*/*"))
        world.run("status", program=BINARY)
        assert files and list(world.temp.glob("_MEI*/*")) == files


# The downloaded file passes a command on to the store's runtime


AWKWARD = ['say "a b"', "two  spaces", "C:\\dir\\", 'a\\"b\\\\"', "", "表ソ não 🙂", "%PATH% & *"]


def test_arguments_input_and_status_pass_through_the_single_file(world):
    world.run("init")
    for number, text in enumerate(AWKWARD):
        world.run("memory", "store", f"key{number}", text, program=BINARY)
        assert world.json("memory", "get", f"key{number}")["value"] == text
    world.run(
        "write-page", "--path", "a", "--body", "-", stdin="não\x1a 表".encode(), program=BINARY
    )
    assert world.run("read-page", "a", program=BINARY).stdout == world.run("read-page", "a").stdout
    assert "表" in world.run("read-page", "a").stdout
    assert world.run("read-page", "missing", program=BINARY, check=False).returncode == 1
    assert world.run("log", "--nonsense", program=BINARY, check=False).returncode == 2

    # A handoff names the program that wrote it.
    world.session().prompt("Round the cart total to whole cents")
    system = os.listdir(world.data / "runtime")[0]
    assert f"runtime/{system}/" in world.run("handoff", program=BINARY).stdout.replace("\\", "/")


# Hooks that the first release installed keep working beside a newer download


def test_the_first_releases_hooks_can_read_the_recall_index(world):
    remember(world, "Never use floats for money.")
    [index] = world.data.glob("local/shelves/*.jsonl")
    header, rule = map(json.loads, index.read_bytes().splitlines()[:2])
    assert (header["v"], header["count"]) == (1, 1)  # with any other `v` they tell no rule
    needed = "id text at expires stands rank weight session is_disputed files file stamp"
    assert rule.keys() >= {*needed.split()}


def test_codex_hooks_are_not_rewritten_for_a_title_which_would_cost_their_trust(world):
    world.installer = world.program
    world.run("install-hooks", "--agent", "codex", "--apply")
    file = world.home / ".codex" / "hooks.json"
    settings = json.loads(file.read_bytes())
    for [group] in settings["hooks"].values():
        del group["hooks"][0]["statusMessage"]
    file.write_text(json.dumps(settings), "utf-8")
    world.run("install-hooks", "--agent", "codex", "--apply")
    assert json.loads(file.read_bytes()) == settings


def test_an_erasure_that_the_first_release_only_noted_is_carried_out(world):
    say(world, "Prepare the zanzibar papers.")
    [session] = world.json("sessions")
    shutil.copytree(world.data / "journal", unerased := world.folder / "unerased")
    world.run("session", "erase", session["id"], "--confirm")
    shutil.copytree(unerased, world.data / "journal", dirs_exist_ok=True)
    file = world.data / "local" / "erased.json"
    noted = {"v": 1, "ids": json.loads(file.read_bytes())["ids"], "at": 4_000_000_000_000}
    file.write_text(json.dumps(noted), "utf-8")
    world.run("maintain")
    assert b"zanzibar" not in world.stored_bytes()
