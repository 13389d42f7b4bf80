"""What is derived from the journal never costs a hook its reply, and never outlives its source."""

import json

from tests.support.harness import assert_fits_a_hook
from tests.support.remembering import remember, say


def work_on_totals(world):
    session = world.session()
    session.prompt("Fix compute_total in CartTotal for Zanzibar")
    (world.project / "cart.py").touch()
    session.edit("cart.py")
    session.reply("Done.")
    session.end()
    world.run("maintain")


def test_notices_full_of_quotes_fit_beside_a_handoff(world):
    quoted = ' "a"' * 18
    say(world, *(f"From now on always quote {word}{quoted}." for word in ("keys", "ids", "urls")))
    world.run("maintain")
    payload = json.dumps({"session_id": "next", "cwd": str(world.project), "source": "startup"})
    hook = ("hook", "--event", "session-start", "--agent", "claude-code")
    printed = world.run(*hook, stdin=payload.encode()).stdout
    assert_fits_a_hook(printed)
    notice = json.loads(printed)["systemMessage"]
    assert "kept the rule" in notice
    assert len(json.dumps(notice, ensure_ascii=False)[1:-1].encode()) <= 500


def test_a_rule_that_a_restore_took_away_is_not_announced(world):
    remember(world, "The cache is Redis.")
    backup = world.json("backup")["path"]
    say(world, "From now on always use tabs.")
    world.run("maintain")
    assert [*world.data.glob("local/notices/*")]
    world.run("restore", "-i", backup, "--force")
    assert not [*world.data.glob("local/notices/*")]


def test_an_erased_session_leaves_a_front_page_that_was_edited(world):
    work_on_totals(world)
    [page] = world.data.glob("pages/*/_overview.md")
    assert b"Zanzibar" in page.read_bytes()
    page.write_bytes(page.read_bytes() + b"\nAsk Maria first.\n")
    world.run("session", "erase", world.json("sessions")[0]["id"], "--confirm")
    assert b"zanzibar" not in world.stored_bytes().lower()
    assert b"Ask Maria first." in page.read_bytes()


def test_rules_that_a_formatter_rewrote_are_neither_lost_nor_doubled(world):
    file = world.project / "AGENTS.md"
    items = "* Use tabs,\n  even in YAML.\n* Never use floats\n  for money.  \n"
    marks = "<!-- ai-memory:rules:{} -->\n"
    text = f"{marks.format('start')}## Rules\n\n{items}{marks.format('end')}"
    file.write_bytes(text.encode())
    rule = remember(world, "Never use floats for money.")
    world.run("rules", "--write")
    assert file.read_text("utf-8") == text
    world.run("forget", rule["id"])
    world.run("rules", "--write")
    assert file.read_text("utf-8") == text.replace("* Never use floats\n  for money.  \n", "")
