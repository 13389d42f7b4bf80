"""A search answers a question about the past, and a turn is read by the id that it shows."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.harness import WINDOWS, World, assert_in_order
from tests.support.remembering import day, imported, refusal, results, tool, worked
from tests.support.serving import rpc
from tests.support.transcript_builders import Claude

QUESTION = "why aren't the coupons in Redis?"
ASKED = "Should the coupons move to Redis?"
VERDICT = "So the verdict is no: they must survive a restart."
SURVEY = "".join(f"Option {n} has a cost of its own, which is hard to weigh.\n" for n in range(90))
NEXT = "Agreed, leave them where they are"
LONG_REQUEST = "Tidy the importer.\n" + "".join(f"Point {n} matters too.\n" for n in range(900))


def printed_by(world, *words):
    return world.run(*words).stdout.replace("\r\n", "\n")


@pytest.fixture(scope="module")
def shop(tmp_path_factory, runtime):
    """One session that began 30 days ago, and settled the coupons 20 days ago."""
    world = World(tmp_path_factory.mktemp("answers").resolve(), runtime)
    session = worked(world, (LONG_REQUEST, "It is tidy."), days=30)
    session.ago = timedelta(20)
    session.prompt(ASKED)
    session.reply(f"I compared the stores.\n{SURVEY}{VERDICT}")
    session.prompt(NEXT)
    session.result(session.call("Edit", file_path=str(world.project / "store.py")))
    session.shell('git commit -am "Pin the store"', "[main 1a2b3c4] Pin the store")
    session.reply("They stay.")
    imported(world, ("Use the httpx client for outbound calls", "Switched from urllib."))
    return world


@pytest.fixture(scope="module")
def turn(shop):
    return shop.json("search", QUESTION)[0]["id"]


def test_the_top_hit_has_the_request_the_verdict_what_came_next_the_commit_and_the_date(shop, turn):
    [hit] = tool(shop, "query", query=QUESTION)["hits"]
    assert re.fullmatch("[0-9a-f]{8}:2", turn) and (hit["id"], hit["date"]) == (turn, day(20))
    assert_in_order(hit["answer"], turn, day(20), ASKED, VERDICT, NEXT, "1a2b3c4 Pin the store")
    assert hit["answer"] in printed_by(shop, "search", QUESTION)


def test_a_turn_or_a_range_is_read_whole_by_its_id(shop, turn):
    one = printed_by(shop, "read-page", turn)
    assert_in_order(one, day(20), ASKED, SURVEY, VERDICT)
    assert NEXT not in one and "importer" not in one and len(one) < len(SURVEY) + 400
    two = tool(shop, "read_page", path=f"{turn}-3")["body"]
    assert_in_order(two, one.strip(), NEXT, "store.py", "1a2b3c4")
    assert printed_by(shop, "read-page", f"{turn}-99").strip() == two


def test_a_long_request_is_stored_whole(shop, turn):
    assert LONG_REQUEST.strip() in shop.run("read-page", turn.replace(":2", ":1")).stdout


def test_an_id_that_names_no_turn_here_is_refused(shop, turn):
    session = turn.partition(":")[0]
    for number in ("0", "4", "3-2"):
        assert "turns 1 to 3" in refusal(shop, "read-page", f"{session}:{number}")
    assert "no session" in refusal(shop, "read-page", "0123abcd:1")
    shop.run("remember", "Posts are short.", cwd=(blog := shop.repository("blog")))
    [refused] = results(shop, ("read_page", {"path": turn}), cwd=blog)
    assert "no session" in refused


def test_other_wordings_find_what_the_question_does_not(shop):
    question, wordings = "which networking library?", ["requests", "httpx aiohttp"]
    assert "--also" in shop.run("search", question).stdout
    nothing = tool(shop, "query", query=question)
    assert nothing["hits"] == [] and "`also`" in nothing["note"]
    [hit] = tool(shop, "query", query=question, also=wordings)["hits"]
    assert "Switched from urllib." in hit["answer"]
    flags = [word for wording in wordings for word in ("--also", wording)]
    assert hit["answer"] in printed_by(shop, "search", question, *flags)


def test_a_long_question_leaves_room_for_its_other_wordings(shop):
    question = " ".join(f"unheardof{a}{b}" for a in "bcdfghklmnpqr" for b in "bcdfghklmnpqr")
    assert tool(shop, "query", query=question, also=["httpx"])["hits"]


@pytest.mark.parametrize(
    "sentence",
    ["The refund takes step {}.", "Возврат refund, шаг {}.", 'refund "\\" "\\" "\\" "\\" "\\" {}.'],
    ids=["English", "Russian", "escaped"],
)
def test_a_search_prints_at_most_5000_characters_and_the_same_over_mcp(world, sentence):
    text = " ".join(map(sentence.format, range(150)))
    for days in range(1, 13):
        worked(world, (text, text), (text, text), days=days)
    world.run("import", "sessions")
    printed = printed_by(world, "search", "refund")
    call = rpc("tools/call", name="memory_query", arguments={"query": "refund"})
    reply = json.loads(world.run("mcp", stdin=json.dumps(call).encode()).stdout)
    sent = reply["result"]["content"][0]["text"]
    assert len(printed) <= 5000 and len(sent) <= 5000
    best, *others = json.loads(sent)["hits"]
    assert_in_order(printed, best["answer"], *(hit["id"] for hit in others))
    assert len(world.json("search", "refund", "-n", 12)) == 12


@pytest.mark.parametrize("is_one_session", [True, False])
def test_a_decision_is_shown_with_the_later_turn_that_reversed_it(world, is_one_session):
    first = ("Should the coupons move to Redis?", "No, coupons stay out of Redis.")
    later = ("Put the coupons in Redis after all", "Moved, with persistence on.")
    between = [(f"Rename field {n}", "Renamed.") for n in range(6)]
    if is_one_session:
        worked(world, first, *between, later, days=9)
    else:
        worked(world, first, *between, days=9)
        worked(world, later, days=2)
    world.run("import", "sessions")
    for query in ("coupons Redis", "should coupons move to Redis"):
        assert_in_order(tool(world, "query", query=query)["hits"][0]["answer"], *first, *later)


FORMS = {
    "Исправили ошибку в миграциях базы.": ("ошибки", "миграция", "исправить"),
    "Die Rechnungen der Häuser wurden geprüft.": ("Rechnung", "Haus", "Häusern"),
    "Eine Lieferung fehlt.": ("Lieferungen",),
    "Nous avons supprimé les anciennes données.": ("supprimer", "ancien"),
    "Cambiamos las configuraciones.": ("configuración", "cambiar"),
}


@pytest.mark.frozen
def test_a_word_finds_its_forms_in_other_languages(world):
    for text in FORMS:
        worked(world, ("What is new?", text), days=1)
    world.run("import", "sessions")
    wanted = {word: text for text, words in FORMS.items() for word in words}
    replies = results(world, *(("query", {"query": word}) for word in wanted))
    best = {word: str(reply["hits"][:1]) for word, reply in zip(wanted, replies, strict=True)}
    assert [word for word, text in wanted.items() if text not in best[word]] == []


def test_a_name_that_the_user_gave_is_the_title_and_is_searched(world):
    session = imported(world, ("Round prices half up", "Done."))
    assert world.json("search", "kestrel") == []
    session.write({"type": "custom-title", "customTitle": "Kestrel", "sessionId": session.id})
    session.read()
    views = (["search", "kestrel"], ["search", "prices"], ["sessions"], ["log"])
    assert [world.json(*words)[0]["title"] for words in views] == ["Kestrel"] * 4


@pytest.mark.skipif(WINDOWS, reason="sets TZ")
@pytest.mark.parametrize(("zone", "hour", "shown"), [("EAST-9", 20, 11), ("WEST+8", 3, 9)])
def test_days_are_local_in_every_view(world, zone, hour, shown):
    world.env["TZ"] = zone
    session = Claude(world, ago=datetime.now(UTC) - datetime(2025, 3, 10, hour, tzinfo=UTC))
    session.prompt("Round prices half up")
    session.result(session.call("Edit", file_path=str(world.project / "cart.py")))
    session.reply("Done.")
    world.run("import", "sessions")
    local = f"2025-03-{shown:02}"
    [hit] = world.json("search", "prices", "--since", local, "--until", local)
    views = (["search", "prices"], ["read-page", hit["id"]], ["log"], ["why", "cart.py"])
    for words in (*views, ["sessions"], ["reflect", "--print"]):
        assert set(re.findall(r"2025-03-\d\d", world.run(*words).stdout)) == {local}, words


def test_a_hit_on_a_sessions_title_answers_with_a_turn_and_no_scraps_of_its_page(world):
    session = worked(world, (ASKED, VERDICT, "store.py"), days=2)
    session.write({"type": "custom-title", "customTitle": "Pelican", "sessionId": session.id})
    world.run("import", "sessions")
    [hit] = tool(world, "query", query="pelican")["hits"]
    assert_in_order(hit["answer"], ":1", ASKED, VERDICT)
    assert "Last task" not in hit["answer"] and hit["answer"].count(ASKED) == 1


def test_no_paragraph_is_printed_in_two_hits(world):
    said = "The coupons stay in SQLite, since they must survive a restart."
    worked(world, ("Where do the coupons live?", f"{said}\n\nNothing else is there."), days=5)
    imported(world, ("Are the coupons safe?", f"{said}\n\nThey are backed up too."))
    shown = world.run("search", "coupons").stdout
    assert "Nothing else" in shown and "backed up" in shown and shown.count(said) == 1


def test_a_page_is_kept_whose_name_ends_like_that_of_an_answered_one(world):
    bodies = {
        "11": "Coupons stack. Coupons stack. Coupons stack.",
        "1": "Coupons, " + "and many other things, " * 9,
    }
    for name, body in (
        bodies | {n: f"Coupons may well stack, as note {n} says." for n in "abcd"}
    ).items():
        tool(world, "write_page", path=f"{name}.md", body=body)
    hits = tool(world, "query", query="coupons stack", limit=10)["hits"]
    answered = {hit["path"]: "answer" in hit for hit in hits}
    assert (answered["11.md"], answered["1.md"]) == (True, False)
