"""Codex repeats its token counts when a session is resumed or forked. Each counts once."""

from datetime import timedelta

import pytest

from tests.support.transcript_builders import Codex


def count(codex, total, last):
    usage = {"total_token_usage": total, "last_token_usage": last}
    codex.event("token_count", info={name: {"total_tokens": n} for name, n in usage.items()})


def first_turn(codex):
    codex.prompt("Fix the cart")
    count(codex, 100, 100)
    count(codex, 350, 250)
    codex.reply("Fixed.")


def second_turn(codex):
    codex.prompt("Now the invoice")
    count(codex, 350, 250)
    count(codex, 357, 7)
    codex.reply("Done.")


@pytest.mark.parametrize("way", ["resumed", "replayed", "replayed with its header", "by reference"])
def test_tokens_count_once_and_on_the_day_they_were_spent(world, way):
    first_turn(parent := Codex(world, ago=timedelta(days=3)))
    if way == "resumed":
        later = parent
        later.ago = timedelta(0)
    elif way == "by reference":
        base = {"thread_id": parent.id, "end_ordinal_exclusive": parent.ordinal}
        later = Codex(world, forked_from_id=parent.id, history_base=base)
    else:
        later = Codex(world, forked_from_id=parent.id)
        if way == "replayed with its header":
            later.line("session_meta", id=parent.id, cwd=parent.cwd, source="cli")
        first_turn(later)
    second_turn(later)
    world.run("import", "sessions")
    assert [day["tokens"] for day in world.json("stats")["tokens_by_day"]] == [350, 7]
    assert world.json("stats", "--days", "1")["tokens"] == 7
