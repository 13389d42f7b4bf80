"""Antigravity CLI and VS Code. Neither was run: the payloads follow their makers' schemas."""

import json

import pytest

from tests.support.harness import WINDOWS, assert_in_order, task_in

EARLIER = "Rename the otter module."
TASK = "Round the cart total to whole cents"
ANSWER = "The total is rounded once."
ANTIGRAVITY_FILE = ".gemini/config/hooks.json"
VSCODE_FILE = ".copilot/hooks/ai-memory.json"


def manage(world, command, agent):
    return world.run(command, "--agent", agent, "--apply")


def leave_work(world):
    session = world.session()
    session.prompt(EARLIER)
    session.end()


def send(world, agent, event, payload, env=None):
    words = ("hook", "--event", event, "--agent", agent)
    stdin = json.dumps(payload).encode()
    done = world.run(*words, stdin=stdin, env=env)
    assert done.stderr == ""
    return json.loads(done.stdout)


def newest_handoff(world):
    return world.run("handoff", world.json("sessions")[0]["id"]).stdout


class Antigravity:
    def __init__(self, world):
        self.world, self.transcript = world, world.folder / "transcript.jsonl"
        self.fields = {"conversationId": "one", "workspacePaths": [str(world.project)]}
        self.fields["transcriptPath"] = str(self.transcript)

    def send(self, event, **fields):
        return send(self.world, "antigravity-cli", event, self.fields | fields)

    def tool(self, name, error="", **arguments):
        return self.send("PostToolUse", toolCall={"name": name, "args": arguments}, error=error)

    def write(self, kind, content):
        with self.transcript.open("a", encoding="utf-8") as file:
            print(json.dumps({"type": kind, "content": content}), file=file)


def test_antigravitys_hooks_stand_under_our_name_and_go_again(world):
    (world.home / ".gemini" / "antigravity-cli").mkdir(parents=True)
    (file := world.home / ANTIGRAVITY_FILE).parent.mkdir()
    theirs = {"lint": {"Stop": [{"command": "lint"}]}}
    file.write_text(json.dumps(theirs))
    present = [agent["agent"] for agent in world.json("status")["agents"] if agent["present"]]
    assert present == ["antigravity-cli"]

    manage(world, "install-hooks", "agy")
    ours = json.loads(file.read_bytes())["ai-memory"]
    assert sorted(ours) == ["PostToolUse", "PreInvocation", "Stop"]
    # One entry in the wrong form would make it drop the whole file.
    assert sorted(ours["PostToolUse"][0]) == ["hooks", "matcher"]
    assert sorted(ours["Stop"][0]) == ["command", "timeout", "type"]
    if not WINDOWS:
        payload = Antigravity(world).fields | {"lastUserInput": TASK}
        line = ours["PreInvocation"][0]["command"]
        world.run("-c", line, program="sh", stdin=json.dumps(payload).encode())
        assert world.texts("prompt") == [TASK]
    manage(world, "uninstall", "agy")
    assert json.loads(file.read_bytes()) == theirs


@pytest.mark.frozen
def test_antigravity_is_handed_work_in_a_step_that_lasts_and_hands_on_its_own(world):
    leave_work(world)
    agy = Antigravity(world)
    agy.write("USER_INPUT", f"<USER_REQUEST>\n{TASK}\n</USER_REQUEST>\n<ADDITIONAL_METADATA>")
    [step] = agy.send("PreInvocation")["injectSteps"]
    assert EARLIER in step["systemMessage"]["systemMessage"]
    replies = [
        agy.tool("write_to_file", TargetFile=str(world.project / "cart.py")),
        agy.send("PreInvocation", invocationNum=1),
        agy.tool("run_command", "exit status 1", CommandLine='"make test"'),
        agy.send(
            "PreInvocation", conversationId="two", parentConversationId="one", lastUserInput="Look."
        ),
    ]
    agy.write("PLANNER_RESPONSE", ANSWER)
    replies.append(agy.send("Stop", terminationReason="NO_TOOL_CALL", fullyIdle=True))
    assert replies == [{}] * 5
    assert sorted(world.texts("prompt")) == [EARLIER, TASK]
    assert_in_order(newest_handoff(world), TASK, ANSWER, "first: cart.py", "`make test` FAILED")


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"terminationReason": "USER_CANCELED"}, "interrupted"),
        ({"terminationReason": "ERROR", "error": "429 RESOURCE_EXHAUSTED"}, "rate limit"),
    ],
)
def test_a_turn_that_antigravity_did_not_finish_stays_open(world, fields, told):
    agy = Antigravity(world)
    agy.send("PreInvocation", lastUserInput=TASK)
    agy.send("Stop", **fields)
    assert_in_order(newest_handoff(world), "## Current task", told, TASK)


def test_antigravity_without_a_workspace_makes_no_project_of_its_settings_folder(world):
    assert Antigravity(world).send("PreInvocation", lastUserInput=TASK, workspacePaths=[]) == {}
    assert world.texts("prompt") == []


def test_vs_codes_hooks_are_a_file_of_their_own(world):
    manage(world, "install-hooks", "vscode")
    hooks = json.loads((world.home / VSCODE_FILE).read_bytes())["hooks"]
    usual = {"PostToolUse", "SessionStart", "Stop", "UserPromptSubmit"}
    assert hooks.keys() == usual | {"SubagentStart", "SubagentStop"}
    assert sorted(hooks["Stop"][0]) == ["command", "timeout", "type"]
    agents = {agent["agent"]: agent for agent in world.json("status")["agents"]}
    assert agents["vscode"]["hooks_installed"] and not agents["copilot-cli"]["present"]
    manage(world, "uninstall", "vscode")
    assert not (world.home / VSCODE_FILE).exists()


@pytest.mark.frozen
def test_vs_code_is_handed_work_and_hands_on_its_own(world):
    def call(event, **fields):
        common = {"session_id": "one", "cwd": str(world.project), "transcript_path": str(log)}
        return send(world, "vscode", event, common | fields)

    leave_work(world)
    log = world.folder / "transcript.jsonl"
    output = call("SessionStart", source="new")["hookSpecificOutput"]
    assert output["hookEventName"] == "SessionStart" and EARLIER in output["additionalContext"]
    call("UserPromptSubmit", prompt=TASK)
    files = [{"filePath": str(world.project / name)} for name in ("cart.py", "tax.py")]
    call(
        "PostToolUse", tool_name="multi_replace_string_in_file", tool_input={"replacements": files}
    )
    call("PostToolUse", tool_name="run_in_terminal", tool_input={"command": "make test"})
    log.write_text(json.dumps({"type": "assistant.message", "data": {"content": ANSWER}}) + "\n")
    call("Stop")
    assert_in_order(newest_handoff(world), TASK, ANSWER, "first: cart.py, tax.py", "`make test`")


@pytest.mark.parametrize("has_own_hooks", [False, True])
def test_copilot_cli_runs_vs_codes_hooks_and_takes_no_task_unseen(world, has_own_hooks):
    leave_work(world)
    if has_own_hooks:
        manage(world, "install-hooks", "copilot-cli")
    payload = {"session_id": "one", "source": "new"}
    reply = send(world, "vscode", "SessionStart", payload, env={"COPILOT_CLI": "1"})
    assert reply == {} if has_own_hooks else EARLIER in reply["additionalContext"]


BRIEF = "Never modify any files."


def assert_only_the_task_is_the_users(world):
    world.run("maintain")
    assert world.json("memories") == []
    assert [entry["title"] for entry in world.json("sessions")] == [TASK]
    assert f"User:\n> {TASK}" in task_in(told := world.handoff()) and "> Never" not in told


@pytest.mark.parametrize("subagents", [1, 3])
def test_in_vs_code_neither_a_brief_nor_a_terminals_notice_is_the_users(world, subagents):
    session = world.session("vscode")
    session.prompt(TASK)
    for number in range(subagents):
        session.send("SubagentStart", agent_id=f"a{number}", agent_type="Explore")
    for number in range(subagents):
        session.prompt(BRIEF + " Never run tests." * number)
        session.send("SubagentStop", agent_id=f"a{number}")
    session.prompt("[Terminal 4f2 notification: command completed.]\nNever mind the warnings.")
    session.reply(ANSWER)
    assert_only_the_task_is_the_users(world)
    session.prompt("From now on, round half up.")
    session.end()
    world.run("maintain")
    assert len(world.json("memories")) == 1


def test_antigravitys_children_and_theirs_are_known_by_their_parents_lists(world):
    brain, agy = world.home / ".gemini" / "antigravity-cli" / "brain", Antigravity(world)
    agy.send("PreInvocation", lastUserInput=TASK)
    for parent, child in (("one", "two"), ("two", "three")):
        (listed := brain / parent / ".system_generated" / "subagents").mkdir(parents=True)
        (listed / f"{child}.json").write_text("{}")
        assert agy.send("PreInvocation", conversationId=child, lastUserInput=BRIEF) == {}
        agy.send("Stop", conversationId=child, terminationReason="NO_TOOL_CALL", fullyIdle=True)
    assert_only_the_task_is_the_users(world)
