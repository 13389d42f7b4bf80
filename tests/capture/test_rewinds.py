"""A turn that the user took back is gone, but for what it did to files, in every agent."""

import json
import uuid

import pytest

from tests.support.harness import assert_in_order, section, task_in
from tests.support.stories import (
    full_handoff,
    handed_on,
    page_of_session,
    rules_learned,
    story_in,
    talk,
)
from tests.support.transcript_builders import Claude, Codex, Gemini

KEPT_RULE = "Never use floats for money."
FIRST = f"Fix the rounding of the cart total. {KEPT_RULE}"
DEAD = "Rewrite the whole cart in Rust. From now on, never use Python for new code."
NEXT = "Add a test for the rounding of refunds instead."
DEAD_REPLY = "The crate is called zebracorn."


def turn(session, prompt, reply, file=""):
    session.prompt(prompt)
    if file:
        session.edit(file)
    session.reply(reply)


def first_two_turns(session):
    """Through hooks. The dead turn's rule has been learned by the time that it is taken back."""
    turn(session, FIRST, "Fixed.")
    turn(session, DEAD, DEAD_REPLY, "main.rs")
    assert len(rules_learned(session.world)) == 2


def append(path, **record):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(json.dumps(record).encode() + b"\n")


def claude_code(world):
    log = Claude(world)
    log.prompt(FIRST, parentUuid=None)
    log.reply("Fixed.")
    log.line("system", subtype="turn_duration", uuid="end-of-1")
    log.prompt(DEAD, parentUuid="end-of-1")
    log.result(log.call("Write", file_path="main.rs"))
    log.reply(DEAD_REPLY)
    log.read()
    assert len(rules_learned(world)) == 2
    log.hooks.prompt(NEXT)
    log.prompt(NEXT, parentUuid="end-of-1")
    log.read()


def codex_turns(world):
    log = talk(Codex(world), FIRST, "Fixed.")
    dead_from = log.ordinal
    log.prompt(DEAD)
    log.item("FileChange", status="completed", changes={"main.rs": {}})
    log.reply(DEAD_REPLY)
    return log, {"thread_id": log.id, "end_ordinal_exclusive": dead_from}


def codex_in_one_file(world):
    log, _ = codex_turns(world)
    log.event("thread_rolled_back", num_turns=1)
    talk(log, NEXT).read()


def go_on_in_a_new_file(log, base):
    log.path = log.path.with_name(f"rollout-2026-01-02T03-09-05-{log.id}_{uuid.uuid4()}.jsonl")
    log.hooks.fields["transcript_path"] = str(log.path)
    log.ordinal = base["end_ordinal_exclusive"]
    log.line("session_meta", id=log.id, cwd=log.cwd, source="cli", history_base=base)
    log.prompt(NEXT)


def codex_in_a_new_file(world):
    log, base = codex_turns(world)
    log.read()
    go_on_in_a_new_file(log, base)
    log.hooks.prompt(NEXT)
    log.read()


def codex_imported(world):
    go_on_in_a_new_file(*codex_turns(world))
    world.run("import", "sessions")


def gemini_cli(world):
    log = talk(Gemini(world), FIRST, "Fixed.")
    dead = log.message("user", [{"text": DEAD}])
    call = {"id": "c1", "name": "write_file", "args": {"file_path": "main.rs"}, "status": "success"}
    log.message("gemini", DEAD_REPLY, toolCalls=[call])
    log.read()
    log.write({"$rewindTo": dead})
    log.hooks.prompt(NEXT)
    talk(log, NEXT).read()


def kimi_code(world):
    session = world.session("kimi-code", session_id="one")
    wire = world.home / ".kimi-code/sessions/wd_shop/one/agents/main/wire.jsonl"
    append(wire, type="metadata")
    first_two_turns(session)
    append(wire, type="context.undo", count=1, time=max(e["at"] for e in world.events("stop")) + 1)
    turn(session, NEXT, "Added.")


def qwen_code(world):
    log = Claude(world)  # for its file and its stamps
    session = world.session("qwen-code", transcript_path=str(log.path))

    def turn_in_both(prompt, parent, *rest):
        log.line("user", parentUuid=parent, message={"role": "user", "parts": [{"text": prompt}]})
        session.fields["submitted_prompt"] = prompt
        turn(session, prompt, *rest)

    turn_in_both(FIRST, None, "Fixed.")
    turn_in_both(DEAD, "end-of-1", DEAD_REPLY, "main.rs")
    log.line("system", subtype="rewind", parentUuid="end-of-1")
    turn_in_both(NEXT, "the-rewind", "Added.")


def open_code(world):
    session = world.session("open-code")
    first_two_turns(session)
    session.send("Rewind")
    session.prompt(NEXT)


@pytest.mark.parametrize(
    "play",
    [
        *(claude_code, codex_in_one_file, codex_in_a_new_file, codex_imported),
        *(gemini_cli, kimi_code, qwen_code, open_code),
    ],
)
def test_a_rewound_turn_is_neither_handed_on_nor_learned_from(world, play):
    play(world)
    handoff = full_handoff(world)
    assert FIRST in handoff and NEXT in task_in(handoff)
    assert "main.rs" in section(handoff, "Repository")
    for text in (handoff, page_of_session(world)):
        assert not any(word in text for word in ("Rust", "Python", "zebracorn"))
    assert rules_learned(world) == [KEPT_RULE]


def test_a_rewind_to_the_first_prompt_renames_the_session(world):
    log = Claude(world)
    log.prompt(DEAD, parentUuid=None)
    log.reply(DEAD_REPLY)
    log.prompt(FIRST, parentUuid=None)
    assert "Rust" not in handed_on(log)
    assert [entry["title"] for entry in world.json("handoff", "--list")] == [FIRST]


def test_a_rewind_over_several_turns_takes_them_all_even_if_they_read_the_same(world):
    log = Claude(world)
    for number, prompt in enumerate((FIRST, "go on", "go on", DEAD, "go on")):
        log.prompt(prompt, parentUuid=f"end-of-{number}")
        log.reply(f"Reply {number}.")
    log.prompt(NEXT, parentUuid="end-of-2")
    handoff = handed_on(log)
    assert [f"Reply {number}." in handoff for number in range(5)] == [True, True, *[False] * 3]


def test_parallel_calls_and_the_clients_commands_branch_without_being_rewinds(world):
    log = Claude(world)
    log.prompt(FIRST, parentUuid=None)
    for command in ("./a.sh", "./b.sh"):
        result = {"type": "tool_result", "tool_use_id": log.call("Bash", command=command)}
        log.prompt([result], parentUuid="the-calls")
    log.reply("Fixed.")
    log.prompt(NEXT, parentUuid="end-of-1")
    log.prompt("<command-name>/exit</command-name>", parentUuid="end-of-1")
    log.prompt("Caveat: a note.", parentUuid="end-of-1", isMeta=True)
    handoff = handed_on(log)
    assert FIRST in handoff and NEXT in task_in(handoff)


def test_a_fork_of_codexs_is_no_rewind_and_knows_its_parents_task(world):
    parent = talk(Codex(world), FIRST, "Shall I round refunds too?")
    parent.read()
    base = {"thread_id": parent.id, "end_ordinal_exclusive": parent.ordinal}
    fork = Codex(world, history_base=base, forked_from_id=parent.id)
    assert_in_order(story_in(handed_on(talk(fork, "yes"))), FIRST, "refunds too?", "> yes")
