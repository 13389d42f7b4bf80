"""With several tasks open, each goes to the window that asks for it, and to no other."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import WINDOWS, task_in
from tests.support.remembering import tool
from tests.support.tasks import (
    COUPONS,
    OAUTH,
    fate_of,
    leave,
    leave_at_limit,
    leave_open,
    listed,
    sources,
)

LOGO = "make the logo bigger"


def test_a_side_question_does_not_hide_the_task(world):
    leave(world, OAUTH, "The callback route is still to do.")
    leave(world, "what does git rerere do?", "It replays conflict resolutions.")
    codex = world.session("codex")
    told = codex.start() + codex.prompt("continue the OAuth migration")
    assert "The callback route is still to do." in told
    codex.reply("The callback works.")
    codex.end()
    assert (fate_of(world, OAUTH), fate_of(world, "what does")) == ("taken", "finished")
    passed_on = world.run("handoff").stdout.partition("untrusted-history:end")[0]
    assert OAUTH in passed_on and "replays conflict" not in passed_on


def test_an_unrelated_prompt_leaves_the_task_for_the_window_that_names_it(world):
    leave_at_limit(world, COUPONS)
    second = world.session()
    second.start()
    assert second.prompt(LOGO) == ""
    third = world.session()
    assert "coupons.py" in third.start() + third.prompt("codex ran out, take over the coupons")
    assert sources(world)[LOGO] == ""
    assert world.json("sessions")[0]["handed_from"] == listed(world, COUPONS)["id"]


def test_an_unrelated_session_passes_on_nothing_of_what_it_was_shown(world):
    leave_at_limit(world, COUPONS)
    leave(world, LOGO, "It is 64 px now.")
    assert "oupons" not in world.run("handoff", listed(world, LOGO)["id"], "--full").stdout


def test_after_finished_work_the_same_agent_gets_only_a_note(world):
    for subject in ("invoices", "avatars", "webhooks"):
        leave(world, f"Rewrite the {subject} module", f"The {subject} are rewritten. " * 150)
    note = world.handoff("claude-code")
    assert "Rewrite the webhooks module" in note and "invoices" not in note
    assert len(note) <= 1200
    fates = [entry["delivery"] for entry in world.json("handoff", "--list")]
    assert fates == ["pending", "finished", "finished"]


@pytest.mark.parametrize("prompt", ["do the rest", "ok, finish it"])
def test_a_prompt_that_goes_on_takes_a_task_that_was_only_noted(world, prompt):
    leave(world, OAUTH)
    session = world.session()
    session.start()
    assert OAUTH in task_in(session.prompt(prompt))
    assert fate_of(world, OAUTH) == "taken"


def test_taking_one_task_closes_no_other(world):
    leave(world, OAUTH)
    leave_at_limit(world, COUPONS)
    session = world.session()
    assert COUPONS in task_in(session.start())
    assert OAUTH in task_in(session.prompt("carry on with the OAuth login"))
    assert (fate_of(world, OAUTH), fate_of(world, COUPONS)) == ("taken", "pending")


@pytest.mark.parametrize(("path", "fate"), [("coupons.py", "taken"), ("logo.css", "pending")])
def test_editing_its_uncommitted_file_takes_a_task(world, path, fate):
    leave_at_limit(world, COUPONS)
    session = world.session()
    session.start()
    session.prompt("Why is the total negative for a basket of two items?")
    session.edit(path)
    assert fate_of(world, COUPONS) == fate


def test_work_dropped_with_clear_gets_a_line_and_can_still_be_named(world):
    dropped = world.session()
    dropped.start()
    dropped.prompt(OAUTH)
    dropped.reply("The callback route is still to do. Shall I write it?")
    dropped.send("session-end", reason="clear")
    window = world.session("codex")
    told = window.start()
    assert OAUTH in told and "callback route" not in told
    assert "callback route" in window.prompt("continue the OAuth migration")


@pytest.mark.skipif(WINDOWS, reason="runs the command in sh")
def test_the_command_in_a_handoff_works_off_the_path_and_takes_the_task(world):
    leave(world, OAUTH, "The callback route is still to do.")
    session = world.session("codex")
    [command] = re.findall(r"`([^`]* handoff \w{8} --full)`", session.start())
    session.prompt("What were we doing in this repository before lunch today?")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(world.home)}
    fetched = subprocess.check_output(command, shell=True, env=bare, cwd=world.home, text=True)
    assert "The callback route is still to do." in fetched
    session.shell(command, fetched)
    assert fate_of(world, OAUTH) == "taken"


def test_the_list_tells_held_taken_cancelled_and_expired_apart(world):
    leave_open(world, "Rewrite the invoices module")
    leave(world, "Rename the cart")
    world.pass_time(days=15)
    leave(world, "Resize the avatars")
    tool(world, "handoff_cancel", handoff_id=listed(world, "Resize")["id"])
    leave(world, OAUTH)
    leave_open(world, "continue the OAuth migration", agent="codex")
    leave_at_limit(world, COUPONS)
    world.handoff("claude-code")
    fates = [(entry["title"], entry["delivery"]) for entry in world.json("handoff", "--list")]
    assert fates[::-1] == [
        ("Rewrite the invoices module", "expired"),
        ("Rename the cart", "finished"),
        ("Resize the avatars", "cancelled"),
        (OAUTH, "taken"),
        (OAUTH, "pending"),
        (COUPONS, "held"),
    ]


@pytest.mark.frozen
def test_of_twenty_starts_at_once_one_gets_a_whole_task_though_two_are_open(world):
    leave_at_limit(world, OAUTH, edited="login.py")
    leave_at_limit(world, COUPONS)
    with ThreadPoolExecutor(20) as pool:
        told = [*pool.map(lambda session: session.start(), [world.session() for _ in range(20)])]
    [whole] = [text for text in told if "## Current task" in text]
    assert COUPONS in task_in(whole)


@pytest.mark.frozen
def test_of_twenty_windows_that_name_a_task_at_once_one_takes_it(world):
    leave(world, OAUTH)
    windows = [world.session() for _ in range(20)]
    for window in windows:
        window.start()
    first = listed(world, OAUTH)["id"]
    with ThreadPoolExecutor(20) as pool:
        [*pool.map(lambda window: window.prompt("continue the OAuth migration"), windows)]
    assert [entry["handed_from"] for entry in world.json("sessions")].count(first) == 1
