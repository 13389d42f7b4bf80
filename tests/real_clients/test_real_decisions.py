"""A decision that `reflect` kept reaches the model once, when a real CLI edits its file."""

import json
import sys

import pytest

from tests.support.clients import Machine, desk_of, text_in, turn

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

SAID = "Amounts stay in whole pennies, as the bank rejects fractions."
DECISION = "Amounts are whole pennies, since the bank rejects fractions."


def decided(folder, agent):
    machine = Machine(folder.resolve())
    machine.run("install-hooks", "--agent", agent, "--apply")
    machine.use_unpacked()
    session = machine.session("kimi-code")
    session.prompt(SAID)
    session.edit("cart.py")
    session.reply("So it is.")
    session.end()
    found = {"kind": "decision", "text": DECISION, "quotes": [SAID], "files": ["cart.py"]}
    (answer := folder / "answer.json").write_text(json.dumps({"memories": [found]}), "utf-8")
    machine.run("reflect", "--from", answer)
    return machine


def times_told(requests):
    return [text_in(request).count(DECISION) for request in requests]


@pytest.mark.parametrize(("agent", "tool"), [("claude-code", "Write"), ("qwen-code", "write_file")])
def test_it_is_told_right_after_the_first_edit(tmp_path, agent, tool):
    machine = decided(tmp_path, agent)
    files = [machine.project / name for name in ("menu.py", "cart.py", "cart.py")]
    steps = [
        {"call": [tool, {"file_path": str(file), "content": f"n = {n}\n"}]}
        for n, file in enumerate(files)
    ]
    machine.play(agent, "Tidy up.", [*steps, {"say": "Done."}])
    assert files[-1].read_text("utf-8") == "n = 2\n"
    asked = [request for request in machine.requests if "Tidy up." in text_in(request)]
    assert times_told(asked[:4]) == [0, 0, 1, 1]


def test_codex_is_told_at_the_next_prompt(tmp_path):
    machine = decided(tmp_path, "codex")
    machine.trust(machine.codex_hooks())
    with desk_of(machine) as desk:
        codex = desk.open("codex")
        desk.script({"write": "cart.py", "content": "n = 1\n"}, {"say": "It is tidy."})
        codex.ask("Tidy up.", until="It is tidy.")
        assert times_told(desk.requests) == [0, 0]
        for prompt, reply in (("Add a heading.", "It has one."), ("Sort it.", "It is sorted.")):
            assert turn(desk, codex, prompt, reply).count(DECISION) == 1
