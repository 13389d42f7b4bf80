"""Adding, editing and removing memories, suggestions and pages on the web page, in Chromium."""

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
    remember(person, "Never deploy on a Friday.")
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
    server.world.run("maintain")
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
    assert "Not restored" in person.press("Undo")
    assert "7443" in person.text("#memories")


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


def test_a_suggestion_is_dismissed_or_accepted_in_other_words(person, server, folder):
    for n in range(4):
        session = server.session(folder)
        session.prompt(f"Rename module {n}.")
        session.edit(f"module_{n}.py")
        session.reply("Renamed.")
        session.prompt("Don't skip the changelog.")
        session.reply("Updated.")
        session.end()
    server.world.run("maintain")
    person.open(folder, "memories")
    assert "Dismissed" in person.press("Dismiss") and "4 sessions" not in person.text()
    person.press("Undo")
    for _ in range(2):
        assert "changelog" not in person.text("#memories")
        person.box("The rule").fill("Keep the changelog current.")
        assert "Kept as a rule" in person.press("Accept as a rule")
        assert "Keep the changelog current." in person.text("#memories")
        person.press("Undo")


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
    person.unfold("Edit")
    assert "archive" in person.press("Remove this page") and "Tax" not in person.text("#pages")
    person.press("Undo")
    assert (person.text("h1"), person.text("article")) == ("Tax", "Round down.")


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
