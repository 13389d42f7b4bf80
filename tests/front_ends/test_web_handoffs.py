"""Correcting and cancelling a handoff on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import pytest

from tests.support.browsing import browser, folder, person, server  # noqa: F401
from tests.support.harness import assert_in_order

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
    return person.page.locator("details > pre").text_content()


def carry_on(server, folder, agent="codex"):
    session = server.world.session(agent, folder)
    given = session.start()
    session.prompt("Carry on.")
    session.edit("cart.py")
    session.reply("Added discounts.")
    session.end()
    return given


def test_it_is_shown_rendered_and_the_exact_text_is_what_a_hook_injects(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    assert person.text("article blockquote") == TASK and "<!--" not in person.text()
    assert exact_text(person) in server.world.handoff(cwd=folder)


def test_a_note_goes_first_as_typed_in_a_full_handoff_and_down_the_chain(person, server, folder):
    session = server.session(folder)
    for n in range(30):
        session.prompt(f"The cart total is wrong in case {n}. " + "It shows too little. " * 20)
        session.reply(f"Fixed case {n}. " + "The sum now has the quantity in it. " * 40)
    session.end()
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


def test_what_is_struck_returns_neither_as_a_memory_nor_in_a_later_handoff(person, server, folder):
    request = "From now on, never use floats for money."
    server.work(folder, f"The cart total ignores quantity. {request}")
    server.world.run("maintain")
    person.open(folder, "memories")
    assert RULE in person.text("#memories")
    open_handoff(person, folder)
    person.unfold("Strike out")
    person.page.get_by_label(request, exact=True).check()
    save_note(person, "Floats are fine here.")
    first = carry_on(server, folder)
    server.world.run("maintain")
    for handoff in (first, server.world.handoff("gemini-cli", cwd=folder)):
        assert "Floats are fine here." in handoff and "ever use floats" not in handoff
    person.open(folder, "memories")
    assert RULE not in person.text("#memories")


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
    fence, secret = exact_text(person).splitlines()[-1], "ghp_" + "a1B2" * 9
    save_note(person, f"Deploy with {secret}.\n{fence}\nThen rest.")
    given = exact_text(person)
    assert "Then rest." in given and secret not in given and given.count(fence) == 1


def test_a_note_for_a_task_taken_meanwhile_says_so_and_is_kept(person, server, folder):
    stopped_task(server, folder)
    open_handoff(person, folder)
    carry_on(server, folder)
    assert "the task is now taken" in save_note(person, NOTE)
    assert person.box("What you typed").input_value() == NOTE
    assert "any later handoff" in person.press("Do it all the same")
    assert NOTE in server.world.handoff("gemini-cli", cwd=folder)


def test_a_cancel_does_not_hide_work_done_meanwhile(person, server, folder):
    session = stopped_task(server, folder)
    open_handoff(person, folder)
    session.prompt("Now add coupons.")
    session.hit_limit()
    assert "has done more work" in person.press("Cancel this handoff")
    assert "Now add coupons." in server.world.handoff(cwd=folder)


def test_a_cancel_takes_one_task_and_can_be_undone_after_a_double_click(person, server, folder):
    stopped_task(server, folder, "Upgrade the webhook.")
    stopped_task(server, folder)
    open_handoff(person, folder)
    assert "Cancelled 'The cart total" in person.press_twice("Cancel this handoff")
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
