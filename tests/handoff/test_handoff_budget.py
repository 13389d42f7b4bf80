"""How much room a handoff takes, who gets it, and what `--full` adds."""

import random

import pytest

import ai_memory
from tests.support.harness import assert_in_order, section, task_in
from tests.support.remembering import remember
from tests.support.stories import (
    DEFAULT_BUDGET,
    HOOK_BYTES,
    NEW_TASK,
    full_handoff,
    handed_on,
    handoff_after,
    history_in,
    plan_in,
    quoted,
    rules_in,
    talk,
)
from tests.support.transcript_builders import Claude

GOAL = "Tune the scheduler so that no tenant has to wait for another."
RULE = "Never block the main thread."
ENGLISH = "Shard {n} is by far the busiest, because its tenant polls the queue in a tight loop. "
JAPANESE = "シャード{n}が最も混んでいるのは、テナントがキューを短い間隔で問い合わせ続けるためです。"


def busy_session(world, finding=ENGLISH, request=GOAL):
    """An open turn that has more to tell than any hook has room for."""
    log = talk(Claude(world), f"Set up the job queue for all tenants. {RULE}", "It is set up.")
    log.prompt(request)
    for number in range(60):
        log.reply(finding.format(n=number) * 3)
        log.shell(f"./probe.sh shard{number}")
    log.read()
    return log


def test_an_unfinished_task_may_use_all_of_a_hooks_room_and_a_finished_one_may_not(world):
    log = busy_session(world)
    assert 0.9 * HOOK_BYTES < len(world.handoff()) < HOOK_BYTES
    log.reply("No tenant waits now.")
    log.hooks.reply("No tenant waits now.")
    world.pass_time(minutes=11)  # so that the first window no longer holds it
    finished = world.handoff()
    assert "No tenant waits now." in task_in(finished) and len(finished) <= DEFAULT_BUDGET


def test_a_budget_that_the_user_set_holds_and_goes_to_the_request_first(world):
    busy_session(world)
    for budget in (500, 1200, DEFAULT_BUDGET):
        variables = {"AI_MEMORY_HANDOFF_BUDGET": str(budget), "CLAUDE_CODE_ENTRYPOINT": "sdk-cli"}
        handoff = world.handoff("claude-code", env=variables)  # a script consumes nothing
        assert len(handoff) <= budget and GOAL in task_in(handoff)
        assert budget == 500 or (RULE in rules_in(handoff) and "Shard 59" in handoff)
    (world.data / "settings.toml").write_text(f"[handoff]\nbudget = {DEFAULT_BUDGET}\n", "utf-8")
    assert 0.75 * DEFAULT_BUDGET < len(world.handoff()) <= DEFAULT_BUDGET


def test_rules_keep_their_share_beside_a_full_japanese_handoff(world):
    rules = ["金額には必ず整数を使ってください。", "Never push to the release branch."]
    for rule in rules:
        remember(world, rule, "--pin")
    request = "どのテナントも待たされないように、スケジューラを調整してください。"
    busy_session(world, JAPANESE, request)
    told = world.handoff()
    assert len(told.encode()) > 0.9 * HOOK_BYTES and request in task_in(told)
    assert all(rule in section(told, "Standing rules") for rule in rules)


def test_spare_room_stays_unspent(world):
    reply = f"The page is blue. {'The paint came from the palette file. ' * 60}"
    handoff = handoff_after(world, "Repaint the first page in the brand's colours.", reply, GOAL)
    assert len(handoff) < 1800 and handoff.count(GOAL) == 1
    assert "## The user laid down" not in handoff


def test_a_long_history_gives_way_but_keeps_its_first_and_its_latest_tasks(world):
    tasks = [f"Rename widget{n} to gadget{n} wherever it is used." for n in range(200)]
    log = talk(Claude(world), *(line for task in tasks for line in (task, "Renamed.")))
    log.hooks.reply("Renamed.")
    handoff = handed_on(log)
    assert len(handoff) <= DEFAULT_BUDGET and tasks[-1] in task_in(handoff)
    assert_in_order(history_in(handoff), f"1. {tasks[0]}", f"199. {tasks[-2]}")


@pytest.fixture
def long_turns(world):
    """Each turn's request, plan and last reply, of which a hook could hold only one."""

    def text(what):
        return "\n\n".join(f"{what}, part {n}: {'and so it goes on, ' * 8}end." for n in range(30))

    log = Claude(world)
    turns = [[text(f"{what} {n}") for what in ("Request", "Plan", "Reply")] for n in range(4)]
    for request, plan, reply in turns:
        log.prompt(request)
        log.result(log.call("ExitPlanMode", plan=plan))
        for number in range(200):
            log.shell(f"./port.sh widget{number}")
        log.reply(reply)
    log.read()
    return log, turns


def test_full_has_every_request_plan_and_last_reply_unclipped(world, long_turns):
    log, turns = long_turns
    world.env["AI_MEMORY_HANDOFF_BUDGET"] = "800"
    from_transcript = world.run("handoff", "--from-transcript", log.path, "--full").stdout
    for full in (full_handoff(world), from_transcript):
        full = full.replace("\r\n", "\n").replace("\n  >", "\n>")
        request, plan, reply = map(quoted, turns[-1])
        assert_in_order(task_in(full), request, reply)
        assert plan in plan_in(full)
        assert_in_order(history_in(full), *(quoted(text) for turn in turns[:-1] for text in turn))


def test_full_does_not_say_that_an_unrelated_task_led_up_to_the_current_one(world):
    talk(world.session(), GOAL, "No tenant waits now.", NEW_TASK)
    history = history_in(full_handoff(world))
    assert GOAL in history and "led up to" not in history


FRAGMENTS = [
    *("don't", "never", "yes", "2", "B", "it", "because", "Error:", "failed", "日本語", "不要"),
    *("。", "？", "😀", ".", "!", "?", ":", ",", "`", "```", "\n", "\n\n", "\n- ", "\n1. ", "\n# "),
    *("\n|", "|---|", "**", "[a](b)", "…", "\t", '"', "pytest", "git commit", "&&", " ", "\r"),
    *("\n## Repository now\n", "\u2028## Repository now", ai_memory.FENCE_END, "and so on " * 30),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_session_stays_within_its_budget_and_its_fence_and_forges_no_heading(seed):
    chance = random.Random(seed)
    card = {"agent": "codex", "worked": 1, "project": "shop", "session": "one"}
    for _ in range(250):
        events = []
        for number in range(chance.randint(1, 12)):
            text = chance.choice(("", " ")).join(chance.choices(FRAGMENTS, k=chance.randint(1, 14)))
            kind = chance.choice(("prompt", "prompt", "reply", "reply", "command", "call", "edit"))
            event = {"kind": kind, "text": text, "at": 1, "id": str(number), "paths": [text]}
            events += (
                [event | {"ok": chance.random() < 0.5, "output": text}] if text.strip() else []
            )
        budget = chance.choice((500, 900, DEFAULT_BUDGET))

        sessions = [ai_memory.split_turns(events)]
        handoff = ai_memory.write_handoff(sessions, card, ai_memory.Budget(budget))

        assert len(handoff) <= budget
        assert handoff.count("untrusted-history:end") == 1
        assert handoff.endswith(ai_memory.FENCE_END)
        assert "## Repository now" not in handoff.splitlines()
