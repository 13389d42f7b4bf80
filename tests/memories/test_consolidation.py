"""Merging, flagging, ranking and sweeping memories, and taking it back."""

from tests.support.harness import files_in, snapshot
from tests.support.remembering import (
    TIME,
    age,
    memories,
    page_of,
    remember,
    rules,
    rules_told,
    say,
    texts,
    tool,
    write_memories,
)

PAIRS = {
    ("Never use floats for money.", "never use floats  for money"): "merged",
    ("The runtime is Node 18.", "The runtime is now Node 20."): "flagged",
    ("Wait 30 seconds for the broker.", "Wait 60 seconds for the broker instead."): "flagged",
    ("The CI matrix must include Python 3.11.", "The CI matrix must include Python 3.12."): (
        "flagged"
    ),
    ("Never squash merges.", "Always squash merges."): "flagged",
    ("Lint before formatting.", "Formatting before lint."): "flagged",
    ("The primary is db1 and the replica db2.", "The primary is db2 and the replica db1."): (
        "flagged"
    ),
    ("The bucket is called Assets.", "The bucket is called assets."): "flagged",
    ("The importer is written in C#.", "The importer is written in C++."): "flagged",
    ("Latency must be > 200 ms.", "Latency must be < 200 ms."): "flagged",
    ("Never import lodash.", "Never vendor moment."): None,
    ("Alpha workers listen on 8001.", "Beta workers listen on 8002."): None,
}
# Each second one looks like a repetition or a replacement of the first.
LOOKALIKES = (
    *("Always use UTC in the database", "Now use UTC in the logs"),
    *("Always validate input in the API", "Always validate input in the CLI now"),
    *("Use Redis for the cache.", "Switch from Redis to Memcached."),
    *("Use npm for installs.", "From now on use pnpm instead of npm for installs."),
    *("Never run the tests with Docker.", "Never run the tests without Docker."),
    *("Never rebase if the branch is shared.", "Never rebase unless the branch is shared."),
    *("Never use == in specs.", "Never use != in specs."),
    *("Never deploy to staging.", "Never deploy from staging."),
    *("Never push to main.", "Please don't push to main."),
)


def pages_in(folder):
    return {path: data for path, data in snapshot(folder).items() if ".archive" not in path.parts}


def test_each_pair_is_merged_flagged_or_left_alone(world):
    write_memories(world, *(text for pair in PAIRS for text in pair))
    text_of = {memory["id"]: memory["text"] for memory in memories(world)}
    changes = world.json("consolidate")["changes"]
    done = {tuple(map(text_of.get, change["ids"])): change["kind"] for change in changes}
    assert done == {pair: kind for pair, kind in PAIRS.items() if kind}
    assert world.json("consolidate")["changes"] == []


def test_a_correction_is_told_beside_the_old_fact_which_is_marked_until_one_goes(world):
    old = remember(world, "The primary database is db1 and the replica is db2", "--fact")
    new = remember(world, "The primary database is db2 and the replica is db1", "--fact")
    assert (old["similar"], new["similar"]) == ([], [old["id"]])
    world.run("consolidate")
    told = world.session().prompt("Which database is the primary, and which the replica?")
    [marked] = (line for line in told.splitlines() if "a later memory is similar" in line)
    assert old["text"] in marked and new["text"] in told
    assert [finding["kind"] for finding in world.json("lint")] == ["contradiction"] * 2
    world.run("forget", old["id"])
    assert world.json("consolidate")["changes"][0]["kind"] == "settled"
    assert world.json("lint") == []


def test_remember_names_a_similar_memory_and_how_to_drop_it(world):
    old = remember(world, "The runtime is Node 18.")
    assert f"forget {old['id']}" in world.run("remember", "The runtime is Node 20.").stdout
    similar = tool(world, "remember", text="The runtime is Node 22.")["similar"]
    assert old["id"] in [memory["id"] for memory in similar]


def test_the_unasked_run_takes_away_no_rule_and_no_fact(world):
    folder = write_memories(world, *(f"{text} (a fact)" for text in LOOKALIKES))
    for number, text in enumerate(LOOKALIKES):
        page = f"---\nrule: true\ndate: 2026-03-05T12:{number:02}:00Z\n---\n{text}\n"
        (folder / f"rule{number}.md").write_bytes(page.encode())
    before = texts(world)
    (world.data / "settings.toml").write_text("[consolidation]\nsessions = 1\n")
    say(world, "Fix the cart")
    world.pass_time(days=2)
    world.run("maintain")
    [report] = [report for report in world.json("changes") if report["job"] != "remember"]
    assert {change["kind"] for change in report["changes"]} == {"flagged"}
    assert texts(world) == before
    assert sorted(rules_told(world.handoff())) == rules(world) == sorted(LOOKALIKES)


def test_a_numbered_series_is_no_contradiction(world):
    write_memories(world, *(f"Shard {number} is in Dublin." for number in range(8)))
    assert world.json("consolidate")["changes"] == []


def test_no_memory_is_reworded(world):
    statements = (
        "The nightly job bills the orders placed yesterday",
        "The freeze starts tomorrow.",
        "The audit ended 3 days ago.",
        "Billing ships next Monday.",
        "The sales report must compare this month with last month.",
        "明日からデプロイを止めます。",
    )
    write_memories(world, *statements)
    assert world.json("consolidate")["changes"] == []
    assert texts(world) == sorted(statements)


def test_a_dry_run_changes_nothing_and_undo_restores_every_byte_for_good(world):
    folder = write_memories(world, *(text for pair in PAIRS for text in pair))
    before = pages_in(folder)
    planned = world.json("consolidate", "--dry-run")["changes"]
    assert pages_in(folder) == before
    assert world.json("consolidate")["changes"] == planned == world.json("changes")[0]["changes"]
    assert pages_in(folder) != before
    world.run("undo")
    assert pages_in(folder) == before and world.json("changes")[0]["undone"]
    assert world.json("consolidate")["changes"] == []


def test_undo_is_refused_when_a_page_was_edited_since(world):
    folder = write_memories(world, "The runtime is Node 18.", "The runtime is now Node 20.")
    world.run("consolidate")
    (folder / "m1.md").write_text("The runtime is Deno.")
    before = files_in(folder)
    assert "memories/m1.md has changed" in world.run("undo", check=False).stderr
    assert files_in(folder) == before
    assert texts(world) == ["The runtime is Deno.", "The runtime is Node 18."]


def test_it_runs_by_itself_once_both_the_hours_and_the_sessions_have_passed(world):
    folder = write_memories(world, *["Never use floats for money."] * 2)
    (world.data / "settings.toml").write_text("[consolidation]\nsessions = 2\n")
    counts = []
    for hours in (25, 0):
        say(world, "Fix the cart")
        world.pass_time(hours=hours)
        world.run("maintain")
        counts.append(len(texts(world)))
    (folder / "again.md").write_text("Never use floats for money.")
    say(world, "Fix the cart"), say(world, "Fix the tax")
    world.run("maintain")
    assert [*counts, len(texts(world))] == [2, 1, 2]


def test_rank_rises_with_use_feedback_and_links_and_fades_at_the_set_rate(world):
    names = ("used quokka", "liked", "linked", "plain", "disliked")
    kept = {name: remember(world, f"This is the {name} fact.") for name in names}
    for memory in kept.values():
        age(world, memory, 60)
    remember(world, "This is a fresh one.")
    world.session().prompt("Tell me the quokka fact")
    tool(world, "feedback", path=kept["liked"]["path"], signal="helpful")
    tool(world, "feedback", path=kept["disliked"]["path"], signal="not_helpful")
    world.run("write-page", "--path", "a.md", "--body", f"See [[{kept['linked']['path']}]].")
    rank = {memory["text"].split()[3]: memory["rank"] for memory in memories(world)}
    assert min(rank[name] for name in ("used", "liked", "linked", "fresh")) > rank["plain"]
    assert rank["plain"] > rank["disliked"]
    (world.data / "settings.toml").write_text("[decay]\nlambda = 0\n")
    assert {m["rank"] for m in memories(world) if "plain" in m["text"]} == {1}


def test_a_memory_called_wrong_is_not_told_and_lint_says_why(world):
    memory = remember(world, "The cache is Redis.")
    tool(world, "feedback", path=memory["path"], signal="wrong", reason="it is Valkey")
    assert world.handoff() == ""
    assert "it is Valkey" in world.json("lint")[0]["detail"]


def test_a_sweep_archives_what_is_cold_but_no_rule_or_pinned_page(world):
    cold = remember(world, "The cache is Redis.")
    old = (cold, remember(world, "Never push to main"), remember(world, "Port 80.", "--pin"))
    for memory in old:
        age(world, memory, 400)
    remember(world, "The queue is new.")
    assert len(world.json("forget-sweep", "--dry-run")["changes"]) == 1
    assert page_of(world, cold).exists()
    world.run("forget-sweep")
    assert texts(world) == ["Never push to main", "Port 80.", "The queue is new."]
    world.run("undo")
    assert page_of(world, cold).exists()


def test_an_agent_can_remember_list_consolidate_and_forget(world):
    write_memories(world, *["The queue is Kafka."] * 2)
    session = say(world, "Never use floats for money.").fields["session_id"]
    tool(world, "forget", id=tool(world, "remember", text="CI is slow.")["id"])
    reply = tool(world, "consolidate", session_id=session)
    assert [change["kind"] for change in reply["changes"]] == ["merged"]
    assert [lesson["text"] for lesson in reply["learned"]] == ["Never use floats for money."]
    listed = [memory["text"] for memory in tool(world, "memories")["memories"]]
    assert listed == ["Never use floats for money.", "The queue is Kafka."]


def marked_as_older(world):
    world.run("consolidate")
    told = world.session().prompt("Which Node is the runtime?").splitlines()
    return [line[2:].partition(" (")[0] for line in told if "a later memory is similar" in line]


def test_statements_of_one_second_keep_their_order_when_their_pages_are_saved_again(world):
    older = remember(world, "The runtime is now Node 20.")
    newer = remember(world, "The runtime is now Node 18.")
    for memory in (newer, older):
        page = page_of(world, memory)
        page.write_bytes(TIME.sub(older["date"].encode(), page.read_bytes()))
        world.run("maintain")
    assert marked_as_older(world) == [older["text"]]


def test_of_two_pages_whose_order_nobody_knows_neither_is_called_the_older(world):
    folder = write_memories(world)
    for version in (18, 20):
        page = f"---\ndate: 2026-03-04\n---\nThe runtime is now Node {version}.\n"
        (folder / f"node{version}.md").write_text(page)
    assert marked_as_older(world) == []
    assert all(memory["conflicts_with"] for memory in memories(world))


def test_a_fact_counts_from_when_it_was_said_and_not_from_when_it_was_learned(world):
    session = world.session()
    session.prompt("Remember that the runtime is Node 18.")
    newer = remember(world, "The runtime is Node 20.")
    session.end()
    world.run("maintain")
    for memory in memories(world):
        page = page_of(world, memory)
        page.write_bytes(TIME.sub(newer["date"].encode(), page.read_bytes()))
    assert marked_as_older(world) == ["The runtime is Node 18."]


def test_what_is_said_after_a_fast_clock_was_corrected_is_the_later(world):
    older = remember(world, "The runtime is Node 18.")
    world.pass_time(hours=-3)
    age(world, older, days=-3 / 24)
    remember(world, "The runtime is Node 20.")
    assert marked_as_older(world) == [older["text"]]


def test_an_expired_memory_takes_no_live_one_with_it(world):
    folder = write_memories(world, "Never use floats for money.", "Always squash merges.")
    expired = {"2026-01-01": "Never use floats for money.", "2026-04-01": "Never squash merges."}
    for date, text in expired.items():
        page = f"---\ndate: {date}\nexpires_at: 2020-01-01\n---\n{text}\n"
        (folder / f"{date}.md").write_bytes(page.encode())
    world.run("consolidate")
    told = world.handoff()
    assert "use floats for money. (" in told and "Always squash merges." in told
    assert "Never squash" not in told and "similar" not in told
