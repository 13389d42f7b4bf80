"""From a note and a cancel on the web page to what a real CLI's model then receives."""

from tests.real_clients.test_real_clients import TASK, Machine, pytestmark, text_in  # noqa: F401
from tests.support.browsing import Person, chromium
from tests.support.harness import PROGRAM, assert_in_order
from tests.support.serving import Server

NOTE = "Dana says: round each line, not the total."


def test_the_model_gets_the_note_and_neither_the_struck_rule_nor_the_cancelled_task(tmp_path):
    machine = Machine(tmp_path.resolve()).install()
    machine.program = next(machine.data.glob(f"runtime/*/{PROGRAM}"))
    for prompt in (TASK, "Upgrade the payment webhook."):
        session = machine.session("codex")
        session.prompt(prompt)
        session.hit_limit()
    with chromium() as browser, Server(machine) as server, Person(browser, server) as person:
        person.follow("Upgrade the payment webhook")
        person.press("Cancel this handoff")
        person.follow("The cart total")
        person.box("Your note").fill(NOTE)
        person.unfold("Strike out")
        person.page.get_by_label("Never use floats for money.", exact=True).check()
        person.press("Save")
    [handoff] = machine.play("claude-code")
    assert_in_order(handoff, NOTE, "The cart total ignores quantity.")
    received = text_in(machine.requests)
    assert "payment webhook" not in received and "Never use floats" not in received
