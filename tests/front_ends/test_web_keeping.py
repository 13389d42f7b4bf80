"""Adding, editing and removing memories and pages on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import pytest

from tests.support.browsing import browser, folder, person, server  # noqa: F401

pytestmark = pytest.mark.system

FACT = "Staging is on port 8443."
SHELL = "if [[ -f .env ]]; then"


@pytest.fixture
def project(person, server, folder):
    server.work(folder, "Set it up.")
    person.open(folder, "memories")
    return folder


def remember(person, text, *switches):
    person.box("What to remember").fill(text)
    for switch in switches:
        person.page.get_by_label(switch).check()
    return person.press("Remember")


def edit(person, label, text):
    person.unfold("Edit")
    person.box(label).fill(text)
    return person.press("Save")


def memory_file(server, folder):
    [file] = server.world.data.glob(f"pages/{folder.name}-*/memories/**/*.md")
    return file


def replace_in(file, old, new):
    before, found, after = file.read_text("utf-8").rpartition(old)
    assert found
    file.write_text(before + new + after, "utf-8")


def test_a_memory_is_added_edited_and_forgotten_and_each_can_be_undone(person, server, project):
    assert "Remembered as a fact" in remember(person, FACT)
    assert "9443" in edit(person, "The memory", "Staging is on port 9443.")
    assert "9443" in server.world.run("memories", cwd=project).stdout
    person.press("Undo")
    assert "Forgot" in person.press_twice("Forget")
    assert FACT not in person.text("#memories")
    person.press("Undo")
    assert FACT in person.text("#memories")
    person.box("What to remember").fill("Never deploy on a Friday.")
    person.press_twice("Remember")
    person.press("Undo")
    assert "Friday" not in person.text("#memories")


def test_a_memory_names_its_file_and_its_title_follows_an_edit_there(person, server, project):
    remember(person, FACT)
    person.follow("Its page")
    person.unfold("Edit")
    assert str(file := memory_file(server, project)) in person.text()
    replace_in(file, "8443", "9443")
    person.page.reload()
    assert "9443" in person.text("h1") and "8443" not in person.text()


def test_an_edit_of_a_memory_that_changed_meanwhile_shows_both_texts(person, server, project):
    remember(person, FACT)
    replace_in(memory_file(server, project), "8443", "7443")
    assert "changed since" in edit(person, "The memory", "Staging is on port 9443.")
    assert "7443" in person.text("pre") and "9443" in person.box("What you typed").input_value()
    person.press("Do it all the same")
    assert "9443" in person.text("#memories")


def test_an_edit_of_a_memory_that_was_forgotten_meanwhile_is_no_dead_end(person, server, project):
    remember(person, FACT)
    memory_file(server, project).unlink()
    server.world.run("maintain")
    assert "forgotten" in edit(person, "The memory", "Staging is on port 9443.")
    person.press("Do it all the same")
    assert "9443" in person.text("#memories")


def test_forgetting_a_global_memory_leaves_the_projects_twin(person, project):
    remember(person, FACT)
    remember(person, FACT, "For every project")
    person.press("Forget", person.row("global"))
    assert person.text("#memories").count(FACT) == 1 and "global" not in person.text("#memories")
    person.press("Undo")
    assert person.text("#memories").count(FACT) == 2
    person.press("Forget", person.row("global"))


def test_an_undo_that_restores_nothing_says_so(person, server, project):
    remember(person, FACT)
    edit(person, "The memory", "Staging is on port 9443.")
    replace_in(memory_file(server, project), "9443", "7443")
    assert "Nothing was undone" in person.press("Undo")
    person.follow("Go back")
    assert "undone" not in person.text("#changes")
    assert "7443" in memory_file(server, project).read_text("utf-8")


def test_an_expired_memory_looks_expired(person, server, project):
    remember(person, FACT)
    replace_in(memory_file(server, project), "\n---\n", "\nexpires_at: 2020-01-01\n---\n")
    server.world.run("maintain")
    person.page.reload()
    assert person.text("#memories s") == FACT and "expired" in person.text("#memories")


def test_a_pinned_memory_is_not_forgotten_unasked(person, project):
    remember(person, FACT, "Pin it")
    assert not person.page.locator("button:text-is('Forget')").is_visible()
    person.unfold("Forget")
    assert "It is pinned" in person.text() and "Forgot" in person.press("Forget")


def test_the_same_words_as_another_kind_say_what_changed_and_can_be_undone(person, server, project):
    remember(person, "Never push to main.")
    assert "remembered already" in remember(person, "Never push to main!")
    person.box("Its kind").select_option("fact")
    assert "now the fact" in remember(person, "Never push to main.")
    person.press("Undo")
    assert [memory["rule"] for memory in server.world.json("memories", cwd=project)] == [True]


def test_a_corrected_memory_is_not_stored_twice_and_changes_quote_its_words(person, project):
    remember(person, FACT)
    edit(person, "The memory", "Staging is on port 9443.")
    assert "remembered already" in remember(person, "Staging is on port 9443.")
    assert person.page.locator("#memories li").count() == 1
    person.press("Forget")
    assert "port 9443" in person.text("#changes li")


def test_a_rule_with_no_room_does_not_come_back_and_may_be_kept_as_a_fact(person, server, project):
    rules = [f"Never touch part {n}. " + "It is fragile. " * 30 for n in range(30)]
    refused = (server.world.run("remember", rule, cwd=project, check=False) for rule in rules)
    count = next(n for n, done in enumerate(refused) if done.returncode)
    person.page.reload()
    person.press("Forget")
    remember(person, rules[count])
    assert "over their 5,000" in person.press("Undo", person.row("forgotten on request"))
    person.open(project, "memories")
    assert person.page.locator("#memories li").count() == count
    assert "as a fact" in remember(person, rules[-1])
    person.box("Its kind").select_option("fact")
    assert "Remembered as a fact" in person.press("Try again")


def test_rules_that_the_hook_has_no_room_for_are_marked(person, server, project):
    remember(person, "Never push to main.")
    file = memory_file(server, project)
    for n in range(14):
        text = f"Never touch part {n:02}. " + "It is fragile. " * 30
        file.with_name(f"by-hand-{n}.md").write_text(f"---\nrule: true\n---\n{text}\n", "utf-8")
    server.world.run("maintain")
    person.page.reload()
    told = server.world.handoff(cwd=project)
    rows = person.page.locator("#memories li").all_inner_texts()
    assert {(row[:19] in told, "not told" in row) for row in rows} == {(True, False), (False, True)}


def add_page(person, folder, name, text):
    person.open(folder, "pages")
    person.unfold("Add a page")
    person.box("Its name").fill(name)
    person.box("Its Markdown").fill(text)
    return person.press("Save")


def test_a_page_is_added_edited_and_removed_and_each_can_be_undone(person, project):
    assert "Saved notes/tax.md" in add_page(person, project, "notes/tax", "# Tax\n\nRound down.")
    person.unfold("Edit")
    source = person.box("Its Markdown").input_value()
    person.box("Its Markdown").fill(source.replace("# Tax", "# Duty").replace("down", "up"))
    person.press_twice("Save")
    assert (person.text("h1"), person.text("article")) == ("Duty", "Round up.")
    person.press("Undo")
    person.follow("Tax")
    person.unfold("Edit")
    assert "archive" in person.press("Remove this page") and "Tax" not in person.text("#pages")
    assert person.press("Undo").startswith("Undone")
    assert not person.page.locator("[role=status] button").count()
    person.follow("Tax")
    assert (person.text("h1"), person.text("article")) == ("Tax", "Round down.")


BY_HAND = {
    "no front matter": "# Setup\n\nA tpyo.  \n\n\n*  one\n\n",
    "its own layout": "---\n# mine\ntitle:   'Setup'\ntags:\n    - a\n---\n# Setup\nA tpyo.",
    "Windows lines": "\r\n---\r\ntags: [ a,b ]\r\n---\r\n\r\n\r\nA tpyo.\r\n",
}


def mend_typo(person, server, project, text):
    file = server.write_page("setup.md", "To come.", cwd=project)
    file.write_bytes(text.encode())
    person.open(project, "p/setup.md")
    shown = person.page.locator("textarea").input_value()
    return file, edit(person, "Its Markdown", shown.replace("tpyo", "typo"))


@pytest.mark.parametrize("text", BY_HAND.values(), ids=BY_HAND)
def test_saving_changes_only_the_line_that_was_touched(person, server, project, text):
    file, said = mend_typo(person, server, project, text)
    assert said.split() == ["Saved", "setup.md.", "Undo"]
    assert file.read_bytes() == text.replace("tpyo", "typo").encode()


def test_saving_names_the_line_that_it_redacts_and_undo_gives_it_back(person, server, project):
    text = "# Setup\n\nA tpyo.\n\nexport DB_PASSWORD=" + "postgres123\n"
    file, said = mend_typo(person, server, project, text)
    assert "Line 5 had what looks like a secret" in said
    assert "postgres123" not in file.read_text("utf-8")
    person.press("Undo")
    assert file.read_bytes() == text.encode()


def test_the_markdown_of_other_editors_is_drawn_and_linked(person, server, project):
    server.write_page("qa.md", "---\naliases: [faq]\n---\n# Q&A: billing", cwd=project)
    server.write_page("other.md", "# Other\n\nSee [[faq]].", cwd=project)
    body = "- [x] done\n\n> [!note] Mind\n\nIt is so[^1]. ![a map](map.png) [[Q&A: billing]]"
    server.write_page("setup.md", body, cwd=project)
    person.open(project, "p/setup.md")
    assert not {"[", "!"} & {*person.text("article")} and "a map" in person.text("article")
    assert person.page.locator("a.missing").all_inner_texts() == ["Q&A: billing"]
    person.open(project, "p/qa.md")
    assert "Other" in person.text("#backlinks + *")


def test_a_page_is_not_replaced_unseen(person, server, project):
    file = server.write_page("tax.md", "Round down.", cwd=project)
    assert "no page name" in add_page(person, project, "../tax", "Mine.")
    person.box("Its name").fill("tax")
    assert "a page called tax.md already" in person.press("Try again")
    person.box("Its name").fill("duty")
    assert "Saved duty.md" in person.press("Do it all the same")
    person.open(project, "p/tax.md")
    replace_in(file, "down", "to even")
    assert "Nothing was changed" in edit(person, "Its Markdown", "Round up.")
    assert "to even" in person.text("pre")
    assert person.box("What you typed").input_value() == "Round up."


def test_code_stays_as_written_and_a_missing_page_looks_missing(person, server, project):
    code = f"~~~\n{SHELL}\n~~~\n\n    {SHELL}\n\n`{SHELL}`"
    table = "| Digits | Rule |\n|--:|---|\n| 0 | [[tax\\|rounding]] |"
    body = f"# First heading\n\n{code}\n\n{table}\n\nSee [[nowhere]]."
    server.write_page("tax.md", "# Tax", cwd=project)
    server.write_page("setup.md", body, title="Another title", cwd=project)
    person.open(project, "p/setup.md")
    assert person.text("article h1") == "First heading"
    assert [*map(str.strip, person.page.locator("article code").all_inner_texts())] == [SHELL] * 3
    assert person.page.locator("article a").all_inner_texts() == ["rounding", "nowhere"]
    assert person.page.locator("a.missing").all_inner_texts() == ["nowhere"]
    assert person.page.locator("td").first.get_attribute("align") == "right"
    person.follow("rounding", "Another title", "nowhere")
    assert person.text("h1") == "Not found"
    person.follow("Go back")
    assert person.text("h1") == "Another title"


def test_a_global_page_shows_who_links_to_it_and_can_be_edited(person, server, project):
    server.write_page("style.md", "# Style\n\nShort lines.", project="_global")
    server.write_page("setup.md", "# Setup\n\nSee [[style]].", cwd=project)
    person.open(project, "p/setup.md")
    person.follow("style")
    assert "Setup" in person.text("#backlinks + *")
    edit(person, "Its Markdown", "# Style\n\nLong lines.")
    assert person.text("article") == "Long lines." and "Setup" in person.text("#backlinks + *")
