"""A whole line of a log that lacks a field, or has one of the wrong type.

It is skipped, `doctor` names its log and counts such lines, and nothing else takes notice.
"""

import json
import re
import shutil
import time
import uuid

import pytest

from tests.support.harness import ROOT, task_in
from tests.support.remembering import remember, say
from tests.support.serving import Server, eventually, rpc
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave

GOAL, RULE = "Fix the cart total.", "Never push to main."
STRAY = "stray marmalade"  # the words of the lines that are added by hand
NOBODY = "0123456789abcdef"  # a digest of nothing in the store
PROJECT = "(project)"  # stands for the id that the project gets in each test
NOW = int(time.time() * 1000)
CARD = {
    "session": "codex-stray",
    "agent": "codex",
    "project": PROJECT,
    "name": "shop",
    "place": "/stray",
    "status": "done",
    "began": NOW,
    "seen": NOW,
    "worked": NOW,
    "revised": NOW,
}
MORE_OF_A_CARD = {"title": STRAY, "branch": "stray", "prompted": True, "lineage": [], "took": {}}
REPORT = {"id": "20260304-120000-000000", "job": "forget", "date": "2026-03-04T12:00:00Z"}
CHANGE = {"kind": "archived", "ids": [], "detail": STRAY}
HOOKS = "session-start session-end pre-compact post-compaction subagent-start subagent-stop"

# Log: {kind: (its required fields, some others)}.
ENTRIES = {
    "session": {
        "open": ({"agent": "codex", "session": "s", "project": "stray", "place": "/stray"}, {}),
        "prompt": ({"text": STRAY}, {"typed": STRAY, "mid": False}),
        "message": ({"text": STRAY, "source": "agent"}, {}),
        "report": ({"text": STRAY}, {"job": STRAY}),
        "answer": ({"question": STRAY, "text": STRAY}, {"meaning": STRAY}),
        "reply": ({"text": STRAY}, {"mid": True}),
        "summary": ({"text": STRAY}, {"form": "compact"}),
        "call": ({}, {"of": "command", "text": STRAY, "call": "c1"}),
        "refusal": ({}, {"of": "edit", "paths": [STRAY], "call": "c2"}),
        "command": ({"text": STRAY}, {"output": STRAY, "ms": 5, "ok": False, "folder": "src"}),
        "edit": ({"paths": [STRAY]}, {"ok": True}),
        "plan": ({"items": [[STRAY, "pending"]]}, {}),
        "task": ({"task": "1"}, {"text": STRAY, "status": "pending"}),
        "tool": ({"text": STRAY}, {"paths": [STRAY], "started": ["Explore", STRAY]}),
        "rollback": ({"turns": 1}, {}),
        "usage": ({"tokens": {NOBODY: 100}}, {}),
        "stop": ({"reason": "error"}, {"text": STRAY}),
        **{kind: ({"text": STRAY}, {}) for kind in ("branch", "title", "link", "written")},
        "handoff": ({"session": "codex-stray", "project": "stray"}, {}),
        "model-summary": (
            {"model": "small", "items": [[STRAY, "State"]], "after": NOBODY},
            {"purges": 0},
        ),
        **{kind: ({}, {"text": STRAY}) for kind in HOOKS.split()},
    },
    "ledger": {
        "card": ({"card": CARD | MORE_OF_A_CARD}, {}),
        "use": ({"card": CARD | MORE_OF_A_CARD, "after": NOW, "place": "/stray"}, {}),
        "close": ({"sessions": {"codex-stray": NOW}}, {}),
        "follows": ({"project": "stray"}, {}),
        "moved": ({"project": "stray"}, {}),
    },
    "wiki": {
        "project": ({"name": STRAY}, {}),
        "page": ({"session": "codex-stray", "path": "sessions/stray.md"}, {}),
        "import": ({"marks": [NOBODY, NOBODY]}, {}),
        "since-purge": ({"sum": NOBODY}, {}),
    },
    "memory": {
        "added": ({"of": [NOBODY, ""]}, {"said": NOW}),
        "seen": (
            {"what": "constraint", "of": NOBODY, "session": "0123abcd"},
            {"text": STRAY, "words": STRAY, "files": [], "sure": False},
        ),
        "use": ({"of": [NOBODY]}, {}),
        "feedback": ({"of": NOBODY, "path": "notes.md", "signal": "wrong", "text": STRAY}, {}),
        "verdict": ({"of": NOBODY, "verdict": "compatible", "model": "small"}, {}),
        "revision": ({"report": REPORT | {"changes": [CHANGE]}, "pages": []}, {}),
        "undone": ({"of": REPORT["id"]}, {}),
    },
    "values": {
        "value": (
            {"namespace": "default", "key": "stray", "value": STRAY, "timestamp": NOW},
            {"expires": NOW * 2},
        )
    },
    "erasures": {
        "phrase": ({"words": 2, "opens": "59", "sum": NOBODY}, {"is_name": False}),
        "project": ({"sum": NOBODY}, {"memories": [NOBODY]}),
    },
}


def whole(kind, required, others):
    common = {"kind": kind, "v": 1, "id": uuid.uuid4().hex[:16], "at": int(time.time() * 1000)}
    return common | required | others


def of_another_type(value):
    return "seven" if isinstance(value, int) else 7


def with_a_bad_field(record, names):
    """Copies of a record, in each of which one of these fields is gone, null or of another type."""
    for name in names:
        yield {key: value for key, value in record.items() if key != name}
        if name != "value":  # which null deletes, and an import may have given any type
            yield record | {name: None}
            yield record | {name: of_another_type(record[name])}


def damaged(log):
    for kind, (required, others) in ENTRIES[log].items():
        entry = whole(kind, required, others)
        yield from with_a_bad_field(entry, ["kind", "id", "at", *required])
        if "card" in entry:
            yield from (entry | {"card": card} for card in with_a_bad_field(entry["card"], CARD))


def spoilt_within(value):
    """Copies of a list or object in which one part, at any depth, is gone or of another type."""
    if isinstance(value, list) and value:
        yield value[:-1]
        for first in (of_another_type(value[0]), *spoilt_within(value[0])):
            yield [first, *value[1:]]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            for spoilt in (of_another_type(item), *spoilt_within(item)):
                yield value | {key: spoilt}


def odd(log):
    """Entries with a fault inside a field, or in an optional one. They may count or be skipped."""
    for kind, (required, others) in ENTRIES[log].items():
        for name, value in (required | others).items():
            faults = [*spoilt_within(value), *([of_another_type(value)] if name in others else [])]
            yield from (whole(kind, required, others) | {name: fault} for fault in faults)


def file_of(world, log):
    patterns = {"session": "shop-*/*/claude-code-*", "erasures": ".erased/*"}
    [file] = world.data.glob(f"journal/{patterns.get(log, f'shop-*/*/{log}')}.jsonl")
    return file


def append(world, log, entries):
    """Returns how many lines that made."""
    lines = [json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries]
    project = file_of(world, "ledger").parent.parent.name
    text = "".join(lines).replace(PROJECT, project)
    with file_of(world, log).open("ab") as file:
        file.write(text.encode())
    return len(lines)


@pytest.fixture
def shop(world):
    """A store with a log of each kind, and a pending handoff."""
    world.run("forget", "--purge", "--confirm", "--text", "zanzibar acquisition")
    say(world, GOAL)
    remember(world, RULE)
    world.run("memory", "store", "style", "REST")
    world.run("write-page", "--path", "notes.md", "--body", "Amounts are pennies.")
    world.run("maintain")
    return world


def answers(world):
    """What one `mcp` process says of all that the logs hold."""
    asked = {
        **dict.fromkeys(("read_session_observations", "memories", "lint", "recent"), {}),
        "auto_improve": {},
        "usage": {"action": "list"},
        "query": {"query": f"cart {STRAY}"},
    }
    calls = [rpc("tools/call", name=f"memory_{n}", arguments=given) for n, given in asked.items()]
    printed = world.run("mcp", stdin="\n".join(map(json.dumps, calls)).encode()).stdout
    results = [json.loads(line)["result"] for line in printed.splitlines()]
    assert [result["isError"] for result in results] == [False] * len(calls), results
    return [result["content"][0]["text"] for result in results]


def listings(world):
    return [world.json(*name.split()) for name in ("handoff --list", "changes", "stats")]


def complaints_about_logs(world):
    done = world.run("doctor", "--json", check=False)
    findings = (f for f in json.loads(done.stdout)["findings"] if f["level"] != "ok")
    texts = (f"{finding['detail']} {finding['remedy']}" for finding in findings)
    return [text for text in texts if ".jsonl" in text]


@pytest.mark.parametrize("log", ENTRIES)
def test_damaged_lines_are_skipped_and_doctor_counts_them(shop, log):
    before = answers(shop), listings(shop)
    count = append(shop, log, damaged(log))
    assert (answers(shop), listings(shop)) == before
    [complaint] = complaints_about_logs(shop)
    assert file_of(shop, log).name in complaint
    assert re.search(rf"\b{count}\b", complaint), count


def test_doctor_has_nothing_against_whole_lines_nor_against_those_of_a_later_release(shop):
    for log, kinds in ENTRIES.items():
        entries = [whole(kind, *fields) | {"novelty": [1]} for kind, fields in kinds.items()]
        append(shop, log, [*entries, whole("novelty", {}, {}), {"kind": "prompt", "v": 2}])
    assert complaints_about_logs(shop) == []
    assert RULE in str(answers(shop))


def test_doctor_has_nothing_against_a_released_store_with_its_blanked_lines(world):
    shutil.copytree(ROOT / "tests" / "data" / "stores" / "format-1", world.data)
    assert complaints_about_logs(world) == []


def test_a_prompt_without_its_text_costs_the_next_session_nothing(shop):
    append(shop, "session", [whole("prompt", {}, {})])
    assert shop.json("search", "cart")
    assert GOAL in shop.run("handoff").stdout
    assert GOAL in shop.handoff()


@pytest.fixture(params=[damaged, odd], ids=["required fields", "inner and optional fields"])
def ruined(shop, request):
    """Every log has every such fault, and nothing that was made from the logs is left."""
    for log in ENTRIES:
        append(shop, log, request.param(log))
    shutil.rmtree(shop.data / "local")
    return shop


def test_no_hook_is_stopped(ruined):
    ruined.run("reindex")
    session = ruined.session("codex")
    told = session.start()
    assert GOAL in told and RULE in told
    session.prompt("Go on with the zanzibar acquisition.")
    session.shell("pytest", "1 passed")
    session.reply("It passes.")
    session.end()
    assert "Go on with the (erased)." in ruined.handoff("gemini-cli")


def test_no_command_is_stopped(ruined):
    for command in (
        *("reindex", "maintain", "status", "projects", "sessions", "stats", "lint", "changes"),
        *("handoff", "handoff --full", "session restore", "session end", "search cart"),
        *("memory store owner alice", "memory list", "remember Otters", "forget Otters", "undo"),
        *("consolidate", "forget-sweep", "bridge import", "backup"),
    ):
        assert ruined.run(*command.split()).stdout, command
    assert ruined.run("audit-contamination", check=False).stdout
    assert RULE in str(answers(ruined))


def test_the_server_answers_and_goes_on_with_its_slow_work(ruined):
    say(ruined, "Print an invoice.", agent="codex")
    with Server(ruined) as server:

        def pages():
            files = ruined.data.glob("pages/*/sessions/*.md")
            return [file for file in files if b"Print an invoice" in file.read_bytes()]

        eventually(lambda: pages() or server.errors.read_bytes())
        assert pages()
        sessions = server.api("workspaces/default/projects/shop/sessions")
        for part in ("", "memories", "stats", *(f"s/{session['id']}" for session in sessions)):
            assert server.get(f"/web/w/default/shop/{part}").status == 200
        assert server.api("search", q="cart") and server.get("/web/health").status == 200


def test_purges_reach_the_lines_that_readers_skip(shop):
    for log in ENTRIES:
        append(shop, log, damaged(log))
    shop.run("forget", "--purge", "--confirm", "--text", STRAY)
    assert shop.traces("marmalade") == []
    shop.run("purge-project", "--confirm")
    assert [*shop.data.glob("journal/shop-*")] == []


# The ledger and the sessions' pages are made again from the sessions' logs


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
