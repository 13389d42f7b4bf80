"""From what a person does to a task on the web page to what a real CLI's model receives."""

import sys
from urllib.parse import urlencode

import pytest

from tests.support.clients import TASK, Machine, desk_of, turn
from tests.support.harness import assert_in_order
from tests.support.serving import Server
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave_at_limit, listed

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

NOTE = "Dana says: round each line, not the total."
ACCOUNT = "Only the callback route is left. Leave the session store alone."


def test_a_chosen_an_edited_and_a_closed_task_reach_the_model_as_the_page_left_them(tmp_path):
    machine = Machine(tmp_path.resolve()).install()
    machine.use_unpacked()
    for title, file in ((TASK, "cart.py"), (OAUTH, "oauth.py"), (COUPONS, "coupons.py")):
        leave_at_limit(machine, title, agent="gemini-cli", edited=file)
    cart = TASK[:20]
    with Server(machine) as server:
        changes = [(cart, "note", NOTE), (OAUTH, "edit", ACCOUNT), (COUPONS, "cancel", "")]
        for title, action, text in (*changes, (cart, "use", "")):
            route = f"/web/w/default/shop/handoff/{listed(machine, title)['id']}/{action}"
            response = server.post(route, urlencode({"text": text}))
            assert response.status == 303, response.text

    with desk_of(machine) as desk:
        first = turn(desk, desk.open("claude-code"), "continue", "On it.")
        second = turn(desk, desk.open("codex"), "continue the OAuth migration", "On it.")

    assert_in_order(first, "pending handoff", NOTE, f"> {TASK}")  # though it is the oldest
    assert ACCOUNT not in first
    assert ACCOUNT in second and "oauth.py" not in second and NOTE not in second
    assert "coupons" not in first + second
    fates = [fate_of(machine, title) for title in (cart, OAUTH, COUPONS)]
    assert fates == ["taken", "taken", "cancelled"]
