"""The hook's contract with the agent that calls it."""

import ctypes
import json
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import BINARY, WINDOWS, assert_fits_a_hook, snapshot, without_notice

BAD_JSON = "ai-memory hook warning: could not parse event payload as JSON; nothing was captured\n"
PROMPT_HOOK = ("hook", "--event", "user-prompt-submit", "--agent", "claude-code")
START_HOOK = ("hook", "--event", "session-start", "--agent", "codex")
GOAL = "Fix the rounding of the cart total."
EVENTS = (
    "session-start user-prompt-submit pre-tool-use post-tool-use post-tool-use-failure pre-compact"
    " post-compaction stop stop-failure subagent-start subagent-stop session-end"
).split()
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX modes or limits")


def payload(world, **fields):
    fields = {"session_id": "test", "cwd": str(world.project), "prompt": GOAL} | fields
    return json.dumps(fields, ensure_ascii=False).encode()


def call(world, *arguments, **options):
    options.setdefault("stdin", payload(world))
    return world.run(*arguments, **options)


def long_session(world, filler="must keep its own audit trail"):
    session = world.session()
    session.prompt(GOAL)
    for part in range(4):
        session.prompt(" ".join(f"Module m{part}x{n} {filler} in t{n}{part}." for n in range(40)))
    session.plan({f"Port w{n} {filler} to p{n}": "pending" for n in range(60)})
    return session


# Output


def test_a_handoff_comes_with_a_notice_alone_and_names_its_source_and_time(world):
    world.session().prompt(GOAL)
    reply = json.loads(call(world, *START_HOOK).stdout)
    text = reply["hookSpecificOutput"].pop("additionalContext")
    assert GOAL in reply.pop("systemMessage")
    assert reply == {"hookSpecificOutput": {"hookEventName": "SessionStart"}}
    assert re.match(r"ai-memory: pending handoff from claude-code.*\d{4}-\d\d-\d\d \d\d:\d\d", text)


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini-cli"])
def test_every_event_is_silent_when_there_is_nothing_to_inject(world, agent):
    data = payload(world, tool_name="Bash", tool_input={"command": "make"})
    for event in EVENTS:
        done = call(world, "hook", "--event", event, "--agent", agent, stdin=data)
        assert (done.stdout, done.stderr) == ("{}\n", ""), event
    assert world.texts("prompt") == [GOAL]


def test_the_downloaded_file_is_a_hook_before_init_and_leaves_no_litter(world):
    world.run(*PROMPT_HOOK, stdin=payload(world))
    assert GOAL in world.run(*START_HOOK, stdin=payload(world)).stdout
    assert not list(world.temp.iterdir())


@pytest.mark.frozen
def test_output_is_utf8_whatever_the_locale(world):
    legacy = {"LANG": "C", "LC_ALL": "C", "PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0"}
    text = 'Rename 表"ソ" → não memória 🛒 in the cart.'
    world.session(env=legacy).prompt(text)
    assert text in world.handoff(env=legacy)


# Arguments


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [
        ("user-prompt", "prompt"),
        ("user_prompt_submit", "prompt"),
        ("UserPromptSubmit", "prompt"),
        ("beforeSubmitPrompt", "prompt"),
        ("BeforeAgent", "prompt"),
        ("sessionStart", "session-start"),
        ("session_end", "session-end"),
        ("preToolUse", "call"),
        ("BeforeTool", "call"),
        ("AfterTool", "command"),
        ("PostToolUseFailure", "command"),
        ("PreCompress", "pre-compact"),
        ("PostCompact", "post-compaction"),
        ("AfterAgent", "stop"),
        ("subagent-end", "subagent-stop"),
    ],
)
def test_other_spellings_of_events_are_understood(world, spelling, kind):
    data = payload(world, tool_name="Bash", tool_input={"command": "make"})
    call(world, "hook", "--event", spelling, "--agent", "codex", stdin=data)
    assert len(world.events(kind)) == 1


@pytest.mark.parametrize(
    ("alias", "agent"),
    [("claude", "claude-code"), ("claude_code", "claude-code"), ("gemini", "gemini-cli")],
)
def test_other_names_of_agents_are_understood(world, alias, agent):
    world.session(alias).prompt(GOAL)
    assert world.handoff().startswith(f"ai-memory: pending handoff from {agent}")


def test_an_entry_written_by_the_rust_program_works_unchanged(world):
    elsewhere, token = world.folder / "other data 工具", "tok" + "en-for-the-server"
    done = call(
        world,
        *("--data-dir", elsewhere, *PROMPT_HOOK, "--server-url", "http://server.invalid"),
        *("--auth-token", token, "--project-strategy", "repo-root", "--capture-assistant"),
    )
    assert (done.stdout, done.stderr) == ("{}\n", "")
    assert not world.data.exists()
    world.data = elsewhere
    assert world.texts("prompt") == [GOAL]
    assert token.encode() not in world.stored_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        ("hook", "--event=user-prompt-submit", "--agent=codex"),
        (*PROMPT_HOOK, "--unheard-of", "value", "-x", "stray"),
        (*PROMPT_HOOK, "--server-url"),
        ("--unheard-of", *PROMPT_HOOK),
        ("--unheard-of", "value", *PROMPT_HOOK),
        ("hook",),
    ],
    ids=" ".join,
)
def test_odd_arguments_cost_no_event(world, arguments):
    done = call(world, *arguments, stdin=payload(world, hook_event_name="UserPromptSubmit"))
    assert done.stdout == "{}\n"
    assert world.texts("prompt") == [GOAL]


def test_claude_code_may_drop_all_the_arguments(world):
    data = payload(world, hook_event_name="UserPromptSubmit")
    assert call(world, stdin=data, env={"CLAUDE_PROJECT_DIR": str(world.project)}).stdout == "{}\n"
    assert world.texts("prompt") == [GOAL]


def test_an_unknown_event_is_passed_over(world):
    assert world.session().send("notification", message="Waiting for input") == ""
    assert not world.events("prompt")


def test_check_capture_answers_and_stores_nothing(world):
    assert json.loads(call(world, *PROMPT_HOOK, "--check-capture").stdout)["disposition"] == "keep"
    assert not world.data.exists()


@pytest.mark.skipif(not WINDOWS, reason="a Windows form of path")
def test_the_data_directory_may_have_the_extended_length_prefix(world):
    call(world, "--data-dir", f"\\\\?\\{world.data}", *PROMPT_HOOK)
    assert GOAL in world.handoff()


# Standard input


@pytest.mark.parametrize(
    "data",
    [b"", b"\xef\xbb\xbf", b"not json", b'{"prompt": "cut', b"[1]", b"\xff\0", b'{"a":' * 50_000],
    ids=["empty", "only a BOM", "words", "cut short", "a list", "binary", "deep"],
)
def test_bad_input_warns_and_captures_nothing(world, data):
    done = call(world, *PROMPT_HOOK, stdin=data)
    assert (done.stdout, done.stderr) == ("{}\n", BAD_JSON)
    assert not (world.data / "journal").exists()


def test_a_bom_and_crlf_around_the_payload_are_accepted(world):
    call(world, *PROMPT_HOOK, stdin=b"\xef\xbb\xbf" + payload(world) + b"\r\n")
    assert world.texts("prompt") == [GOAL]


def test_invalid_text_costs_only_the_characters_concerned(world):
    call(world, *PROMPT_HOOK, stdin=payload(world, prompt="caf? open").replace(b"?", b"\xe9"))
    world.session(session_id="test").prompt("half \ud83d pair")
    first, second = world.texts("prompt")
    assert re.fullmatch("caf. open", first) and re.fullmatch("half . pair", second)


@pytest.mark.parametrize("odd", [None, 7, ["x", 1], {"x": []}], ids=repr)
def test_fields_of_another_type_raise_no_warning(world, odd):
    names = "session_id cwd prompt transcript_path source tool_input tool_response error"
    fields = dict.fromkeys([*names.split(), "last_assistant_message"], odd)
    for event in ("session-start", "user-prompt-submit", "post-tool-use", "stop"):
        assert world.hook(event, "claude-code", fields | {"tool_name": "Bash"}) == ""


@pytest.mark.parametrize("is_sent", [True, False], ids=["after a payload", "with nothing sent"])
def test_a_stdin_that_is_never_closed_does_not_hang(world, is_sent):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([world.program, *PROMPT_HOOK], env=world.env, **pipes) as hook:
        hook.stdin.write(payload(world) if is_sent else b"")
        hook.stdin.flush()
        assert hook.wait(60) == 0
        assert hook.stdout.read() == b"{}\n"
    assert world.texts("prompt") == ([GOAL] if is_sent else [])


@posix_only
@pytest.mark.parametrize("descriptor", [0, 1, 2])
def test_a_closed_stream_neither_fails_the_hook_nor_spoils_the_store(world, descriptor):
    world.session().prompt(GOAL)
    call(world, *PROMPT_HOOK, preexec_fn=lambda: os.close(descriptor))
    assert GOAL in world.handoff()


def test_a_payload_of_many_megabytes_is_recorded(world):
    world.session().shell("make test", "compiling a file\n" * 400_000 + "12 passed in 3s")
    assert "12 passed" in world.events("command")[0]["output"]
    assert len(world.stored_bytes()) < 10_000


# Payloads typed by hand


def test_a_reused_id_and_a_folder_that_does_not_exist_work_every_time(world):
    typed = {"session_id": "test", "cwd": "/no/such/folder"}
    for goal, other in (("Add a coupon field.", "invoice"), ("Print an invoice.", "coupon")):
        source = world.session(**typed)
        source.start()
        source.prompt(goal)
        source.end()
        handoff = world.handoff(**typed)
        assert goal in handoff
        assert other not in handoff.partition("## Other open tasks")[0]


def test_one_agent_and_one_id_can_play_both_parts(world):
    session = world.session(session_id="test")
    session.prompt(GOAL)
    assert GOAL in session.start()


def test_a_reused_id_does_not_carry_work_between_folders(world):
    world.session(session_id="test", cwd="/demo/one").prompt("Add a coupon field.")
    world.session(session_id="test", cwd="/demo/two").prompt("Print an invoice.")
    two, one = world.handoff(cwd="/demo/two"), world.handoff(cwd="/demo/one")
    assert "invoice" in two and "coupon" not in two
    assert "coupon" in one and "invoice" not in one


def test_a_payload_with_no_id_and_no_folder_belongs_to_the_current_folder(world):
    world.hook("user-prompt-submit", "claude-code", {"prompt": GOAL})
    assert GOAL in world.hook("session-start", "codex", {})


def test_any_id_makes_a_log_of_its_own_inside_the_store(world):
    ids = ["../../out", "CON", "a:b", "a/b", "Test", "test", "会话", "x" * 500, "ledger"]
    for session_id in ids:
        world.session(session_id=session_id).prompt(GOAL)
    logs = [log for log in world.folder.rglob("*.jsonl") if log.name != "ledger.jsonl"]
    assert len({log.name.lower() for log in logs}) == len(world.events("prompt")) == len(ids)


# What is stored


@pytest.mark.parametrize(
    "text",
    [
        "日本語の表示を直して。\n\tΕλληνικά, עברית, हिन्दी, 👩‍👩‍👧 and e\u0301 stay.",
        '  Keep "quotes", \\n, C:\\dir, <b>tags</b> and\r\nline ends\u2028as they are.\n',
        "/status returns 500 when the cart is empty; find out why.",
        "Render the <skill> element of the CV page in bold, and keep its links.",
        "Rename <ide_panel> to <editor_panel> in every template.",
        "word " * 3276 + "end.",
        "語" * 5461,
    ],
    ids=["scripts", "punctuation", "a route", "a tag", "two tags", "16 KiB", "16 KiB of CJK"],
)
def test_a_prompt_is_kept_unchanged(world, text):
    world.session().prompt(text)
    assert world.texts("prompt") == [text]


def test_a_prompt_is_whole_up_to_512_kib_and_past_that_is_cut_between_characters(world):
    for letters in (174_000, 200_000):
        world.session().prompt("直して " + "語" * letters)
    cut, whole = sorted(world.texts("prompt"), key=lambda text: "too many" not in text)
    assert whole == "直して " + "語" * 174_000
    assert 500 * 1024 < len(cut.encode()) <= 512 * 1024
    assert whole.startswith(cut.partition("\n")[0].rstrip(" …"))


def test_a_command_keeps_its_outcome_and_telling_lines_only(world):
    noise = "collecting a module\n" * 300
    world.session().shell("pytest", f"{noise}FAILED test_tax.py::test_vat\n{noise}1 failed", 1)
    [event] = world.events("command")
    assert (event["text"], event["ok"]) == ("pytest", False)
    assert event["output"].splitlines() == ["FAILED test_tax.py::test_vat", "1 failed"]


def test_a_failure_line_needs_no_colon(world):
    causes = ["thread 'main' panicked at lib.rs", "NullPointerException", "cc command not found"]
    world.session().shell("./run", "\n".join([*causes, "one", "two", "three"]), 1)
    assert world.events("command")[0]["output"].splitlines() == [*causes, "three"]


def test_file_contents_are_never_stored(world):
    body, path = "raise ValueError: zebracorn\n" * 20, str(world.project / "cart.py")
    session = world.session()
    session.tool("Write", {"content": body}, file_path=path, content=body)
    session.tool("Edit", {"originalFile": body}, file_path=path, old_string=body, new_string=body)
    session.tool("Read", {"file": {"content": body}}, file_path=path)
    session.tool("Grep", {"content": body}, pattern="raise")
    session.tool("mcp__files__read", [{"type": "text", "text": body}], path=path)
    session.tool("apply_patch", command=f"*** Begin Patch\n*** Add File: tax.py\n+{body}")
    session.shell("cat cart.py", body)
    session.shell("cd src && git diff | head -50", body)
    session.shell("for f in *.py; do cat $f; done", body)
    session.shell(f"cat > vat.py <<'EOF'\n{body}EOF")
    session.reply(f"Here it is:\n```python\n{body}```")
    assert b"zebracorn" not in world.stored_bytes()
    assert [e["paths"] for e in world.events("edit")] == [["cart.py"], ["cart.py"], ["tax.py"]]


def test_every_stored_line_carries_the_format_and_an_id_of_its_own(world):
    long_session(world).end()
    world.handoff()
    logs = world.data.glob("journal/**/*.jsonl")
    lines = [json.loads(line) for log in logs for line in log.read_bytes().splitlines()]
    assert {line["v"] for line in lines} == {1}
    assert len({line["id"] for line in lines}) == len(lines)


@posix_only
def test_the_store_is_owner_only_whatever_the_umask(world):
    call(world, *PROMPT_HOOK, umask=0)
    call(world, *START_HOOK, umask=0)
    call(world, *START_HOOK, stdin=b"bad", umask=0)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (world.data, *world.data.rglob("*"))}
    assert modes == {0o700, 0o600}


def test_nothing_is_written_in_the_repository_or_the_home(world):
    before = snapshot(world.project)
    session = long_session(world)
    session.shell("make")
    session.end()
    assert GOAL in world.handoff()
    assert snapshot(world.project) == before
    assert not snapshot(world.home)


@pytest.mark.frozen
def test_parallel_hooks_lose_nothing(world):
    session, commands = world.session(), [f"make part{n:02}" for n in range(16)]
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(session.shell, commands))
    assert sorted(world.texts("command")) == commands
    assert len(world.events("open")) == 1


# A store in trouble


def obey_file_modes():
    """Root ignores modes unless it gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0 and sys.platform == "linux":
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def assert_only_warns(done):
    assert without_notice(done.stdout) == "{}\n"
    assert done.stderr.startswith("ai-memory hook warning: ")


@posix_only
def test_a_read_only_store_only_warns(world):
    world.session().prompt("Add a coupon field.")
    for path in (world.data, *world.data.rglob("*")):
        path.chmod(0o500 if path.is_dir() else 0o400)
    done = call(world, *PROMPT_HOOK, preexec_fn=obey_file_modes)
    if GOAL in world.texts("prompt"):
        pytest.skip("this user can write anywhere")
    assert_only_warns(done)


@posix_only
def test_a_full_disk_only_warns_and_costs_no_handoff(world):
    world.session().prompt("Add a coupon field.")
    assert_only_warns(call(world, *PROMPT_HOOK, preexec_fn=fill_the_disk))
    call(world, *START_HOOK, preexec_fn=fill_the_disk)
    assert "coupon" in world.handoff()


def test_a_file_in_place_of_the_store_only_warns(world):
    world.data.write_bytes(b"mine")
    assert_only_warns(call(world, *PROMPT_HOOK))
    assert world.data.read_bytes() == b"mine"


@pytest.mark.parametrize(
    "damage",
    [
        b'{"kind":"prompt","v":1,"text":"cut sho',
        b"\0" * 100,
        b"<<<<<<< HEAD\n",
        b'{"kind":"prompt","v":2,"at":1,"id":"a","body":"of a later format"}\n',
    ],
    ids=["torn", "zeros", "conflict marker", "later format"],
)
def test_a_damaged_line_costs_only_itself(world, damage):
    session = world.session()
    session.prompt(GOAL)
    for log in world.data.glob("journal/**/*.jsonl"):
        log.write_bytes(log.read_bytes() + damage)
    session.prompt("Never use floats for money.")
    handoff = world.handoff()
    assert GOAL in handoff and "Never use floats for money." in handoff


def test_damaged_local_files_are_rebuilt(world):
    session = world.session()
    session.prompt(GOAL)
    for path in world.data.glob("local/*/*"):
        path.write_bytes(path.read_bytes()[:30])
    session.prompt("Never use floats for money.")
    handoff = world.handoff()
    assert GOAL in handoff and "Never use floats for money." in handoff


def test_a_store_of_a_newer_format_is_left_untouched(world):
    world.session().prompt(GOAL)
    (world.data / "journal" / "FORMAT").write_bytes(b"2\n")
    before = snapshot(world.data / "journal")
    for hook in (PROMPT_HOOK, START_HOOK):
        done = call(world, *hook)
        assert_only_warns(done)
        assert "newer ai-memory" in done.stderr
    assert snapshot(world.data / "journal") == before


def test_the_error_log_is_bounded(world):
    call(world, *PROMPT_HOOK, stdin=b"bad")
    log = world.data / "local" / "errors.jsonl"
    log.write_bytes(log.read_bytes() * 700)
    size = log.stat().st_size
    call(world, *PROMPT_HOOK, stdin=b"bad")
    assert log.stat().st_size < size
    assert all(map(json.loads, log.read_bytes().splitlines()))


# The budget


def test_the_budget_comes_from_the_environment_then_the_settings_then_the_default(world):
    def length(**env):
        scripted = {"CLAUDE_CODE_ENTRYPOINT": "sdk-cli"}  # which consumes nothing
        return len(world.handoff("claude-code", env=env | scripted))

    long_session(world)
    default = length()
    (world.data / "settings.toml").write_bytes(b"[handoff]\nbudget = 1200\n")
    assert length(AI_MEMORY_HANDOFF_BUDGET="600") <= 600 < length() <= 1200 < default


def test_settings_are_read_by_the_downloaded_file_too(world):
    long_session(world)
    (world.data / "settings.toml").write_bytes(b"[handoff]\nbudget = 900\n")
    world.program = BINARY
    assert 0 < len(world.handoff()) <= 900


def test_no_budget_takes_the_output_past_what_agents_accept(world):
    long_session(world, 'must keep "監査の記録" と "請求の履歴" を必ず残すこと')
    done = call(world, *START_HOOK, env={"AI_MEMORY_HANDOFF_BUDGET": "1000000"})
    assert GOAL in done.stdout
    assert_fits_a_hook(done.stdout)


@pytest.mark.parametrize("budget", ["lots", "-1", "10"])
def test_a_bad_budget_is_named_and_the_handoff_still_arrives(world, budget):
    world.session().prompt(GOAL)
    done = call(world, *START_HOOK, env={"AI_MEMORY_HANDOFF_BUDGET": budget})
    assert GOAL in done.stdout
    assert "AI_MEMORY_HANDOFF_BUDGET" in done.stderr
