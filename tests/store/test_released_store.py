"""A store that an earlier release wrote opens whole. tests/data/stores/write_store.py made it."""

import shutil
import time

import pytest

from tests.support.harness import ROOT, files_in, task_in
from tests.support.remembering import memories, say, suggested, tool

STORE = ROOT / "tests" / "data" / "stores" / "format-1"
GOAL, RULE = "rename the coupon module to 割引", "Never use floats for money"


@pytest.fixture
def released(world):
    """A copy of the store, and a new clone of its project."""
    shutil.copytree(STORE, world.data)
    world.project = world.repository("clone", "git@example.com:acme/webshop.git")
    return world


def make_as_old_as(world, days):
    written = max(entry["at"] for entry in world.events("card")) / 1000
    world.pass_time(days=days, seconds=written - time.time())


def test_the_checkout_kept_its_line_endings():
    assert [name for name, data in files_in(STORE).items() if b"\r" in data] == [
        name for name in files_in(STORE) if name.endswith("/deploys.md")
    ]


def test_sessions_and_pages_are_there_and_reading_changes_only_what_was_not_the_users(released):
    second, first = released.json("sessions")
    assert (first["agent"], second["agent"]) == ("claude-code", "codex")
    assert second["handed_from"] == first["id"] and "rate limit" in first["status"]
    states = {entry["id"]: entry["state"] for entry in released.json("handoff", "--list")}
    assert states == {first["id"]: "delivered", second["id"]: "pending"}
    handoff = released.run("handoff", first["id"], "--full").stdout
    for part in (RULE, "Recheck the invoices", "src/cart.py", "test_rounding", "rounds once"):
        assert part in handoff
    hits = {hit["path"] for hit in released.json("search", "pennies heron 割引 invoices")}
    assert hits == {"notes/money.md", "notes/deploys.md", first["page"], second["page"]}
    assert [finding["kind"] for finding in released.json("lint")] == ["feedback_flagged"]
    now = files_in(released.data)
    changed = {name: now[name] for name, data in files_in(STORE).items() if now[name] != data}
    [withheld] = (name for name in changed if "/memories/never-use-floats" in name)
    assert b"withheld: true" in changed.pop(withheld)  # it stood in a longer prompt
    assert {name.split("/", 2)[2] for name in changed} == {first["page"], second["page"]}
    assert all(b"### Turn 1" in page for page in changed.values())  # so that a hit can name one


def test_a_session_page_that_was_edited_is_not_given_the_new_form(released):
    page = next(released.data.glob("pages/*/sessions/*coupon*.md"))
    page.write_bytes(edited := page.read_bytes() + b"\nAsk Marguerite.\n")
    released.run("maintain")
    assert [file.read_bytes() for file in page.parent.glob("*coupon*")] == [edited]


def test_memories_keep_their_feedback_and_their_revisions_can_be_undone(released):
    known = {memory["text"]: memory for memory in memories(released, "--all")}
    assert f"{RULE}." in suggested(released) and known["I prefer short answers."]["pinned"]
    assert (
        known["The runtime is Node 20."]["id"] in known["The runtime is Node 18."]["superseded_by"]
    )
    refuted = known["Staging listens on port 8001."]
    assert refuted["rank"] == 0 and "It moved." in str(tool(released, "lint"))
    reports = released.json("changes")
    assert [report["job"] for report in reports] == ["vetting", "forget", "consolidate"]
    for report in reports:
        released.run("undo", report["id"])
    back = {memory["text"] for memory in memories(released)}
    assert back >= {"The cache is Redis.", "The runtime is Node 18."}


def test_values_settings_and_the_erasure_hold(released):
    values = {(e["namespace"], e["key"]): e["value"] for e in released.json("memory", "list")}
    assert values == {("arch", "api_style"): "REST", ("default", "owner"): "alice"}
    say(released, "Prepare the zanzibar acquisition papers.")
    assert "Prepare (erased) papers." in released.texts("prompt")
    assert released.json("status")["counts"]["sessions"] == 3  # it checks the settings


def test_its_pending_handoff_is_delivered_once_with_its_memories(released):
    make_as_old_as(released, days=1)
    released.run("memories")  # which a hook would leave to `maintain`
    session = released.session()
    note = session.start()
    assert GOAL in note and RULE in note and "I prefer short answers." in note
    assert "The coupon module is renamed." in task_in(session.prompt("Continue."))
    _, *released_ones = released.json("handoff", "--list")
    assert [entry["delivery"] for entry in released_ones] == ["taken", "taken"]


def test_after_ten_years_the_handoff_has_expired_and_can_be_chosen(released):
    make_as_old_as(released, days=3650)
    newest = released.json("handoff", "--list")[0]
    assert newest["delivery"] == "expired" and GOAL not in released.handoff()
    released.run("handoff", "--use", newest["id"])
    assert "The coupon module is renamed." in released.handoff()
