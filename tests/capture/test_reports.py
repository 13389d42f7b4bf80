"""Faults of capture that were reported of other tools, or found in the agents' source and files.

Those that every agent may have are in test_kinds.py.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import WINDOWS, World, to_do_in
from tests.support.players import (
    FINDING,
    PLAYERS,
    Antigravity,
    Claude,
    Codex,
    Copilot,
    Cursor,
    Gemini,
    OpenCode,
    VsCode,
    append_line,
    new_id,
    newest_handoff,
    reasons_for,
    settle,
)
from tests.support.repositories import git, new_repository
from tests.support.syncing import GIT, needs_git
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave

TASK = "Round the cart total to whole cents"
DONE = "The total is rounded once."
ROUTES = pytest.mark.parametrize("is_hooked", [True, False], ids=["hooks", "import"])


def told_on_continue(world, cwd):
    session = world.session("codex", cwd=cwd)
    return session.start() + session.prompt("continue")


# Worktrees and submodules


@needs_git
def test_a_worktree_beside_the_repository_is_named_and_gets_the_task(world):
    world.project, tree = new_repository(world, "store"), world.folder / "beside"
    git(world, world.project, "worktree", "add", "-b", "worktree-coupons", tree)
    claude = Claude(world, True).begin()
    claude.ask(COUPONS)
    claude.enter(tree).edit("cart.py")
    for name in ("cart.py", "draft.txt"):
        (tree / name).write_text("x")
    claude.fire("StopFailure", error="rate_limit")
    handoff = newest_handoff(world)
    assert all(word in handoff for word in ("beside", "worktree-coupons", "draft.txt")), handoff
    assert f"> {COUPONS}" in told_on_continue(world, tree)


def test_codexs_deleted_worktrees_are_filed_by_their_remote(world):
    world.project = world.repository("store", "git@example.com:team/store.git")
    leave(world, OAUTH)
    for folder, word in (("a1b2", "pelican"), ("c3d4", "heron")):
        gone = world.home / ".codex" / "worktrees" / folder / "store"
        codex = Codex(world, False, gone, git={"repository_url": "https://example.com/team/store"})
        codex.ask(f"Draw the {word} on the front page")
        codex.edit(f"{word}.svg")
        codex.finish("It is drawn.")
    world.run("import", "sessions")
    assert [project["name"] for project in world.json("projects")] == ["store"]
    assert world.json("search", "pelican")
    assert reasons_for(world, "heron.svg") == ["Draw the heron on the front page"]


def work_in_deleted_worktree(world, named, folder="beside"):
    """Claude Code records that it went to the worktree `named`, and works in `folder`."""
    world.project = world.repository("store", "git@example.com:team/store.git")
    leave(world, OAUTH)
    claude = Claude(world, False, world.folder / folder)
    state = {"originalCwd": str(world.project), "worktreePath": str(world.folder / named)}
    claude.write({"type": "worktree-state", "worktreeSession": state})
    claude.ask("Draw the heron on the front page")
    claude.edit("art/heron.svg")
    claude.finish("It is drawn.")


def test_claude_codes_deleted_worktree_is_filed_with_the_checkout_that_it_names(world):
    work_in_deleted_worktree(world, "beside")
    world.run("import", "sessions")
    assert [project["name"] for project in world.json("projects")] == ["store"]
    assert reasons_for(world, "heron.svg") == ["Draw the heron on the front page"]


def test_a_deleted_folder_is_not_filed_by_the_record_of_another_worktree(world):
    work_in_deleted_worktree(world, "other")
    world.run("import", "sessions")
    assert {project["name"] for project in world.json("projects")} == {"store", "beside"}


@pytest.mark.parametrize("folder", ["beside", "store/.claude/worktrees/heron"])
@pytest.mark.parametrize(("marked", "glob"), [("", "*.svg"), ("", "art/*.svg"), ("art", "*.svg")])
def test_a_deleted_worktree_leaves_out_what_its_checkout_ignores(world, folder, marked, glob):
    work_in_deleted_worktree(world, folder, folder)
    (world.project / "art").mkdir()
    marker = world.project / marked / ".ai-memory.toml"
    marker.write_text(f'[capture]\nignore_paths = ["{glob}"]\n')
    world.run("import", "sessions")
    assert world.traces("Draw the heron") and not world.traces("heron.svg")


def test_an_ignored_name_above_a_deleted_worktree_hides_nothing_in_it(world):
    (world.folder / "data").mkdir()
    work_in_deleted_worktree(world, "data/beside", "data/beside")
    (world.project / ".ai-memory.toml").write_text('[capture]\nignore_paths = ["data/"]\n')
    world.run("import", "sessions")
    assert reasons_for(world, "heron.svg") == ["Draw the heron on the front page"]


def test_a_deleted_worktree_of_a_checkout_with_capture_off_is_not_imported(world):
    work_in_deleted_worktree(world, "beside")
    (world.project / ".ai-memory.toml").write_text("[capture]\nenabled = false\n")
    assert "capture is off" in world.run("import", "sessions").stdout
    assert [project["name"] for project in world.json("projects")] == ["store"]


@pytest.mark.parametrize("folder, projects", [("store", 1), ("scratch", 3)])
def test_a_deleted_checkouts_sessions_stay_together_if_it_bore_its_repositorys_name(
    world, folder, projects
):
    gone = world.home / "work" / folder
    Claude(world, False, gone).ask(OAUTH)
    for owner in ("ann", "team"):
        remote = {"repository_url": f"https://example.com/{owner}/store"}
        Codex(world, False, gone, git=remote).ask(COUPONS)
    world.run("import", "sessions")
    assert len(world.json("projects")) == projects


@pytest.fixture
def submodule(world):
    """One in which a session of the outer repository left an edit, at its limit."""
    world.project, api = new_repository(world, "store"), new_repository(world, "api", "", "First")
    git(world, world.project, "-c", "protocol.file.allow=always", "submodule", "add", api, "api")
    session = world.session()
    session.prompt(COUPONS)
    (world.project / "api" / "orders.py").write_text("x")
    session.edit("api/orders.py")
    session.hit_limit()
    session.end()
    return world.project / "api"


@needs_git
def test_an_agent_started_in_a_submodule_is_told_of_the_work_done_there(world, submodule):
    assert COUPONS in told_on_continue(world, submodule)


@needs_git
def test_why_finds_an_edit_from_inside_its_submodule(world, submodule):
    assert reasons_for(world, "orders.py", cwd=submodule) == [COUPONS]


# Subagents and forks


def test_an_older_geminis_subagent_has_its_parents_id_and_is_not_the_user(world):
    """Version 0.29 gives it a file like any other, which begins and ends during the call."""
    parent, child = Gemini(world, False), Gemini(world, False)
    parent.ask(request := "Check which features have no tests")
    child.header = parent.header | {"startTime": child.stamp()}
    child.ask("Your task is to do a deep investigation of the codebase to find all relevant files.")
    child.ask("You have exceeded the maximum number of turns. You have one final chance.")
    parent.use("codebase_investigator", {"objective": "Find untested features"}, FINDING)
    parent.finish("Refunds have no tests.")
    for session in (parent, child):
        session.path.unlink()
        session.path = session.path.with_suffix(".json")
        session.save_as_document()
    world.run("import", "sessions")
    [session] = world.json("sessions")
    assert "features have no tests" in session["title"]
    assert request in (handoff := newest_handoff(world))
    assert "Your task is" not in handoff and "exceeded" not in handoff


@ROUTES
def test_a_subagent_that_replays_codexs_history_adds_only_its_own_edits(world, is_hooked):
    codex = Codex(world, is_hooked).begin()
    codex.ask(TASK)
    codex.edit("cart.py")
    codex.finish(DONE)
    codex.ask(COUPONS)
    codex.delegate("coupons.py", inherits=True)
    codex.finish("Coupons work.")
    settle(codex)
    assert reasons_for(world, "coupons.py") == [COUPONS]
    assert reasons_for(world, "cart.py") == [TASK]


def test_an_older_codexs_fork_replays_its_parents_turns_which_count_once(world):
    parent = Codex(world, False)
    parent.ask(TASK)
    parent.edit("cart.py")
    parent.finish(DONE)
    fork = parent.replayed()
    fork.ask(COUPONS)
    fork.edit("coupons.py")
    settle(fork)
    assert reasons_for(world, "cart.py") == [TASK]
    assert reasons_for(world, "coupons.py") == [COUPONS]


@ROUTES
def test_claude_codes_frame_around_a_report_is_not_the_subagents_words(world, is_hooked):
    claude = Claude(world, is_hooked).begin()
    claude.ask(TASK)
    claude.delegate("cart.py")
    settle(claude)
    assert FINDING in (handoff := newest_handoff(world))
    assert "hand-back" not in handoff and "tools-used" not in handoff


# Other agents' shapes


def test_codexs_oldest_rollouts_are_imported_under_their_folder(world):
    def message(role, text):
        kind = "input_text" if role == "user" else "output_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    session = new_id()
    command = json.dumps({"command": ["bash", "-lc", "make test"]})
    output = json.dumps({"output": "1 failed", "metadata": {"exit_code": 2}})
    for record in (
        {"id": session, "timestamp": "2025-08-30T11:21:14.378Z", "instructions": None},
        {"record_type": "state"},
        message(
            "user", f"<environment_context>\n  <cwd>{world.project}</cwd>\n</environment_context>"
        ),
        message("user", TASK),
        {"type": "function_call", "name": "shell", "arguments": command, "call_id": "c1"},
        {"type": "function_call_output", "call_id": "c1", "output": output},
        message("assistant", DONE),
    ):
        name = f"rollout-2025-08-30T11-21-14-{session}.jsonl"
        append_line(world.home / ".codex" / "sessions" / "2025" / "08" / "30" / name, record)
    assert "skipped" not in world.run("import", "sessions").stdout
    assert world.json("sessions")[0]["began"].startswith("2025-08-30")
    handoff = newest_handoff(world)
    assert all(words in handoff for words in (TASK, "make test", "FAILED", DONE)), handoff


def test_copilots_older_question_tool_has_one_question_and_its_choices(world):
    copilot = Copilot(world, True).begin()
    copilot.ask(TASK)
    arguments = {"question": "Which way do halves go?", "choices": ["Up", "Down"]}
    copilot.use("AskUserQuestion", arguments, "User responded: To the even cent")
    settle(copilot)
    assert "halves go?" in (handoff := newest_handoff(world)) and "To the even cent" in handoff


def test_what_is_typed_while_copilot_works_starts_no_hook_and_is_kept(world):
    copilot = Copilot(world, True).begin()
    copilot.ask(TASK)
    copilot.log("user.message", content="Leave refunds as they are.", delivery="steering")
    copilot.finish(DONE)
    assert "Leave refunds as they are." in newest_handoff(world)


def test_antigravity_waking_itself_is_no_new_request(world):
    agy = Antigravity(world, True)
    agy.ask(TASK)
    agy.edit("cart.py")
    agy.finish("The build is running.", is_idle=False)
    agy.wake()
    agy.edit("cart.py")
    agy.finish(DONE)
    assert reasons_for(world, "cart.py") == [TASK]
    agy.ask(TASK)
    agy.edit("cart.py")
    assert reasons_for(world, "cart.py") == [TASK, TASK]


def test_antigravitys_replies_come_from_the_transcript_that_is_not_cut(world):
    agy = Antigravity(world, True)
    (whole := agy.path.with_name("transcript_full.jsonl")).touch()
    agy.ask(TASK)
    step = {"source": "MODEL", "type": "PLANNER_RESPONSE", "created_at": agy.stamp()}
    agy.write(step | {"content": DONE[:9], "truncated_fields": ["content"]})
    append_line(whole, step | {"content": DONE})
    agy.fire("Stop", terminationReason="NO_TOOL_CALL", fullyIdle=True)
    assert DONE in newest_handoff(world)


def test_vs_code_states_a_failure_after_the_output(world):
    code = VsCode(world, True).begin()
    code.ask(TASK)
    code.use("run_in_terminal", {"command": "make check"}, "no luck\n\nCommand exited with code 2")
    assert "FAILED" in (handoff := newest_handoff(world)) and "unknown" not in handoff


def test_vs_codes_to_do_list_is_a_plan(world):
    code = VsCode(world, True).begin()
    code.ask(TASK)
    steps = {"Fix the sum": "completed", "Add tax": "in-progress", "Tell staff": "not-started"}
    todos = [{"id": n, "title": title, "status": steps[title]} for n, title in enumerate(steps, 1)]
    code.use("manage_todo_list", {"todoList": todos}, "Successfully wrote todo list")
    assert to_do_in(newest_handoff(world)) == ["Add tax (in progress)", "Tell staff"]


def test_in_vs_code_a_prompt_takes_the_task_that_it_names(world):
    leave(world, OAUTH, "The callback route is still to do.")
    leave(world, COUPONS)
    session = world.session("vscode")
    session.start("new")
    assert "callback route" in session.prompt("continue the OAuth migration")
    assert fate_of(world, OAUTH) == "taken"


def test_cursors_prompt_is_given_the_task_if_it_overtakes_the_start(world):
    leave(world, OAUTH)
    payload = json.dumps(Cursor(world, False).common() | {"prompt": "continue"}).encode()
    done = world.run("hook", "--event", "beforeSubmitPrompt", "--agent", "cursor", stdin=payload)
    assert OAUTH in json.loads(done.stdout).get("additional_context", "")


# Settings


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
def test_the_bridge_uses_the_memory_folder_that_the_project_names(world, name):
    folder = world.home / ".claude" / "notes"
    append_line(world.home / ".claude" / "settings.json", {"autoMemoryDirectory": "~/other"})
    append_line(world.project / ".claude" / name, {"autoMemoryDirectory": "~/.claude/notes"})
    folder.mkdir()
    (folder / "MEMORY.md").write_text("- Builds need Java 21\n")
    world.run("bridge", "import")
    assert [memory["text"] for memory in world.json("memories")] == ["Builds need Java 21"]
    world.run("remember", "Totals are in cents")
    world.run("bridge", "sync", "--apply")
    assert "Totals are in cents" in (folder / "MEMORY.md").read_text("utf-8")


def test_a_project_cannot_send_the_bridge_to_any_other_folder_of_the_users(world):
    append_line(world.project / ".claude" / "settings.json", {"autoMemoryDirectory": "~/notes"})
    append_line(world.home / "notes" / "MEMORY.md", "Builds need Java 21")
    refused = world.run("bridge", "import", check=False)
    assert refused.returncode and "autoMemoryDirectory" in refused.stderr
    assert world.json("memories") == []


def prompt_hook_of(player):
    """The command line that the agent would start for a prompt."""
    names = ("UserPromptSubmit", "BeforeAgent", "beforeSubmitPrompt", "PreInvocation")
    [entry] = [entry for name in names for entry in player.installed(name)]
    [handler] = entry.get("hooks", [entry])
    command = handler["command"]
    return [command, *handler["args"]] if "args" in handler else ["sh", "-c", command]


@pytest.mark.skipif(WINDOWS, reason="needs links, and a shell that knows $HOME")
@pytest.mark.parametrize("player", PLAYERS, ids=lambda player: player.agent)
def test_hook_settings_that_two_homes_share_work_in_both(world, runtime, player):
    machines = [World(world.folder / name, runtime) for name in ("desktop", "Jane's laptop")]
    (shared := world.folder / Path(player.hook_file).name).touch()
    texts = []
    for machine in machines:
        machine.data = machine.home / ".local" / "share" / "ai-memory"
        machine.env["AI_MEMORY_DATA_DIR"] = str(machine.data)
        (link := machine.home / player.hook_file).parent.mkdir(parents=True)
        link.symlink_to(shared)
        machine.run("install-hooks", "--agent", player.agent, "--apply")
        texts.append(shared.read_text("utf-8"))
    assert texts[0] == texts[1] and "--event" in texts[0]
    for machine in machines if player is not OpenCode else ():  # only OpenCode runs its plugin
        agent = player(machine, False)
        payload = agent.common() | dict.fromkeys(("prompt", "lastUserInput"), TASK)
        env = {name: value for name, value in machine.env.items() if "DATA_DIR" not in name}
        stdin = json.dumps(payload).encode()
        subprocess.run(prompt_hook_of(agent), input=stdin, env=env, check=True, capture_output=True)
        assert machine.texts("prompt") == [TASK]
    findings = machines[0].json("doctor", check=False)["findings"]
    faults = [f for f in findings if f["check"] == player.agent and f["level"] == "broken"]
    assert [fault for fault in faults if "trust" not in json.dumps(fault)] == []


@pytest.mark.skipif(WINDOWS, reason="needs a shell that knows $HOME")
@pytest.mark.parametrize("player", [Claude, Codex], ids=lambda player: player.agent)
def test_settings_written_with_shared_can_be_copied_to_another_home(world, runtime, player):
    desktop, laptop = (World(world.folder / name, runtime) for name in ("desk", "Jane's laptop"))
    for machine, flags in ((desktop, ["--shared"]), (laptop, [])):
        machine.data = machine.home / ".local" / "share" / "ai-memory"
        machine.env["AI_MEMORY_DATA_DIR"] = str(machine.data)
        machine.run("install-hooks", "--agent", player.agent, "--apply", *flags)
        del machine.env["AI_MEMORY_DATA_DIR"]
        if machine is desktop:
            written = (desktop.home / player.hook_file).read_bytes()
            (copy := laptop.home / player.hook_file).parent.mkdir()
            copy.write_bytes(written)
    assert copy.read_bytes() == written and str(world.folder).encode() not in written
    for machine in (desktop, laptop):
        agent = player(machine, False)
        options = {"input": json.dumps(agent.common() | {"prompt": TASK}).encode()}
        subprocess.run(prompt_hook_of(agent), env=machine.env, capture_output=True, **options)
        assert machine.texts("prompt") == [TASK]


@needs_git
def test_sync_says_that_the_remote_must_use_sha_1(world):
    remote = world.folder / "remote.git"
    git(world, world.folder, "init", "--bare", "--object-format=sha256", remote)
    world.env["PATH"] += os.pathsep + os.path.dirname(GIT)
    leave(world, TASK)
    done = world.run("sync", remote, check=False)
    assert done.returncode == 1 and "SHA-1" in done.stderr


# Starting an agent

# It prints how it was started, with the files that are gone once it exits.
STAND_IN = """
import json, os, pathlib, sys
folders = [pathlib.Path(sys.argv[n + 1]) for n, w in enumerate(sys.argv) if w.startswith("--incl")]
paths = [*(p for f in folders for p in f.iterdir()), *pathlib.Path.home().glob(".codex/*.toml")]
files = {path.as_posix(): path.read_text("utf-8") for path in paths}
print(json.dumps({"words": sys.argv[1:], "files": files, "variables": [*os.environ]}))
"""


def start_of(world, program, *command, env=None):
    (folder := world.folder / "bin").mkdir()
    (script := folder / "stand_in.py").write_text(STAND_IN, "utf-8")
    line = f'"{sys.executable}" "{script}"'
    wrapper = folder / (f"{program}.cmd" if WINDOWS else program)
    wrapper.write_text(f"@{line} %*\n" if WINDOWS else f'#!/bin/sh\n{line} "$@"\n', "utf-8")
    wrapper.chmod(0o755)
    world.env["PATH"] = f"{folder}{os.pathsep}{world.env['PATH']}"
    printed = world.run(*command, env=env).stdout.splitlines()
    return json.loads(next(line for line in printed if line.startswith('{"words"')))


@pytest.mark.parametrize("program", ["gemini", "qwen"])
def test_a_task_in_a_file_is_found_from_a_folder_with_spaces_and_brackets(world, program):
    """A mention ends at any of these signs. A backslash prevents that, except on Windows."""
    awkward = world.folder / "Doe, Jane (work)"
    awkward.mkdir()
    world.env |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(awkward))
    world.env["AI_MEMORY_DATA_DIR"] = str(awkward / "data")
    session = world.session()
    for number in range(60):  # too much for an argument
        session.prompt(f"{TASK}, step {number}")
        session.reply("端数を丸める。" * 150)
    session.end()
    start = start_of(world, program, "continue", program)
    prompt = start["words"][-1]
    mentions = re.findall(r"@((?:\\.|[^\s,;!?()\[\]{}])+)", prompt)
    paths = mentions if WINDOWS else [re.sub(r"\\(.)", r"\1", path) for path in mentions]
    paths = paths or [path for path in start["files"] if str(Path(path)) in prompt]
    assert TASK in "".join(start["files"].get(path, "") for path in paths), prompt[:500]


@pytest.mark.skipif(not WINDOWS, reason="only there does Cursor give PowerShell's words to bash")
def test_cursor_is_started_without_git_bashs_variables(world):
    leave(world, TASK)
    variables = {"MSYSTEM": "MINGW64", "SHELL": "C:/Program Files/Git/usr/bin/bash.exe"}
    start = start_of(world, "cursor-agent", "continue", "cursor", env=variables)
    assert variables.keys().isdisjoint(start["variables"])


def test_codex_takes_one_profile_so_the_users_own_is_not_doubled(world):
    start = start_of(world, "codex", "run", "codex", "--profile", "mine")
    assert start["words"].count("--profile") == 1 and "mine" in start["words"]
    assert "user-prompt-submit" in json.dumps(start)


@pytest.mark.parametrize("is_rewound", [False, True])
def test_import_counts_a_session_as_imported_though_its_title_is_made_again(world, is_rewound):
    agent = Codex(world, False)
    for prompt in ("Rename the sync job", "Delete it after all"):
        agent.ask(prompt)
        agent.finish("Done.")
    if is_rewound:
        agent.event("thread_rolled_back", num_turns=1)
    agent.rename("Sync job")
    assert world.json("import", "sessions")["transcripts"] == {"imported": 1}
