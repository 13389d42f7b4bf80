"""When agents are told what `reflect` kept."""

import pytest

from tests.support.harness import assert_in_order
from tests.support.remembering import (
    COUPONS,
    DECISION,
    imported,
    lesson,
    memories,
    reflected,
    remember,
    rules_told,
    worked,
)

ON_SUBJECT = "Should we move the coupons out of SQLite?"


@pytest.fixture
def shop(world):
    (world.project / "coupons.py").touch()
    imported(world, (*COUPONS, "coupons.py"), days=30)
    reflected(world, DECISION | {"files": ["coupons.py", "never_edited.py"]})
    return world


def test_a_decision_is_told_once_when_a_prompt_touches_its_subject(shop):
    session = shop.session()
    assert DECISION["text"] not in session.start() + session.prompt("Rename the invoice header")
    told = session.prompt(ON_SUBJECT)
    [memory] = memories(shop)
    source = f"{memory['source_session']}:1"
    assert_in_order(told, "history:start", DECISION["text"], "a model's", source, "history:end")
    assert session.prompt(ON_SUBJECT) == session.edit("coupons.py") == ""
    assert memory["uses"] == 1


def test_a_decision_is_told_once_when_its_file_is_edited(shop):
    session = shop.session()
    session.prompt("Rename the invoice header")
    assert session.edit("invoice.py") == session.edit("never_edited.py") == ""
    assert_in_order(session.edit("coupons.py"), "history:start", DECISION["text"], "history:end")
    assert session.edit("coupons.py") == session.prompt(ON_SUBJECT) == ""
    assert memories(shop)[0]["uses"] == 1


def test_an_agent_that_hears_nothing_at_an_edit_is_told_at_its_next_prompt(shop):
    session = shop.session("gemini-cli")
    session.prompt("Rename the invoice header")
    told = session.tool("replace", file_path=str(shop.project / "coupons.py"))
    assert (told + session.prompt("Now the footer")).count(DECISION["text"]) == 1


def test_a_decision_that_was_forgotten_is_not_told(shop):
    shop.run("forget", memories(shop)[0]["id"])
    session = shop.session()
    assert DECISION["text"] not in session.prompt(ON_SUBJECT) + session.edit("coupons.py")


def test_only_a_gotcha_that_recurs_is_told_at_the_start(world):
    for days in (31, 30):
        session = worked(world, days=days)
        session.prompt("Run the migrations")
        session.shell("make migrate", "Error: port 5432 is in use", status=1)
        session.reply("They ran.")
    imported(world, ("Why is the logo blurry?", "Safari caches the old icon."), days=29)
    often = lesson("gotcha", "Stop the local Postgres before migrating.", "port 5432 is in use")
    once = lesson("gotcha", "Safari keeps an old icon.", "Safari caches the old icon")
    reflected(world, often, once)
    assert often["text"] in (told := world.handoff()) and once["text"] not in told


def test_a_quiet_start_stays_short_beside_the_rules(world):
    for days in (31, 30):
        imported(world, (f"Deploy on day {days}", "It failed."), days=days)
    quotes = ("Deploy on day 31", "Deploy on day 30")
    text = "Trap {}: the deployment fails while the cache is warm, so empty that first."
    reflected(world, *(lesson("gotcha", text.format(n), *quotes) for n in range(40)))
    remember(world, rule := "Never push to main. " * 20 + "Ever.", "--rule")
    told = world.handoff()
    assert rules_told(told) == [rule] and told.count("Trap") > 3
    assert len(told.partition("<!-- ai-memory:user-rules:end -->")[2]) < 1500


CUES = ["redis coupon", "ECONNREFUSED 6379", "redis notes", "クーポン保存"]
PROMPTS_AND_CUES = {
    "Could the coupons go into Redis?": False,
    "Could coupons use Redis?": True,
    "Why this?\n\nError: connect ECONNREFUSED 127.0.0.1 6379": True,
    "クーポン保存の場所を変えたい": True,
    "Redis is not what I meant": False,
    "Tidy up tests/redis_coupon_helpers/a.py": False,
    "Why is this slow?\n\n$ ./load --redis --coupon 5\n$ ./report": False,
    ON_SUBJECT: False,
}


def test_a_memory_with_cues_is_told_only_where_the_words_of_one_stand_together(world):
    imported(world, COUPONS, days=30)
    reflected(world, DECISION | {"cues": CUES})
    told = {text: DECISION["text"] in world.session().prompt(text) for text in PROMPTS_AND_CUES}
    assert told == PROMPTS_AND_CUES
