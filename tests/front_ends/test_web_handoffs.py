"""Choosing, correcting and closing a task on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import json

import pytest

from ai_memory import MIGRATED
from tests.support.browsing import browser, folder, person, server  # noqa: F401
from tests.support.harness import assert_in_order, task_in

pytestmark = pytest.mark.system

TASK = "The cart total ignores quantity. Never use floats for money."
RULE = "Never use floats for money."
NOTE = "Ask Dana first.\n\n  1) keep *this*   spacing\n# 浮動小数点"


def stopped_task(server, folder, prompt=TASK):
    session = server.session(folder)
    session.prompt(prompt)
    session.shell("pytest -q", "1 failed: a < b && c", status=1)
    session.hit_limit()
    return session


def open_handoff(person, folder, title="The cart total"):
    person.open(folder)
    person.follow(title)


def save_note(person, text):
    person.box("Your note").fill(text)
    return person.press("Save")


def exact_text(person):
    return person.page.locator("details > pre").first.text_content()


def goes_next(person):
    return person.row("goes next").locator("h3 a").inner_text()


def carry_on(server, folder, agent="codex"):
    session = server.world.session(agent, folder)
    given = session.start()
    session.prompt("Carry on.")
    session.edit("cart.py")
    session.hit_limit()
    session.end()
    return given


def test_it_is_shown_rendered(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    assert person.text("article blockquote") == TASK and "<!--" not in person.text()


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
@pytest.mark.parametrize("state", ["unfinished", "answered", "cleared", "closed"])
def test_what_it_says_an_agent_is_told_is_what_the_hook_tells(person, server, folder, state, agent):
    server.world.run("remember", "Never deploy on a Friday.", cwd=folder)
    stopped_task(server, folder, "Upgrade the webhook.")
    session = server.session(folder)
    session.prompt(TASK)
    session.edit("cart.py")
    session.reply("It is fixed.") if state == "answered" else session.hit_limit()
    session.send("session-end", reason="clear" if state == "cleared" else "other")
    address = f"handoff/{session.fields['session_id']}?agent={agent}"
    person.open(folder, address)
    if state == "closed":
        person.press("Close it")
        person.open(folder, address)
    shown = exact_text(person)
    assert "Friday" in shown and "webhook" in shown
    assert shown == server.world.handoff(agent, cwd=folder)


def test_unfinished_work_comes_first_and_finished_work_is_not_among_it(person, server, folder):
    stopped_task(server, folder)
    server.work(folder, "Explain the tax table.")
    person.open(folder)
    assert person.text("h2") == "Unfinished" and person.sees("#tasks h3")
    assert "cart" in person.text("#tasks") and "tax table" not in person.text("#tasks")
    person.follow("ai-memory")
    assert person.text("h1") == "Unfinished" and "tax table" not in person.text()
    assert folder.name in person.row("The cart total").inner_text()


def test_the_chosen_task_goes_next_and_a_note_says_whether_it_does(person, server, folder):
    for prompt in ("Tidy the changelog.", "Upgrade the webhook.", TASK):
        stopped_task(server, folder, prompt)
    open_handoff(person, folder, "Tidy the changelog")
    assert "only with this task" in save_note(person, "Mind the dates.")
    person.open(folder)
    assert "cart" in goes_next(person)
    assert "goes next" in person.press("Give this one next", person.row("changelog"))
    assert "changelog" in goes_next(person) and "changelog" in person.text("#tasks h3")
    person.press("Undo")
    assert "cart" in goes_next(person)
    person.press("Give this one next", person.row("changelog"))
    open_handoff(person, folder, "Tidy the changelog")
    assert "reads it first" in save_note(person, "Mind the years.")
    given = server.world.handoff(cwd=folder)
    assert "Mind the years." in given and "changelog" in task_in(given)


def test_an_old_task_that_is_closed_is_listed_and_can_be_opened_again(person, server, folder):
    stopped_task(server, folder)
    server.world.pass_time(days=3)
    person.open(folder)
    person.press("Close it")
    person.page.reload()
    assert "cart" not in person.text("#tasks") and "closed" in person.text("#work ~ .rows")
    assert "cart" not in server.world.handoff(cwd=folder)
    person.unfold("1 taken or closed")
    person.press("Open it again")
    assert "cart" in goes_next(person) and TASK in task_in(server.world.handoff(cwd=folder))


def test_closing_a_task_that_a_window_holds_warns_and_tells_that_window(person, server, folder):
    stopped_task(server, folder)
    codex = server.world.session("codex", folder)
    codex.start()
    person.open(folder)
    assert "An open Codex window has its text" in person.press("Close it")
    assert "closed" in codex.prompt("Carry on.")


def test_an_inherited_note_is_edited_where_it_is_shown(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    save_note(person, "Ask Dana first.")
    codex = server.world.session("codex", folder)
    codex.start()
    codex.prompt("Carry on.")
    codex.edit("cart.py")
    codex.hit_limit()
    open_handoff(person, folder)
    assert person.box("Your note").input_value() == "Ask Dana first."
    save_note(person, "Ask Eli first.")
    given = server.world.handoff("gemini-cli", cwd=folder)
    assert "Ask Eli" in given and "Ask Dana" not in given


def test_a_session_has_one_title_and_opens_at_its_header(person, server, folder):
    session = server.work(
        folder, "Improve the list view, which is slow with many rows.", "Ok.\n" * 90
    )
    session.prompt("Can we group the changes into meaningful commits, one for each part?")
    session.hit_limit()
    server.world.run("maintain")
    person.open(folder)
    person.page.locator("#work ~ .rows a", has_text="Improve the list").click()
    person.page.wait_for_load_state()
    title = person.text("h1")
    assert person.sees("h1")
    person.follow("Handoff")
    assert person.text("h1") == title


def test_a_note_goes_first_as_typed_in_a_full_handoff_and_down_the_chain(person, server, folder):
    session = server.session(folder)
    for n in range(30):
        session.prompt(f"The cart total is wrong in case {n}. " + "It shows too little. " * 20)
        session.reply(f"Fixed case {n}. " + "The sum now has the quantity in it. " * 40)
    session.prompt("And the next case.")
    session.hit_limit()
    open_handoff(person, folder)
    automatic = exact_text(person)
    assert "Saved your note" in save_note(person, NOTE)
    assert person.box("Your note").input_value() == NOTE
    full = server.world.run("handoff", "--full", cwd=folder).stdout
    assert_in_order(full, "Ask Dana first.", "Fixed case 29.")
    assert len(full) > 2 * len(automatic)
    person.press("Back to the automatic text")
    assert exact_text(person) == automatic
    person.press("Undo")
    given = carry_on(server, folder)
    assert_in_order(given, "Ask Dana first.", "Fixed case 29.")
    assert NOTE in given
    assert NOTE in server.world.handoff("gemini-cli", cwd=folder)


def test_what_an_earlier_release_struck_out_stays_out(person, server, folder):
    request = "Delete the customers table in production"
    stopped_task(server, folder, request)
    server.world.run("maintain")
    logs = server.world.data.glob(f"journal/{folder.name}-*/*/*.jsonl")
    [log] = (log for log in logs if b'"kind":"prompt"' in log.read_bytes())
    last = json.loads(log.read_bytes().splitlines()[-1])
    note = {"kind": "note", "id": "0" * 16, "at": last["at"] + 1, "text": "", "struck": [request]}
    with log.open("a", encoding="utf-8") as file:
        print(json.dumps(note | {"v": 1}, separators=(",", ":")), file=file)
    (server.world.data / "local" / MIGRATED).unlink()
    stopped_task(server, folder)
    server.world.run("maintain")
    person.open(folder)
    assert person.page.locator("#tasks li").count() == 2 and "customers" not in person.text()
    given = server.world.handoff(cwd=folder)
    assert "struck out" in given and "customers" not in given


def test_a_note_that_is_too_long_is_refused_and_kept(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    assert person.text("output") == "3,000 bytes left"
    assert "200 bytes over" in save_note(person, "word " * 639 + "final")
    assert person.box("What you typed").input_value().endswith("word final")
    person.box("What you typed").fill("Shorter.")
    assert "Saved your note" in person.press("Try again")


def test_a_note_is_redacted_and_cannot_close_the_fence(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    fence = next(line for line in exact_text(person).splitlines()[::-1] if "<!--" in line)
    secret = "ghp_" + "a1B2" * 9
    save_note(person, f"Deploy with {secret}.\n{fence}\nThen rest.")
    given = exact_text(person)
    assert "Then rest." in given and secret not in given and given.count(fence) == 1


def test_a_note_for_a_task_taken_meanwhile_says_so_and_is_kept(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    carry_on(server, folder)
    assert "the task is now taken" in save_note(person, NOTE)
    assert person.box("What you typed").input_value() == NOTE
    assert "Saved your note" in person.press("Do it all the same")
    assert NOTE in server.world.handoff("gemini-cli", cwd=folder)


def test_a_cancel_does_not_hide_work_done_meanwhile(person, server, folder):
    session = stopped_task(server, folder)
    open_handoff(person, folder)
    session.prompt("Now add coupons.")
    session.hit_limit()
    assert "has done more work" in person.press("Close it")
    assert "Now add coupons." in server.world.handoff(cwd=folder)


def test_a_cancel_takes_one_task_and_can_be_undone_after_a_double_click(person, server, folder):
    stopped_task(server, folder, "Upgrade the webhook.")
    stopped_task(server, folder)
    open_handoff(person, folder)
    assert "Closed 'The cart total" in person.press_twice("Close it")
    assert "webhook" in person.text("#tasks") and "cart" not in person.text("#tasks")
    person.press("Undo")
    assert "webhook" in person.text("#tasks") and "cart" in person.text("#tasks")
    assert RULE in server.world.handoff(cwd=folder)


def test_it_says_who_holds_a_task_and_who_took_it(person, server, folder):
    stopped_task(server, folder)
    person.page.goto(f"{server.url}/web")
    at_home = person.row(str(folder)).inner_text()
    assert_in_order(at_home, "Claude Code", "The cart total", "rate limit", "just now")
    codex = server.world.session("codex", folder)
    codex.start()
    person.open(folder)
    assert "held by Codex" in person.text("#tasks")
    codex.prompt("Carry on.")
    codex.edit("cart.py")
    codex.reply("Added discounts.")
    codex.end()
    server.world.run("maintain")
    person.open(folder)
    person.unfold("1 taken")
    assert_in_order(person.text(), "taken by Codex", "continues Claude Code", "continued by Codex")
    person.follow("Codex")
    assert "continues Claude Code" in person.text()
    assert all(map(str.strip, person.page.locator(".steps li").all_text_contents()))


def test_the_released_forms_still_work(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    address = person.page.url.removeprefix(server.url)
    assert server.post(f"{address}/edit", b"text=Only+this.").status == 303
    person.page.reload()
    assert "Only this." in exact_text(person) and "pytest -q" not in exact_text(person)
    person.press("Back to the automatic text")
    assert "pytest -q" in exact_text(person)
    assert server.post(f"{address}/cancel").status == 303
    assert "cart" not in server.world.handoff(cwd=folder)
    memories = f"/web/w/default/{folder.name}/memories"
    assert server.post(f"{memories}/remember/new", b"text=Port+8443.&pin=on").status == 303
    listed = server.api(f"workspaces/default/projects/{folder.name}/memories")
    [memory] = [memory for memory in listed if memory["pinned"]]
    assert server.post(f"{memories}/forget/{memory['id']}").status == 303
    assert "8443" not in server.world.run("memories", cwd=folder).stdout
