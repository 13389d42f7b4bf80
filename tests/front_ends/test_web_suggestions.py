"""Reviewing what `reflect` found on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import json

import pytest

from tests.support.browsing import Person, browser, folder, server  # noqa: F401

pytestmark = pytest.mark.system

# By the turn in which it was said: the user's words, and what was made of them.
SAID = {
    1: ("I'd like a PR when you are through", "rule", "Open a PR when you finish."),
    7: ("the changelog got skipped again", "rule", "Keep the changelog current."),
    12: ("tabs hurt my eyes", "rule", "Indent with spaces."),
    14: ("we settled on pennies for amounts", "decision", "Amounts are kept in pennies."),
}
RULES = [text for _, kind, text in SAID.values() if kind == "rule"]


@pytest.fixture(scope="module")
def person(browser, server):
    with Person(browser, server, script=True) as person:
        yield person


@pytest.fixture
def project(person, server, folder):
    session = server.session(folder)
    for turn in range(1, 16):
        remark = f"By the way, {SAID[turn][0]}." if turn in SAID else ""
        session.prompt(f"Rename module {turn}.\n" + "It has a long story.\n" * 30 + remark)
        session.reply("Renamed.")
    session.end()
    digest = server.world.run("reflect", "--print", cwd=folder).stdout
    assert all(quote in digest for quote, _, _ in SAID.values())
    found = [{"kind": kind, "text": text, "quotes": [quote]} for quote, kind, text in SAID.values()]
    answer = json.dumps({"memories": found}).encode()
    server.world.run("reflect", "--from", "-", stdin=answer, cwd=folder)
    person.open(folder)
    person.follow("3 suggestions to review")
    return folder


def waiting(person):
    return person.page.locator("#suggestions textarea").all_text_contents()


def strike(person, key):
    with person.page.expect_navigation():
        person.page.keyboard.press(key)
    return person.text("[role=status]")


def test_each_finding_has_its_quote_which_leads_to_those_words(person, project):
    for turn, (quote, _, text) in SAID.items():
        person.open(project, "memories")
        person.row(text).get_by_role("link", name=quote).click()
        person.page.wait_for_load_state()
        assert person.sees(f"#turn-{turn} mark:text-is('{max(quote.split(), key=len)}')"), quote


def test_a_quote_from_a_session_of_another_project_leads_there(person, server, folder):
    server.work(folder, "Set it up.")
    visitor = server.world.session(cwd=server.world.repository("elsewhere"))
    visitor.prompt("Look at the other repository.")
    visitor.fields["cwd"] = str(folder)
    visitor.prompt("From now on, answer in British English.")
    visitor.reply("I shall.")
    visitor.end()
    server.world.run("maintain")
    person.open(folder, "memories")
    person.follow("British English")
    assert "elsewhere" in person.text("header") and person.sees("#hit")


def test_one_key_accepts_rewords_or_dismisses(person, server, project):
    first, second, third = waiting(person)
    assert {first, second, third} == {*RULES}
    assert not any(rule in server.world.handoff(cwd=project) for rule in RULES)
    person.page.keyboard.press("j")
    person.page.keyboard.press("j")
    person.page.keyboard.press("k")
    assert "Dismissed" in strike(person, "d") and waiting(person) == [first, third]
    assert person.sees("[role=status]")
    assert first in strike(person, "a") and waiting(person) == [third]
    person.page.keyboard.press("r")
    person.page.keyboard.press("Control+a")
    person.page.keyboard.type("Ask Dana and Jack.")
    assert "Ask Dana and Jack." in strike(person, "Enter") and waiting(person) == []
    told = server.world.handoff(cwd=project)
    assert first in told and "Ask Dana and Jack." in told
    assert second not in told and third not in told


def test_typing_in_another_box_reviews_nothing(person, project):
    person.box("What to remember").press_sequentially("add a dark mode")
    assert person.box("What to remember").input_value() == "add a dark mode"
    assert len(waiting(person)) == 3


def test_undoing_an_acceptance_leaves_an_older_rule_with_those_words(person, server, project):
    server.world.run("remember", "Never merge unasked.", cwd=project)
    person.box("The rule").fill("Never merge unasked.")
    person.press("Accept as a rule")
    person.press("Undo")
    assert len(waiting(person)) == 3
    assert "Never merge unasked." in server.world.handoff(cwd=project)
