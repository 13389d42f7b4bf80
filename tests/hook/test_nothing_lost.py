"""A request is stored whole and once, and unfinished work waits for whoever means to go on."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.harness import task_in
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave, leave_at_limit
from tests.support.transcript_builders import BUILDERS, Claude, Codex

LONG = "\n".join(f"{n}. The report must list column {n} {'and so on ' * 6}too." for n in range(300))
TYPO = "Fix the typo in the footer"


@pytest.mark.parametrize("hooked", [True, False], ids=["hooked", "imported"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_a_long_request_and_a_long_reply_are_stored_whole_and_once(world, builder, hooked):
    log, reply = builder(world), LONG.replace("must list", "lists")
    log.prompt(LONG)
    log.reply(reply)
    if hooked:
        log.hooks.prompt(LONG)
        log.hooks.reply(reply)
    world.run("import", "sessions")
    assert (world.texts("prompt"), world.texts("reply")) == ([LONG], [reply])
    full = world.run("handoff", "--full").stdout
    assert [line for line in (*LONG.split("\n"), *reply.split("\n")) if line not in full] == []


def test_past_the_limit_the_gap_is_marked_and_told_of(world):
    notice = world.session().notice("user-prompt-submit", prompt=f"{LONG * 25}\n{OAUTH}")
    [kept] = world.texts("prompt")
    assert "its middle is not kept" in notice
    assert kept.startswith(LONG) and kept.endswith(OAUTH) and "\n[… " in kept


def test_a_prompt_that_came_with_a_large_image_is_imported(world):
    data = "iVBORw0K" * 900_000
    source = {"type": "base64", "media_type": "image/png", "data": data}
    Claude(world).prompt([{"type": "image", "source": source}, {"type": "text", "text": OAUTH}])
    image = {"type": "image", "image_url": f"data:image/png;base64,{data}"}
    Codex(world).item("UserMessage", content=[image, {"type": "text", "text": COUPONS}])
    world.run("import", "sessions")
    assert {entry["title"] for entry in world.json("sessions")} == {OAUTH, COUPONS}


def test_two_transcripts_of_one_name_stay_in_their_own_projects(world):
    first, second = Claude(world), Claude(world, depot := world.repository("depot"))
    second.id, second.path = first.id, first.path.parent.with_name("depot") / first.path.name
    second.path.parent.mkdir()
    first.prompt(OAUTH)
    second.prompt(COUPONS)
    for _ in range(2):
        world.run("import", "sessions")
        assert sorted(world.texts("prompt")) == [COUPONS, OAUTH]
    for folder, title in ((world.project, OAUTH), (depot, COUPONS)):
        assert [entry["title"] for entry in world.json("sessions", cwd=folder)] == [title]


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_prompt_hook_that_was_killed_after_it_appended_stores_its_prompt_once(world, builder):
    log = builder(world)
    log.hooks.start()
    log.hooks.prompt(OAUTH)
    log.prompt(OAUTH)
    files = (*world.data.glob("local/sessions/*"), *world.data.glob("journal/**/ledger.jsonl"))
    unsaved = {path: path.read_bytes() for path in files}
    log.hooks.prompt(COUPONS)
    for path, data in unsaved.items():
        path.write_bytes(data)
    log.prompt(COUPONS)
    log.hooks.end()
    assert len(unsaved) >= 2 and world.texts("prompt") == [OAUTH, COUPONS]


@pytest.mark.parametrize("cut_off", ["limit", "failure", "closed"])
def test_continue_takes_the_task_that_was_cut_off_before_a_later_finished_one(world, cut_off):
    if cut_off == "limit":
        leave_at_limit(world, COUPONS)
    else:
        (session := world.session()).prompt(COUPONS)
        session.edit("coupons.py")
        if cut_off == "failure":
            session.send("stop-failure", error="server_error", last_assistant_message="API Error")
        session.end()
    leave(world, TYPO, "Fixed.")
    heir = world.session("gemini-cli")
    assert COUPONS in task_in(heir.start() + heir.prompt("continue"))
    assert (fate_of(world, COUPONS), fate_of(world, TYPO)) == ("taken", "finished")


def test_the_later_task_is_the_newer_though_the_clock_was_set_back(world):
    leave(world, TYPO, "Fixed.")
    world.pass_time(hours=-2)
    leave(world, COUPONS)
    assert COUPONS in task_in(world.handoff())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how an agent was started")
@pytest.mark.parametrize(
    ("agent", "line", "is_piped", "fate"),
    [
        ("copilot-cli", "copilot -s", True, "pending"),
        ("gemini-cli", "gemini", True, "pending"),
        ("gemini-cli", "gemini --acp", True, "taken"),
        ("gemini-cli", "gemini continue", False, "taken"),
        ("qwen-code", "qwen continue", False, "pending"),
        ("qwen-code", "qwen --yolo continue", False, "pending"),
        ("qwen-code", "qwen -i continue", False, "taken"),
        ("qwen-code", "qwen --model big", False, "taken"),
    ],
)
def test_a_scripted_run_takes_no_task_even_without_a_flag(world, agent, line, is_piped, fate):
    leave(world, OAUTH)
    payload = {"session_id": "one", "source": "startup", "prompt": "continue"}
    payload |= {"submitted_prompt": "continue", "cwd": str(world.project)}
    hook = f"echo '{json.dumps(payload)}' | {world.program} hook --agent {agent} --event"
    program, *words = line.split()
    # A shell plays the agent. It is named `node`, since the agent is then known by its script.
    (world.folder / program).write_text(f"{hook} session-start\n{hook} user-prompt-submit\n")
    keyboard, terminal = os.openpty()
    stdin = subprocess.DEVNULL if is_piped else terminal
    argv = ["node", world.folder / program, *words]
    subprocess.run(argv, executable="/bin/sh", stdin=stdin, env=world.env, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert fate_of(world, OAUTH) == fate
