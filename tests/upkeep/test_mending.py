"""The ledger and the sessions' pages are made again from the sessions' logs."""

import pytest

from tests.support.harness import task_in
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave


def damage_found(world, *flags):
    findings = world.json("doctor", *flags, check=False)["findings"]
    return [finding["detail"] for finding in findings if finding["check"] == "damage"]


def lose_the_ledgers_end(world, fill):
    """It loses all that it says of the second of two sessions."""
    leave(world, OAUTH)
    [ledger] = world.data.glob("journal/*/*/ledger.jsonl")
    kept = ledger.read_bytes()
    leave(world, COUPONS)
    ledger.write_bytes(kept + fill * (ledger.stat().st_size - len(kept)))


def test_the_next_start_mends_a_ledger_that_ends_in_zeros(world):
    lose_the_ledgers_end(world, b"\0")
    assert COUPONS in task_in(world.handoff())


def test_doctor_finds_and_mends_a_ledger_that_was_cut_between_lines(world):
    lose_the_ledgers_end(world, b"")
    [found] = damage_found(world)
    assert "1 session" in found
    assert damage_found(world, "--fix") == []
    assert [entry["title"] for entry in world.json("sessions")] == [COUPONS, OAUTH]


def test_without_any_ledger_what_was_taken_stays_taken(world):
    leave(world, OAUTH)
    leave(world, "continue the OAuth migration", agent="codex")
    before = world.json("sessions")
    next(world.data.glob("journal/*/*/ledger.jsonl")).unlink()
    assert damage_found(world, "--fix") == []
    assert world.json("sessions") == before and fate_of(world, OAUTH) == "taken"


@pytest.fixture
def page(world):
    leave(world, OAUTH)
    world.run("maintain")
    return next(world.data.glob("pages/*/sessions/*.md"))


@pytest.mark.parametrize("zeros", [0, 512, 513], ids=["emptied", "zeroed", "an odd length"])
def test_maintain_writes_a_blank_page_again(world, page, zeros):
    whole = page.read_bytes()
    page.write_bytes(bytes(zeros))
    world.run("maintain")
    assert [other.read_bytes() for other in page.parent.iterdir()] == [whole]


def test_doctor_finds_and_mends_a_page_that_was_cut_short(world, page):
    whole = page.read_bytes()
    page.write_bytes(whole[:-30])
    [found] = damage_found(world)
    assert page.name in found
    assert damage_found(world, "--fix") == [] and page.read_bytes() == whole


def test_a_page_that_a_person_edited_is_no_damage(world, page):
    page.write_bytes(edited := page.read_bytes().replace(b"Half of it", b"None"))
    assert damage_found(world, "--fix") == [] and page.read_bytes() == edited
