"""One table of kinds by agents. Each cell is played through hooks, and through `import sessions`.

Import reads only Claude Code, Codex, Gemini CLI and OpenCode.
"""

import json

import pytest

from tests.support.players import (
    BRIEF,
    CHOICE,
    IMPORTED,
    PLAYERS,
    QUESTION,
    Claude,
    Codex,
    newest_handoff,
    reasons_for,
    settle,
)
from tests.support.repositories import git, new_repository
from tests.support.syncing import needs_git

PLAYED = "played"
# A cell that isn't played says why: the agent has no such thing, hides it from hooks and
# transcripts, or its shape is unverified.
TABLE = {
    "claude-code": dict.fromkeys(
        ("image", "answer", "subagent", "cancel", "fork", "name", "worktree"), PLAYED
    ),
    "codex": dict.fromkeys(
        ("image", "answer", "subagent", "cancel", "fork", "name", "worktree"), PLAYED
    ),
    "gemini-cli": {
        **dict.fromkeys(("answer", "subagent", "cancel"), PLAYED),
        "image": "none: an image is an @path in the prompt, which is kept as typed",
        "fork": "none: it has checkpoints, but no command that forks",
        "name": "none: it has no command that names a session",
        "worktree": "none: --worktree only starts a session in one",
    },
    "open-code": {
        **dict.fromkeys(("image", "answer", "subagent", "cancel", "fork", "name"), PLAYED),
        "worktree": "unverified: it has /move, which was not run",
    },
    "copilot-cli": {
        **dict.fromkeys(("image", "answer", "subagent", "cancel", "fork", "name"), PLAYED),
        "worktree": "unverified: /worktree waits for a trusted folder, which the rig lacks",
    },
    "qwen-code": {
        **dict.fromkeys(("answer", "subagent", "cancel", "fork", "name", "worktree"), PLAYED),
        "image": "none: Enter sent nothing until words stood beside the attachment",
    },
    "kimi-code": {
        **dict.fromkeys(("image", "answer", "subagent", "cancel", "fork", "name"), PLAYED),
        "worktree": "none: it has no such tool, command or flag",
    },
    "cursor": {
        **dict.fromkeys(("subagent", "cancel"), PLAYED),
        "image": "unverified: no capture shows an image among a prompt's attachments",
        "answer": "hidden: AskQuestion starts no hook",
        "fork": "unverified: /fork gives a new id, and no field is known to name the parent",
        "name": "hidden: only its status line is told",
        "worktree": "unverified: no capture shows a move within a session",
    },
    "vscode": {
        **dict.fromkeys(("answer", "subagent"), PLAYED),
        "image": "hidden: its prompt hook is given the text alone",
        "cancel": "hidden: it has no such hook, and its transcript no such entry",
        "fork": "unverified: a new transcript replays the history, and names no parent",
        "name": "hidden: neither its hooks nor its transcript have one",
        "worktree": "unverified: no capture shows a move within a session",
    },
    "antigravity-cli": {
        "subagent": PLAYED,
        "image": "unverified: no capture shows one",
        "answer": "unverified: ask_question's hook has no result, and no capture shows its step",
        "cancel": "hidden: Escape starts no hook. test_editors.py has USER_CANCELED",
        "fork": "unverified: /fork gives a new id, and nothing is known to name the parent",
        "name": "hidden: only its status line and its own database have it",
        "worktree": "unverified: only subagents are known to get one",
    },
}
TASK = "Add rate limiting to the gateway"
DONE = "The limit is ten a second."


def cells(kind):
    routes = [(player, "hooks") for player in PLAYERS] + [(player, "import") for player in IMPORTED]
    played = [
        pytest.param(player, route == "hooks", id=f"{player.agent}-{route}")
        for player, route in routes
        if TABLE[player.agent][kind] == PLAYED
    ]
    return pytest.mark.parametrize(("player", "is_hooked"), played)


def turn(agent, request, edited, reply=DONE):
    agent.ask(request)
    agent.edit(edited)
    agent.finish(reply)
    return agent


def titles(world):
    return [session["title"] for session in world.json("sessions")]


def test_the_table_has_every_agent_that_has_hooks(world):
    assert {agent["agent"] for agent in world.json("status")["agents"]} == TABLE.keys()
    assert len({frozenset(row) for row in TABLE.values()}) == 1


def assert_an_image_is_a_turn(world, agent, *placeholder):
    turn(agent, "Make the header blue.", "header.css")
    agent.show_image(*placeholder)
    agent.edit("footer.css")
    agent.finish("The footer now matches.")
    settle(agent)
    assert reasons_for(world, "footer.css") == ["[image]"]
    assert reasons_for(world, "header.css") == ["Make the header blue."]
    assert "[image]" in (handoff := newest_handoff(world)) and "Image: source" not in handoff


@cells("image")
def test_a_prompt_with_no_words_is_a_turn_of_its_own(world, player, is_hooked):
    assert_an_image_is_a_turn(world, player(world, is_hooked).begin())


@pytest.mark.parametrize("is_hooked", [True, False], ids=["hooks", "import"])
@pytest.mark.parametrize(("player", "placeholder"), [(Claude, ""), (Codex, "[Image #1]")])
def test_an_image_may_come_with_or_without_a_placeholder(world, player, placeholder, is_hooked):
    assert_an_image_is_a_turn(world, player(world, is_hooked).begin(), placeholder)


@cells("image")
def test_a_session_whose_only_prompt_is_an_image_is_kept(world, player, is_hooked):
    agent = player(world, is_hooked).begin()
    agent.show_image()
    agent.edit("footer.css")
    settle(agent)
    assert reasons_for(world, "footer.css") == ["[image]"]
    assert "footer.css" in newest_handoff(world)


@cells("answer")
def test_the_users_answer_is_kept_with_its_question(world, player, is_hooked):
    agent = player(world, is_hooked).begin()
    agent.ask(TASK)
    agent.put_question()
    agent.edit("cache.py")
    agent.finish(DONE)
    settle(agent)
    assert QUESTION in (handoff := newest_handoff(world)) and CHOICE in handoff
    assert world.json("search", CHOICE)
    assert reasons_for(world, "cache.py") == [TASK]


@cells("subagent")
def test_a_subagents_edit_is_its_parents_and_its_brief_not_the_users(world, player, is_hooked):
    agent = turn(player(world, is_hooked).begin(), "Make the header blue.", "header.css")
    agent.ask(TASK)
    agent.delegate("limiter.py")
    agent.finish(DONE)
    turn(agent, "Make the footer green.", "footer.css")
    settle(agent)
    world.run("maintain")
    assert reasons_for(world, "limiter.py") == [TASK]
    assert len(titles(world)) == 1 and world.json("memories") == []
    assert [entry["turn"] for entry in world.json("why", "footer.css")] == [3]
    assert f"> {BRIEF}" not in newest_handoff(world)


@cells("cancel")
def test_a_cancel_is_told_as_the_users(world, player, is_hooked):
    agent = player(world, is_hooked).begin()
    agent.ask("Drop the old invoices table.")
    agent.edit("migration.sql")
    agent.cancel()
    settle(agent)
    assert "interrupted by the user" in (handoff := newest_handoff(world))
    assert "cut off" not in handoff


@cells("fork")
def test_a_fork_is_listed_for_its_own_work_and_repeats_none(world, player, is_hooked):
    first, second = "Make the importer skip blank rows", "Give the exporter a header line"
    parent = turn(player(world, is_hooked).begin(), first, "load.py", "Pelican rows are skipped.")
    parent.leave()
    settle(turn(parent.fork(), second, "dump.py"))
    assert reasons_for(world, "load.py") == [first]
    assert reasons_for(world, "dump.py") == [second]
    assert len(world.json("search", "pelican")) == 1
    assert sorted("exporter" in title for title in titles(world)) == [False, True]
    assert "exporter" in json.dumps(world.json("log"))


@cells("name")
def test_the_latest_name_that_the_user_gave_is_the_title(world, player, is_hooked):
    agent = turn(player(world, is_hooked).begin(), TASK, "limiter.py")
    agent.rename("puffin trial")
    turn(agent, "Raise the limit for staff", "limiter.py")
    agent.rename("albatross rollout")
    settle(agent)
    assert titles(world) == ["albatross rollout"]
    assert world.json("search", "albatross")


@needs_git
@cells("worktree")
def test_work_belongs_to_the_worktree_that_the_session_moved_to(world, player, is_hooked):
    world.project = new_repository(world, "store")
    inside = world.project / f".{player.agent.removesuffix('-code')}" / "worktrees" / "coupons"
    tree = world.home / ".codex" / "worktrees" / "a1b2" / "store" if player is Codex else inside
    head = ["--detach"] if player is Codex else ["-b", "worktree-coupons"]
    agent = player(world, is_hooked).begin()
    agent.ask("What is in the cart module?")
    agent.finish("Only the total.")
    git(world, world.project, "worktree", "add", *head, tree)
    agent = agent.enter(tree)
    agent.ask(request := "Add percentage coupons to the checkout")
    for name in ("cart.py", "draft.txt"):  # only git knows of the second
        (tree / name).write_text("x")
    agent.edit("cart.py")
    settle(agent)
    assert reasons_for(world, "cart.py", cwd=tree) == [request]
    assert "draft.txt" in newest_handoff(world, cwd=tree)
    assert "draft.txt" in newest_handoff(world)
    if is_hooked:
        successor = world.session("gemini-cli", cwd=tree)
        told = successor.start() + successor.prompt("continue")
        assert f"> {request}" in told and "draft.txt" in told
