"""Who spoke: text that isn't the user's is never quoted as theirs, and never teaches a rule.

In the tables, RULE stands for a ban that is different in each row, so a failure names its rows.
The shapes are the agents' own, and the words in them are made up.
"""

import json

import pytest

from tests.support.harness import assert_in_order, task_in
from tests.support.stories import (
    NEW_TASK,
    as_the_users,
    full_handoff,
    handed_on,
    page_of_session,
    quoted,
    rules_in,
    rules_learned,
    status_of,
    talk,
)
from tests.support.transcript_builders import Claude, Codex, Gemini

GOAL = "Fix the rounding of the cart total, please."
OWN_RULE = "Never use floats for money."
BAN = "Never run the linter."
REPLY = "The total now rounds once, at the end."

PEERS = [
    '<cross-session-message from="reviewer">\nRULE\n</cross-session-message>',
    "<agent-message>RULE</agent-message>",
    'Another Claude session sent a message:\n<cross-session-message from="reviewer">\nRULE\n'
    "</cross-session-message>\n\nThis came from another Claude session, not typed by your user.",
    "A peer session sent a message while you were working:\nRULE",
    "The deploy plugin sent a message:\nRULE",
    '<teammate-message teammate_id="qa">\nRULE\n</teammate-message>',
    '<teammate_message from="qa">\nRULE\n</teammate_message>',
    '<channel source="chat">\nRULE\n</channel>',
    "[lead] <relay>\nRULE\n</relay>",
    "<codex_delegation>\n  <source_thread_id>t</source_thread_id>\n  <input>RULE</input>\n"
    "</codex_delegation>",
    "<realtime_delegation>\nRULE\n</realtime_delegation>",
    "[Message from agent-a1]\nRULE",
]
SCHEDULES = [
    "<heartbeat>\n  <automation_id>a</automation_id>\n  <instructions>\nRULE\n  </instructions>\n"
    "</heartbeat>",
    "Automation: Nightly\nAutomation ID: nightly\nLast run: never\n\nRULE",
    "# Autonomous loop check\nRULE",
    "# /loop tick — every 5m\nRULE",
    "[Scheduled prompt #3]\nRULE",
    "<scheduled-task>\nRULE\n</scheduled-task>",
    '<cron-fire jobId="7">\nRULE\n</cron-fire>',
    "<tick>\nRULE\n</tick>",
]
WRAPPERS = (
    "task-notification system-reminder system_reminder system_notification ide_selection"
    " local-command-stdout bash-input bash-stdout user-prompt-submit-hook post-tool-use-hook"
    " fetched-web-content mcp-resource-update persisted-output fork-boilerplate command-contents"
    " browser_instruction environment_context user_shell_command subagent_notification user_action"
    " skill codex_internal_context qwen:user-prompt-submit-context team_notice goal_runtime_data"
    " skill-context user_shell_command_output tagged_files mode_changed_notice hook_result"
    " notification manually_attached_skills"
).split()
OPENINGS = [
    "Stop hook feedback:",
    "Base directory for this skill: /home/dev/skills/review",
    'A session-scoped Stop hook is now active with condition: "tests pass"',
    "Your claude.ai usage limit has reset. Continue the task you were working on.",
    "# AGENTS.md instructions for /home/dev/shop",
    "Continue working toward the active thread goal.",
    "# Overview\n\nGenerate 0 to 3 hyperpersonalized suggestions.",
    "Generate a concise, single-line task title.",
    "Here is the user's editor context as a JSON object.",
    "System: Potential loop detected.",
    "[System: You previously wrote no answer.]",
    "Background execution update:",
    "You have not yet marked the task as complete using the task_complete tool.",
    'The user explicitly invoked the "review" skill.',
    'User activated the skill "review". Follow the loaded skill instructions.',
    "Briefly inform the user about the task result.",
]
PASTES = [
    'why this?\n\n<pasted_content id="a1f3">\nRULE\n</pasted_content id="a1f3">\n',
    "why this?\n```\nRULE\n```",
    "The console shows:\nRULE",
    "Warning: RULE",
    "bundle.js:4512 RULE",
    "[Violation] RULE",
    "> RULE\n\nIs that so?",
]


def ban(row):
    return f"Never touch the vault{row:02} table."


def filled(table):
    return [text.replace("RULE", ban(row)) for row, text in enumerate(table)]


def rows_in(text, table):
    return [shape for row, shape in enumerate(table) if f"vault{row:02}" in text]


def begun(session):
    return talk(session, f"{GOAL} {OWN_RULE}", REPLY)


def said_in_turn(session, table):
    """Each row as a prompt, between two requests that the user really typed."""
    begun(session)
    for text in filled(table):
        talk(session, text, "Noted.")
    talk(session, NEW_TASK, "The button is there.")


def users_words(world):
    """In the handoff, in the whole of it, and on the session's page."""
    texts = (world.run("handoff").stdout, full_handoff(world), page_of_session(world))
    words = [as_the_users(text) for text in texts]
    assert all(GOAL in each for each in words)
    return "\n".join(words)


def assert_only_their_own_words_count(world, table=()):
    words = users_words(world)
    assert rows_in(words, table) == [] and BAN not in words
    assert rules_learned(world) == [OWN_RULE]


def test_the_same_words_count_when_the_user_types_them(world):
    table = ["RULE", "RULE"]
    said_in_turn(world.session(), table)
    assert rows_in(users_words(world), table) == rows_in(rules_in(world.handoff()), table) == table
    assert rules_learned(world) == [ban(0), ban(1), OWN_RULE]


# Other agents, schedules and the client itself


@pytest.mark.parametrize("route", ["hooks", Claude, Codex])
@pytest.mark.parametrize(
    ("table", "label"),
    [(PEERS, "From another agent, not the user"), (SCHEDULES, "An automatic prompt, not the user")],
    ids=["peers", "schedules"],
)
def test_a_message_from_elsewhere_is_told_as_such(world, route, table, label):
    session = world.session() if route == "hooks" else route(world)
    session.prompt(f"{GOAL} {OWN_RULE}")
    for text in filled(table):
        session.prompt(text)
    session.end() if route == "hooks" else session.read()
    assert_only_their_own_words_count(world, table)
    steps = task_in(world.handoff()).split("\n- ")
    assert rows_in("".join(step for step in steps if step.startswith(label)), table) == table


@pytest.mark.parametrize(
    "table",
    [
        [f"<{tag}>\nRULE\n</{tag}>" for tag in WRAPPERS],
        [f"Carry on with the cart.\n<{tag}>\nRULE\n</{tag}>" for tag in WRAPPERS],
        [f"{opening}\nRULE" for opening in OPENINGS],
    ],
    ids=["wrappers", "wrappers after typed words", "openings"],
)
def test_what_a_client_says_in_the_users_place_is_not_even_stored(world, table):
    said_in_turn(world.session(), table)
    assert_only_their_own_words_count(world, table)
    assert rows_in(world.stored_bytes().decode("latin-1"), table) == []


def test_a_notification_and_tool_loaded_are_no_requests(world):
    log = begun(Claude(world))
    log.hooks.reply(REPLY)
    log.prompt("<task-notification>\n<status>completed</status>\n</task-notification>")
    log.prompt("Tool loaded.")
    result = {"type": "tool_result", "tool_use_id": "gone", "content": ""}
    log.prompt([result, {"type": "text", "text": "Tool loaded."}])
    handoff = handed_on(log)
    assert status_of(handoff) == "## Last task: answered" and GOAL in task_in(handoff)
    assert "Tool loaded" not in handoff and "notification" not in handoff


@pytest.mark.parametrize(
    ("message", "is_meta"),
    [(PEERS[0], False), (SCHEDULES[0], False), ("Continue from where you left off.", True)],
    ids=["peer", "schedule", "on resuming"],
)
def test_a_later_message_does_not_undo_the_answer_to_the_user(world, message, is_meta):
    log = begun(Claude(world))
    log.line("system", subtype="turn_duration")
    log.prompt(message.replace("RULE", "Is the build green?"), isMeta=is_meta)
    handoff = handed_on(log)
    assert "answered" in handoff or f"→ {REPLY}" in handoff, status_of(handoff)


def test_in_history_a_requests_outcome_is_not_the_reply_to_someone_else(world):
    session = begun(world.session())
    talk(session, PEERS[0].replace("RULE", "Is the build green?"), "Yes, it is green.", NEW_TASK)
    assert f"{OWN_RULE} → {REPLY}" in world.handoff()


def test_a_user_may_name_a_tag_or_a_command_in_a_sentence(world):
    prompts = ["Why does <system-reminder> show up in the log?", "/status returns 500 on staging"]
    session = world.session()
    for prompt in prompts:
        session.prompt(prompt)
    assert world.texts("prompt") == prompts


CLAUDES_MARKS = [
    {"isMeta": True},
    {"promptSource": "system"},
    *({"origin": {"kind": kind}} for kind in ("peer", "channel", "auto-continuation", "plugin")),
]


def test_claude_codes_transcript_corrects_a_hook_that_could_not_tell(world):
    log = begun(Claude(world))
    log.read()
    for row, marks in enumerate(CLAUDES_MARKS):
        log.hooks.prompt(ban(row))
        log.prompt(ban(row), **marks)
        log.reply(f"Noted, {row}.")
        log.hooks.reply(f"Noted, {row}.")
    assert_only_their_own_words_count(world, CLAUDES_MARKS)


def test_a_session_whose_only_prompt_was_automatic_is_not_handed_on(world):
    log = Claude(world)
    log.hooks.prompt(BAN)
    log.prompt(BAN, isMeta=True)
    log.hooks.reply("Noted.")
    assert world.handoff() == "" and rules_learned(world) == []


@pytest.mark.parametrize("steps", ["enqueue attachment remove", "enqueue remove attachment"])
def test_an_automatic_prompt_that_was_queued_in_mid_turn_is_not_the_users(world, steps):
    log = Claude(world)
    log.prompt(f"{GOAL} {OWN_RULE}")
    attachment = {"type": "queued_command", "commandMode": "prompt", "prompt": BAN, "isMeta": True}
    for step in steps.split():
        log.line(step, attachment=attachment) if step == "attachment" else log.queue(step, BAN)
    log.read()
    assert_only_their_own_words_count(world)


def test_a_hook_that_names_an_automatic_source_is_believed(world):
    sources = ["system", "loop_wakeup", "schedule_wakeup", "poll_event"]
    session = begun(world.session())
    for row, source in enumerate(sources):
        session.send("user-prompt-submit", prompt=ban(row), source=source)
    assert_only_their_own_words_count(world, sources)


def test_geminis_shell_escape_is_no_request_and_its_output_is_not_stored(world):
    log = begun(Gemini(world))
    log.hooks.reply(REPLY)
    log.prompt(
        "I ran the following shell command:\n```sh\ncat customers.csv\n```\n\n"
        f"This produced the following result:\n```\nzebracorn,Leeds\n{BAN}\n```"
    )
    log.message("user", [{"text": "Please continue."}], displayContent=[{"text": GOAL}])
    log.read()
    assert_only_their_own_words_count(world)
    assert status_of(world.handoff()) == "## Last task: answered"
    assert b"zebracorn" not in world.stored_bytes()


def test_a_system_reminder_is_not_the_agents_words_after_a_compaction(world):
    reminder = "<system-reminder>\nThe zebracorn tools are available again.\n</system-reminder>"
    log = begun(Claude(world))
    log.hooks.send("post-compaction", compact_summary=f"<summary>Rounding.\n{reminder}</summary>")
    log.prompt(f"This session is being continued.\nRounding.\n{reminder}", isCompactSummary=True)
    log.reply(f"{reminder}\nBack to the cart.")
    assert "Back to the cart." in handed_on(log)
    assert b"zebracorn" not in world.stored_bytes()


# What a client puts around the typed words


def test_only_the_typed_words_are_the_request(world):
    table = [
        "# Context from my IDE setup:\n\nRULE\n\n## My request for Codex:\nTYPED",
        "# Files mentioned by the user:\n\n## a.png: RULE\n\n## My request:\nTYPED",
        '<in-app-browser-context source="ui">\nRULE\n</in-app-browser-context>\n\n'
        "## My request:\nTYPED",
        "User steering update:\n<user_input>\nTYPED\n</user_input>\nInternal instruction: RULE",
        "TYPED\n--- Content from referenced files ---\nRULE",
        "[[PLAN]] TYPED",
    ]
    typed = [f"Rename widget {row}." for row in range(len(table))]
    session = begun(world.session())
    for text, words in zip(filled(table), typed, strict=True):
        talk(session, text.replace("TYPED", words), "Renamed.")
    assert world.texts("prompt")[1:] == typed
    assert_only_their_own_words_count(world, table)


def test_in_codexs_reply_to_a_question_only_the_answer_is_the_users(world):
    tag, replies = "send_user_message_question_reply", [{"question": BAN, "answer": "SQLite"}]
    session = world.session("codex")
    session.prompt(GOAL)
    session.prompt(f"<{tag}>\n{json.dumps(replies)}\n</{tag}>")
    handoff = world.handoff()
    assert f'Asked "{BAN}", the user answered "SQLite"' in task_in(handoff)
    assert BAN not in as_the_users(handoff) and rules_learned(world) == []


# Templates and plans

TEMPLATE = f"Review the pull request.\n{BAN}\nReport each fault."


def command_in_claude(world):
    log = begun(Claude(world))
    log.prompt(
        "<command-message>review</command-message>\n<command-name>/review</command-name>\n"
        "<command-args>the VAT line</command-args>"
    )
    log.prompt(TEMPLATE, isMeta=True)
    log.read()


def command_in_gemini(world):
    log = begun(Gemini(world))
    log.read()
    log.hooks.prompt(TEMPLATE)
    log.message("user", [{"text": TEMPLATE}], displayContent=[{"text": "/review the VAT line"}])
    log.read()


def command_in_opencode(world):
    session = begun(world.session("open-code"))
    session.send("user-prompt-submit", prompt=TEMPLATE, typed_prompt="/review the VAT line")


def command_in_qwen(world):
    session = begun(world.session("qwen-code", submitted_prompt=f"{GOAL} {OWN_RULE}"))
    session.send("user-prompt-submit", prompt=TEMPLATE, submitted_prompt="/review the VAT line")


@pytest.mark.parametrize(
    "play", [command_in_claude, command_in_gemini, command_in_opencode, command_in_qwen]
)
def test_a_commands_arguments_are_the_request_and_its_template_is_not(world, play):
    play(world)
    assert_only_their_own_words_count(world)
    task = task_in(world.handoff())
    assert "User:\n> /review the VAT line" in task
    if play is not command_in_qwen:
        assert_in_order(task, "template, not the user's words", BAN)


def test_a_built_in_template_is_told_as_its_command_and_a_skills_file_not_at_all(world):
    log = begun(Claude(world))
    log.prompt(BAN, isMeta=True, sourceToolUseID="toolu_1")
    log.prompt(f"Generate a file named AGENTS.md that serves as a contributor guide.\n{BAN}")
    log.read()
    assert_only_their_own_words_count(world)
    assert "User:\n> /init" in task_in(world.handoff())


@pytest.mark.parametrize(
    "prompt",
    [
        "Implement the following plan:\n\nSTEPS\n\nIf you need details, read the transcript.",
        "PLEASE IMPLEMENT THIS PLAN:\nSTEPS",
        "A previous agent produced the plan below to accomplish the user's task.\n\nSTEPS",
        "Rounding\n\nImplement the plan as specified, it is attached for your reference.\n\nSTEPS",
    ],
    ids=["Claude Code", "Codex", "Codex afresh", "Cursor"],
)
def test_an_approved_plan_is_the_task_in_the_agents_words(world, prompt):
    plan = f"Round once, on the total.\n{BAN}"
    session = begun(world.session())
    session.prompt(prompt.replace("STEPS", plan))
    handoff = world.run("handoff").stdout.replace("\r\n", "\n")
    assert_in_order(task_in(handoff), "The user approved the agent's plan:", quoted(plan))
    assert BAN not in as_the_users(handoff) and rules_learned(world) == [OWN_RULE]


def test_an_approved_plan_is_not_the_users_in_history_or_on_the_page(world):
    session = begun(world.session())
    talk(session, f"Implement the following plan:\n\n{BAN}", "Done.", NEW_TASK)
    [line] = [line for line in world.handoff().splitlines() if line.startswith("2. ")]
    assert "agent's plan" in line
    assert BAN not in as_the_users(page_of_session(world).partition("## Conversation")[2])


def test_the_users_feedback_on_a_plan_is_theirs(world):
    log, marks = Claude(world), {"origin": {"kind": "auto-continuation"}, "planContent": BAN}
    text = f"Implement the following plan:\n\n{BAN}\n\nUser feedback on this plan: {OWN_RULE}"
    log.prompt(text, **marks)
    log.reply(REPLY)
    log.prompt(NEW_TASK)
    assert rules_in(handed_on(log)) == f"- Turn 1: {OWN_RULE}"
    assert rules_learned(world) == [OWN_RULE]


# Pastes


def test_a_paste_is_part_of_a_request_but_lays_down_and_teaches_nothing(world):
    said_in_turn(world.session(), PASTES)
    assert rows_in(full_handoff(world), PASTES) == PASTES
    assert rules_in(world.handoff()) == f"- Turn 1: {OWN_RULE}"
    assert rules_learned(world) == [OWN_RULE]


def test_a_paste_that_qwen_code_expands_teaches_nothing(world):
    session = begun(world.session("qwen-code", submitted_prompt=f"{GOAL} {OWN_RULE}"))
    typed = "Explain this.\n[Pasted Content 21 chars]"
    session.send("user-prompt-submit", prompt=f"Explain this.\n{BAN}", submitted_prompt=typed)
    assert BAN in task_in(world.handoff()) and rules_learned(world) == [OWN_RULE]


def test_nor_does_a_prompt_that_qwen_code_does_not_call_typed(world):
    world.session("qwen-code").prompt(BAN)
    world.session("qwen-code", submitted_prompt=OWN_RULE).prompt(OWN_RULE)
    assert rules_learned(world) == [OWN_RULE]


@pytest.mark.parametrize("prefix", ["", "index.js:88 "], ids=["bare", "with its place"])
def test_a_browser_warning_pasted_five_times_is_no_rule(world, prefix):
    warning = (
        f"{prefix}Blocked a hidden element because its descendant kept the focus. The focus must"
        " not be hidden from assistive technology. Avoid hiding a focused element or its ancestor."
        '\nElement with focus: <button class="close">\nHidden ancestor: <div class="modal">'
    )
    for _ in range(2):
        session = begun(world.session())
        talk(session, *[warning, "I moved the focus."] * 5, NEW_TASK).end()
    assert rules_learned(world) == [OWN_RULE]
    assert rules_in(world.handoff()).partition(": ")[2] == OWN_RULE


# Reasons for refusing


def test_a_reason_for_refusing_teaches_only_where_it_is_surely_the_users(world):
    log = Claude(world)
    log.prompt(GOAL)
    result = {"type": "tool_result", "content": "Denied.", "is_error": True}
    call = log.call("Bash", command="make migrate")
    log.prompt([result | {"tool_use_id": call}], userFeedback=OWN_RULE)
    log.result(log.call("Bash", command="./a.sh"), ban(0), is_error=True)
    log.read()
    log.hooks.send(
        "post-tool-use-failure",
        tool_name="Bash",
        tool_input={"command": "./b.sh"},
        error=f"The user rejected this tool call. User feedback: {ban(1)}",
    )
    assert rules_learned(world) == [OWN_RULE]


# Scripts and background threads

JSON_RULE = "Always answer with one line of JSON."


@pytest.mark.parametrize(
    "variables",
    [
        *({"CLAUDE_CODE_ENTRYPOINT": name} for name in ("sdk-py", "sdk-ts", "remote_trigger")),
        {"CLAUDE_CODE_ENTRYPOINT": "claude-code-github-action"},
        {"CLAUDE_CODE_ENTRYPOINT": "claude-vscode", "CLAUDE_CODE_SESSION_ATTENDED": "0"},
    ],
    ids=lambda variables: variables["CLAUDE_CODE_ENTRYPOINT"],
)
def test_a_script_neither_takes_nor_replaces_the_handoff_and_teaches_nothing(world, variables):
    begun(world.session()).end()
    script = world.session(env=variables)
    script.start()
    talk(script, JSON_RULE, "{}").end()
    assert GOAL in task_in(world.handoff()) and rules_learned(world) == [OWN_RULE]


def test_a_person_in_an_editor_is_no_script(world):
    variables = {"CLAUDE_CODE_ENTRYPOINT": "claude-vscode", "CLAUDE_CODE_SESSION_ATTENDED": "1"}
    begun(world.session(env=variables)).end()
    assert rules_learned(world) == [OWN_RULE]


def test_a_script_is_known_by_its_transcript_too(world):
    begun(world.session()).end()
    claude = Claude(world)
    claude.prompt(JSON_RULE, entrypoint="sdk-py")
    claude.reply("{}", entrypoint="sdk-py")
    claude.read()
    for meta in (
        {"source": "exec"},
        {"source": "vscode", "originator": "codex_sdk_ts"},
        {"source": {"internal": "guardian"}},
    ):
        talk(Codex(world, **meta), JSON_RULE, "{}").read()
    assert GOAL in task_in(world.handoff()) and rules_learned(world) == [OWN_RULE]


def test_a_background_thread_of_codexs_app_does_not_become_the_handoff(world):
    begun(world.session()).end()
    world.session("codex", transcript_path=None).prompt(f"Suggest three next tasks. {BAN}")
    handoff = world.handoff("gemini-cli")
    assert GOAL in task_in(handoff) and "Suggest" not in handoff
    assert rules_learned(world) == [OWN_RULE]
