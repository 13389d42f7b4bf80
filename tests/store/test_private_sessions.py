"""A session that was private is never stored, by whatever road it comes again."""

import os
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest

from tests.support.harness import World, traces
from tests.support.syncing import needs_git, two_machines
from tests.support.tasks import OAUTH, leave
from tests.support.transcript_builders import BUILDERS, Claude, Codex, Gemini

PRIVATE = {"AI_MEMORY_PERSIST": "off"}
HIDDEN = "Price the zebracorn"


def turn(log, prompt=HIDDEN):
    log.hooks.prompt(prompt)
    log.prompt(prompt)
    log.reply(f"Done: {prompt}")
    log.hooks.reply(f"Done: {prompt}")


def private(world, builder):
    log = builder(world)
    log.hooks.env = PRIVATE
    log.hooks.start()
    turn(log)
    log.hooks.end()
    log.hooks.env = None
    return log


def go_on(log, source):
    log.hooks.start(source)
    turn(log, "And the zebracorn's tax?")
    log.hooks.end()


def assert_unstored(world):
    """While an ordinary session beside it is imported."""
    Claude(world).prompt(OAUTH)
    world.run("import", "sessions")
    world.run("maintain")
    assert traces(world.data, "zebracorn") == [] and OAUTH in world.texts("prompt")


@pytest.mark.parametrize("value", ["disabled", "none", "never", "n", "of", " False "])
def test_whatever_is_no_clear_yes_turns_capture_off(world, value):
    leave(world, HIDDEN, env={"AI_MEMORY_PERSIST": value})
    leave(world, OAUTH, env={"AI_MEMORY_PERSIST": "Yes"})
    assert world.texts("prompt") == [OAUTH]


@pytest.mark.parametrize("resumed", [False, True], ids=["imported", "resumed"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_it_outlasts_the_local_folder(world, builder, resumed):
    log = private(world, builder)
    shutil.rmtree(world.data / "local")
    if resumed:
        go_on(log, "resume")
    assert_unstored(world)


def test_it_travels_with_a_backup(world):
    for builder in BUILDERS:
        private(world, builder)
    archive = world.json("backup")["path"]
    fresh = World(world.folder / "fresh", world.program)
    fresh.home, fresh.project = world.home, world.project
    fresh.env = world.env | {"AI_MEMORY_DATA_DIR": str(fresh.data)}
    fresh.run("restore", "--from", archive)
    assert_unstored(fresh)


def test_it_outlasts_restoring_a_backup_from_before_it(world):
    leave(world, "Look around")
    archive = world.json("backup")["path"]
    private(world, Claude)
    world.run("restore", "--from", archive, "--force")
    shutil.rmtree(world.data / "local")
    assert_unstored(world)


def test_it_outlasts_a_purge_of_its_project(world):
    leave(world, "Look around")
    log = private(world, Claude)
    world.run("purge-project", "--confirm")
    shutil.rmtree(world.data / "local")
    go_on(log, "resume")
    assert_unstored(world)


@needs_git
def test_it_travels_by_sync_to_a_machine_that_gets_the_transcript(tmp_path, runtime):
    desktop, laptop = two_machines(tmp_path.resolve(), runtime)
    private(desktop, Claude)
    desktop.sync()
    laptop.sync()
    shutil.copytree(desktop.home / ".claude", laptop.home / ".claude")
    assert_unstored(laptop)


def fork_of(log):
    """As each agent makes one: a new id, and a copy of the messages."""
    kind = type(log)
    fork = Codex(log.world, forked_from_id=log.id) if kind is Codex else kind(log.world)
    lines = log.path.read_bytes().splitlines(keepends=True)[kind is not Claude :]
    fork.append(b"".join(lines).replace(log.id.encode(), fork.id.encode()))
    return fork


@pytest.mark.parametrize("hooked", [True, False], ids=["hooked", "imported"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_a_fork_of_it_and_a_fork_of_that_are_private(world, builder, hooked):
    log = private(world, builder)
    for _ in range(2):
        log = fork_of(log)
        if hooked:
            go_on(log, "resume" if builder is Gemini else "fork")
    assert_unstored(world)


def test_so_is_a_fork_whose_transcript_is_written_after_its_first_prompt(world):
    parent, fork = private(world, Claude), Claude(world)
    fork.hooks.start("fork")
    fork.hooks.prompt("And the zebracorn's tax?")
    fork.append(parent.path.read_bytes().replace(parent.id.encode(), fork.id.encode()))
    fork.hooks.reply("The zebracorn is exempt.")
    assert_unstored(world)


def test_so_is_a_fork_of_one_that_was_killed_in_its_first_turn(world):
    log = Claude(world)
    log.hooks.env = PRIVATE
    log.hooks.start()
    log.hooks.prompt(HIDDEN)
    log.prompt(HIDDEN)
    go_on(fork_of(log), "fork")
    assert_unstored(world)


def test_a_private_fork_leaves_the_session_that_it_came_from_recorded(world):
    turn(log := Claude(world, ago=timedelta(minutes=1)), "Look around")
    fork = fork_of(log)
    fork.hooks.env = PRIVATE
    go_on(fork, "fork")
    shutil.rmtree(world.data / "local")
    turn(log, "Rename the otter module")
    assert "Rename the otter module" in world.texts("prompt")
    assert_unstored(world)


def test_its_subagents_are_private(world):
    claude, codex = private(world, Claude), private(world, Codex)
    child = Claude(world)
    child.id, child.path = claude.id, claude.path.with_suffix("") / "subagents" / "agent-a1.jsonl"
    child.path.parent.mkdir(parents=True)
    child.prompt(HIDDEN, isSidechain=True)
    spawned = {"subagent": {"thread_spawn": {"parent_thread_id": codex.id}}}
    go_on(Codex(world, source=spawned), "startup")
    assert_unstored(world)


@pytest.mark.parametrize("agent", ["cursor", "copilot-cli", "kimi-code", "open-code", "vscode"])
def test_it_holds_for_an_agent_that_names_no_transcript(world, agent):
    session = world.session(agent, env=PRIVATE)
    leave(world, "Look around")
    session.prompt(HIDDEN)
    shutil.rmtree(world.data / "local")
    session.env = None
    session.start("resume")
    session.prompt(HIDDEN)
    assert_unstored(world)


@pytest.mark.parametrize("fate", ["renamed", "deleted", "unmarked"])
def test_sessions_from_a_folder_with_capture_off_stay_out_when_it_changes(world, fate):
    client = world.repository("client")
    (client / ".ai-memory.toml").write_text("[capture]\nenabled = false")
    log = Claude(world, client)
    if fate == "renamed":  # no hook ever saw it
        log.prompt(HIDDEN)
        client.rename(world.folder / "client-2025")
    else:
        turn(log)
        shutil.rmtree(world.data / "local")
        (client / ".ai-memory.toml").unlink() if fate == "unmarked" else shutil.rmtree(client)
    assert_unstored(world)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are found through /proc")
@pytest.mark.parametrize("flags", [["-C", "shop"], ["--cd=shop"], ["-Cshop/"], []], ids=str)
def test_codexs_daemon_heeds_a_private_window_that_was_started_elsewhere(world, flags):
    def window(cwd, env, *words):
        argv = ["codex", "-c", "echo; read line", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(argv, executable="/bin/sh", cwd=cwd, env=env, **pipes)
        process.stdout.readline()
        return process

    (daemon := world.folder / "daemon").write_text(
        f'#!/bin/bash\nexec -a codex /bin/sh -c \'"$@"; true\' app-server {world.program} "$@"\n'
    )
    os.chmod(daemon, 0o700)
    leave(world, OAUTH)
    world.program = daemon
    with window(world.project, world.env), window(world.folder, world.env | PRIVATE, *flags):
        session = world.session("codex")
        notice = session.notice("session-start", source="startup")
        session.prompt(HIDDEN)
    assert ("not recording" if flags else ": recording this session") in notice
    assert world.texts("prompt") == [OAUTH] + ([] if flags else [HIDDEN])


def test_a_folder_with_capture_off_stays_out_when_it_is_moved_elsewhere(world):
    client = world.repository("client")
    (client / ".ai-memory.toml").write_text("[capture]\nenabled = false")
    Claude(world, client).prompt(HIDDEN)
    (archive := world.folder / "archive").mkdir()
    client.rename(archive / "client")
    assert_unstored(world)
