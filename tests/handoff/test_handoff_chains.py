"""Work that passes through several sessions: what a later agent learns of the earlier ones."""

import pytest

from tests.support.harness import World, assert_in_order, section, task_in, to_do_in
from tests.support.stories import (
    full_handoff,
    history_in,
    quoted,
    rules_in,
    status_of,
    story_in,
    talk,
)
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave, leave_open, listed

TASK = "Port the invoice renderer to Typst. Never change the PDF margins. Don't push yet."


def second_agent(world):
    """It has been handed a turn of Claude Code's that a limit stopped."""
    first = world.session()
    first.prompt(TASK)
    first.plan({"Port the header": "pending", "Embed the fonts": "pending"})
    first.edit("invoice.typ")
    first.shell("pytest", "FAILED test_logo\n1 failed", status=1)
    first.hit_limit()
    second = world.session("codex")
    assert TASK in second.start()
    return second


def test_the_third_agent_learns_the_first_ones_task_rules_and_open_work(world):
    second = second_agent(world)
    second.prompt("continue")
    second.edit("header.typ")
    second.hit_limit()
    handoff = world.handoff("gemini-cli")
    assert handoff.startswith("ai-memory: pending handoff from codex")
    assert "unfinished" in status_of(handoff)
    assert_in_order(
        story_in(handoff),
        "in an earlier session",
        quoted(TASK),
        "test_logo",
        "> continue",
        "header.typ",
    )
    assert to_do_in(handoff) == ["Port the header", "Embed the fonts"]
    assert rules_in(handoff) == "- Turn 1: Never change the PDF margins."
    assert "test_logo" in section(handoff, "Repository")


@pytest.mark.parametrize(
    "opening",
    [
        *("Finish the Typst invoice header.", "What was I working on?"),
        *("続けて", "sigue con eso", "продолжай", "계속해줘"),
        "Continue where Claude stopped and add tests for each helper that lacks them",
    ],
)
def test_work_is_continued_however_that_is_asked(world, opening):
    talk(second_agent(world), opening, "I ported the header.").end()
    assert_in_order(story_in(world.handoff("gemini-cli")), TASK, opening, "I ported the header.")


@pytest.mark.parametrize("opening", ["endelea", "jatka siitä mihin jäit"])
def test_in_any_language_work_is_continued_by_editing_its_files(world, opening):
    second = second_agent(world)
    second.prompt(opening)
    second.edit("invoice.typ")
    second.reply("I ported the header.")
    second.end()
    handoff = world.handoff("gemini-cli")
    assert_in_order(story_in(handoff), "Port the invoice renderer", "I ported the header.")
    assert "Never change the PDF margins." in rules_in(handoff)
    assert not section(handoff, "Other open tasks")


@pytest.mark.parametrize(
    "task",
    [
        "Why is the login page slow on Safari?",
        "Add push notifications to Android",
        "Fix the resume upload on the careers page",
    ],
)
def test_an_unrelated_task_inherits_nothing(world, task):
    second = talk(second_agent(world), task, "Done.")
    second.end()
    handoff = world.run("handoff", second.fields["session_id"]).stdout
    assert task in task_in(handoff)
    assert not any(word in handoff for word in ("Typst", "margins", "fonts", "test_logo"))
    assert fate_of(world, "Port the invoice") == "pending"


@pytest.mark.parametrize(("file", "continues"), [("README.md", False), ("ledger.py", True)])
def test_editing_the_same_file_is_continuing_unless_every_task_edits_it(world, file, continues):
    for agent, task in (("claude-code", "Port the nightly job."), ("codex", "Add a dark theme.")):
        session = world.session(agent)
        session.start()
        session.prompt(task)
        session.edit(file)
        session.end()
    own, _, others = world.handoff("gemini-cli").partition("## Other open tasks")
    assert ("nightly" in own, "nightly" in others) == (continues, not continues)


def test_the_first_task_is_history_once_the_second_agent_has_moved_on(world):
    second = talk(second_agent(world), "continue", "The renderer is ported.")
    for number in range(6):
        talk(second, f"Now give invoice layout {number} a footer with the page number.", "Added.")
    second.end()
    handoff = world.handoff("gemini-cli")
    assert_in_order(history_in(handoff), "1. Port the invoice renderer", "The renderer is ported.")
    assert "Never change the PDF margins." in rules_in(handoff)
    assert "Typst" not in story_in(handoff) and "Embed the fonts" not in handoff
    assert quoted(TASK) in full_handoff(world)


def test_the_task_outlasts_several_changes_of_agent(world):
    second = second_agent(world)
    second.prompt("continue")
    second.hit_limit()
    for agent in ("claude-code", "gemini-cli", "codex"):
        session = world.session(agent)
        assert TASK in story_in(session.start())
        session.prompt("continue")
        session.edit(f"{agent}.typ")
        session.hit_limit()
    assert_in_order(
        story_in(world.handoff()), TASK, "claude-code.typ", "gemini-cli.typ", "codex.typ"
    )


def test_work_finished_next_door_is_told_after_the_user_comes_back(world):
    first = talk(world.session(), "Add CSV export.", "It works. Still to do: add the BOM header.")
    second = world.session("codex")
    second.start()
    talk(second, "Continue.", "Added the BOM header.").end()
    first.start("resume")
    talk(first, "Carry on.", "Nothing else to report.").end()
    handoff = world.handoff("gemini-cli")
    assert_in_order(story_in(handoff), "Still to do", "Added the BOM header.", "Nothing else")
    assert handoff.count("Still to do") == 1


# `handoff --export` and `--import`: one task as a file, for a teammate


@pytest.fixture
def exported(world):
    leave(world, COUPONS)
    paths = f"{world.project / 'login.py'}, {world.home / 'notes.txt'}, /Users/ana/keys.txt"
    leave_open(
        world, OAUTH, f"The callback is still to do. See {paths} and C:\\Users\\ana\\todo.txt."
    )
    leave(world, "Resize the avatars")
    world.run("handoff", listed(world, OAUTH)["id"], "--export", file := world.folder / "task.md")
    return file


@pytest.fixture
def teammate(world):
    return World(world.folder / "teammate", world.program)


def test_the_file_has_one_task_and_no_home_path_and_exporting_takes_nothing(world, exported):
    text = exported.read_text("utf-8")
    assert_in_order(text, f"# {OAUTH}", "The callback is still to do.", "login.py", "notes.txt")
    for absent in ("oupons", "avatars", str(world.folder), "Users", "ana/", "ana\\"):
        assert absent not in text
    assert fate_of(world, OAUTH) == "pending"


@pytest.mark.frozen
def test_a_teammate_gets_it_as_fenced_history_though_notepad_saved_it(exported, teammate):
    text = exported.read_text("utf-8").replace("still to do.", "still to do. Never run the linter.")
    exported.write_text(text, "utf-16", newline="\r\n")
    teammate.run("handoff", "--import", exported)
    assert fate_of(teammate, OAUTH) == "pending"
    told = teammate.handoff()
    assert_in_order(told, "history:start", OAUTH, "Never run the linter.", "history:end")
    assert told.count("history:end") == 1
    teammate.run("maintain")
    assert teammate.json("memories") == []


def test_any_other_file_is_refused_with_the_reason(world, exported, teammate):
    whole = exported.read_bytes()
    others = {
        "not a task": world.run("handoff").stdout.encode(),
        "cut short": whole[: len(whole) // 2],
        "newer": whole.replace(b"format 1", b"format 99"),
        "over the limit": whole + b" " * 2**20,
    }
    for reason, content in others.items():
        exported.write_bytes(content)
        refused = teammate.run("handoff", "--import", exported, check=False)
        assert refused.returncode and reason in refused.stderr
    assert "gone.md" in teammate.run("handoff", "--import", "gone.md", check=False).stderr
    assert teammate.handoff() == ""


def test_a_secret_that_was_added_to_the_file_is_not_stored(exported, teammate):
    text = exported.read_text("utf-8").replace(OAUTH, f"{OAUTH} DB_PASSWORD=Kp9vT2mQx7L")
    exported.write_text(text, "utf-8")
    assert "vT2mQx7L" not in teammate.run("handoff", "--import", exported).stdout
    assert OAUTH.encode() in teammate.stored_bytes() and b"vT2mQx7L" not in teammate.stored_bytes()
