"""Each limit of docs/limits.md from both sides, and files as Windows saves them."""

import io
import itertools
import json
import re
import sys
from unittest import mock

import pytest

import ai_memory as m
from tests.support.harness import ROOT, without_notice
from tests.support.remembering import page_of, remember, texts, tool
from tests.support.serving import Server, rpc
from tests.support.transcript_builders import Claude, Gemini

KIB, MIB = 1 << 10, 1 << 20
GOAL = "Rename the zebra module."
SECRET = "Zq7" + "hunter"


def refusal(world, *arguments, **options):
    done = world.run(*arguments, check=False, **options)
    assert done.returncode == 1 and len(done.stderr) < 1000, done
    return done.stderr


def prompt_hook(world, data=None):
    """What the hook warns of."""
    flags = ("--event", "user-prompt-submit", "--agent", "claude-code")
    done = world.run("hook", *flags, stdin=data or payload(world))
    assert (without_notice(done.stdout) if done.stderr else done.stdout) == "{}\n"
    return done.stderr


def payload(world, more='""'):
    fields = json.dumps({"session_id": "one", "cwd": str(world.project), "prompt": GOAL})
    return f'{fields[:-1]}, "more": {more}}}'.encode()


def nested(depth, inner='"deep"'):
    return "[" * depth + inner + "]" * depth


def padded(data, size):
    """A JSON text of exactly this size, made by filling its one empty string."""
    assert data.count(b'""') == 1
    return data.replace(b'""', b'"' + b"x" * (size - len(data)) + b'"')


def replies(world, *messages):
    lines = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in messages)
    return [*map(json.loads, world.run("mcp", stdin=b"\n".join(lines) + b"\n").stdout.splitlines())]


def tool_call(name, **arguments):
    return json.dumps(rpc("tools/call", name=f"memory_{name}", arguments=arguments)).encode()


def test_the_manual_gives_the_limits_that_the_code_has():
    rows = (ROOT / "docs" / "limits.md").read_text("utf-8")
    limits = {
        "Hook payload": f"{m.PAYLOAD_BYTES // MIB} MiB",
        "Prompt, reply or summary": f"{m.SPEECH_BYTES // KIB} KiB",
        "Command": f"{m.COMMAND_BYTES:,} bytes",
        "Transcript line": f"{m.LONGEST_LINE // MIB} MiB",
        "Page": f"{(m.PAGE_BYTES - m.FRONT_MATTER_CHARACTERS) // KIB:,} KiB",
        "Front matter": f"{m.FRONT_MATTER_CHARACTERS:,} characters",
        "Query": f"{m.QUERY_CHARACTERS:,} characters, {m.MOST_QUERY_TERMS} terms",
        "Memory": f"{m.MEMORY_CHARACTERS:,} characters",
        "Written handoff": f"{m.WRITTEN_BYTES // KIB} KiB",
        "Key or namespace": f"{m.Values.KEY_BYTES} bytes",
        "Value": f"{m.VALUE_BYTES // KIB} KiB",
        "File for `memory import`": f"{m.Values.IMPORT_BYTES // MIB} MiB",
        "MCP message, HTTP body": f"{m.MESSAGE_BYTES // MIB} MiB",
        "`settings.toml`, `.ai-memory.toml`": f"{m.TOML_BYTES // KIB} KiB",
        "`ignore_paths`": f"{m.MOST_IGNORE_PATHS} entries",
        "An agent's settings": f"{m.SettingsFile.MOST_BYTES // MIB} MiB",
    }
    assert [what for what, limit in limits.items() if f"| {what} | {limit}" not in rows] == []


# Payloads and transcripts


def read_payload(data):
    """As through a pipe, but with no deadline for a busy machine to miss."""
    pipe = io.BytesIO(data)
    with mock.patch.object(m.os, "read", lambda *_: pipe.read(64 * KIB)):
        return m.read_payload()


def test_a_payload_may_have_32_mib(world):
    assert read_payload(padded(payload(world), 32 * MIB))["prompt"] == GOAL
    too_large = padded(payload(world), 32 * MIB + 1)
    with pytest.raises(m.AiMemoryError, match="over 32 MiB"):
        read_payload(too_large)
    assert "nothing was captured" in prompt_hook(world, too_large)
    assert not world.events("prompt")


def test_a_payload_full_of_braces_is_not_parsed_again_for_each_read():
    parsed, parse = [], m.parse_object
    with mock.patch.object(m, "parse_object", lambda data: parsed.append(len(data)) or parse(data)):
        assert len(read_payload(b'{"a": "' + b"}" * 20 * MIB + b'"}')["a"]) == 20 * MIB
    assert sum(parsed) < 3 * m.PAYLOAD_BYTES


def test_a_payload_may_nest_200_deep(world):
    assert "could not parse" in prompt_hook(world, payload(world, nested(100_000)))
    assert prompt_hook(world, payload(world, nested(200))) == ""
    assert world.texts("prompt") == [GOAL]


def test_a_transcript_line_that_is_too_long_or_too_deep_costs_only_itself(world):
    log = Claude(world)

    def line(text, more='""', content="[%s]"):
        block = content % json.dumps({"type": "text", "text": text})
        start = json.dumps({"type": "user", "cwd": log.cwd})[:-1]
        return f'{start}, "more": {more}, "message": {{"content": {block}}}}}\n'.encode()

    log.prompt(GOAL)
    log.append(padded(line("At the limit."), 8 * MIB) + padded(line("With an image."), 9 * MIB))
    log.append(padded(line("Over it."), 9 * MIB).replace(b"xxx", b"xx "))
    log.append(line("Deep.", nested(200)) + line("Too deep.", nested(100_000)))
    log.append(b"".join(line("", content=nested(depth, "%s")) for depth in range(300, 1000, 50)))
    log.prompt("The last.")
    world.run("import", "sessions")
    assert world.texts("prompt") == [GOAL, "At the limit.", "With an image.", "Deep.", "The last."]


def test_a_transcript_that_is_one_document_is_read_until_the_deadline_and_then_on(world):
    log, cursor = Gemini(world), {}
    prompts = [f"Rename module {n}." for n in range(5)]
    for prompt in prompts:
        log.prompt(prompt)
    log.save_as_document()
    project = m.Project(m.Store(str(world.data)), str(world.project))

    def read(deadline):
        with log.path.open("rb") as file:
            events = m.GeminiTranscript(project, cursor).read(file, MIB, deadline)
        return [event["text"] for event in events]

    with mock.patch.object(m.time, "monotonic", side_effect=itertools.count()):
        first = read(deadline=2.5)
    assert 0 < len(first) < len(prompts)
    assert first + read(float("inf")) == prompts


def test_a_slash_commands_long_arguments_are_cut_and_not_dropped(world):
    words = f"{GOAL} " * 1000
    world.session().prompt(f"<command-name>/do</command-name><command-args>{words}</command-args>")
    assert world.texts("prompt")[0].startswith(f"/do {GOAL}")


def test_long_commands_plans_and_patches_are_cut(world):
    session = world.session()
    session.shell("make " + "target " * 1000)
    session.plan({f"Step {n}": "pending" for n in range(101)})
    patch = "*** Begin Patch\n" + "".join(f"*** Add File: {n}.py\n" for n in range(201))
    session.tool("apply_patch", command=patch)
    command, plan, edit = world.events("command", "plan", "edit")
    assert len(command["text"].encode()) == 1000
    assert (len(plan["items"]), len(edit["paths"])) == (100, 200)


# Pages, queries, memories and values


def test_a_page_may_have_1008_kib(world):
    write = ("write-page", "--path", "a", "--body", "-")
    body = b"Otters.".rjust(1008 * KIB, b"\n")
    assert "1 MiB" in refusal(world, *write, stdin=body + b"!")
    world.run(*write, stdin=b"A" + body[1:])
    assert next(world.data.glob("pages/*/a.md")).read_bytes().endswith(b"Otters.\n")


def test_a_page_that_redaction_takes_past_the_limit_is_refused_and_not_cut(world):
    body = b"token=a1b2\n" * 70_000 + b"The end."
    assert "1 MiB" in refusal(world, "write-page", "--path", "a", "--body", "-", stdin=body)


def test_of_a_larger_file_the_first_mib_is_read_and_lint_says_so(world):
    page = page_of(world, remember(world, "A seed.")).parent.parent / "big.md"
    page.write_bytes(b"Otters." + b" " * MIB + b"Beavers.")
    assert [hit["path"] for hit in world.json("search", "otters")] == ["big.md"]
    assert world.json("search", "beavers") == []
    assert "first 1 MiB" in world.run("lint", check=False).stdout


def test_front_matter_that_is_too_deep_or_too_long_is_refused(world):
    def write(matter):
        return tool_call("write_page", path="a", body=f"---\n{matter}\n---\nOtters.")

    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    deep = [write(f"a: {nested(depth)}") for depth in (100, 400, 5000)]
    long = tool_call("write_page", path="a", body="Otters.", tags=[f"{n}" * 50 for n in range(200)])
    results = [reply["result"] for reply in replies(world, write(laughs), *deep, long)]
    assert [result["isError"] for result in results] == [False, False, True, True, True]
    assert all(re.search("front matter|nested too deeply", str(each)) for each in results[2:])


def test_a_page_name_may_have_12_parts_of_200_bytes(world):
    names = ("a/" * 11 + "b", "b" * 200, "a/" * 12 + "b", "b" * 201)
    said = replies(world, *(tool_call("write_page", path=name, body="Otters.") for name in names))
    assert [reply["result"]["isError"] for reply in said] == [False, False, True, True]
    assert "12 parts of 200 bytes" in str(said[-1])


def test_a_query_is_its_first_2000_characters(world):
    world.run("write-page", "--path", "a", "--body", "Otters.")
    queries = ("otters".rjust(2000, ","), "otters".rjust(2006, ","), "otters " + "ab " * MIB)
    said = replies(world, *(tool_call("query", query=query) for query in queries))
    assert ["a.md" in str(reply) for reply in said] == [True, False, True]


def test_a_memory_may_have_4000_characters(world):
    assert "4,000 characters" in refusal(world, "remember", "語" * 4001)
    assert remember(world, "語" * 4000, "--fact")["text"] == "語" * 4000


def test_keys_values_and_written_handoffs_are_refused_past_their_limits(world):
    def calls(more):
        return [
            tool_call("usage", action="store", key="k" * (512 + more), value="a"),
            tool_call("usage", action="store", key="k", namespace="n" * (512 + more), value="a"),
            tool_call("usage", action="store", key="k", value="v" * (64 * KIB + more)),
            tool_call("handoff_begin", summary="h" * (16 * KIB + more - 100 * (not more))),
        ]

    results = [reply["result"] for reply in replies(world, *calls(0), *calls(1))]
    assert [result["isError"] for result in results] == [False] * 4 + [True] * 4
    for result, limit in zip(results[4:], ("512", "512", "64 KiB", "16 KiB"), strict=True):
        assert limit in result["content"][0]["text"]
    assert "64 KiB" in refusal(world, "memory", "store", "k", "-", stdin=b"v" * MIB)


def test_an_import_that_is_too_large_or_too_deep_stores_nothing(world):
    export = world.temp / "export.json"
    export.write_text(f'{{"default": [{{"key": "a", "value": {nested(100_000)}}}]}}', "utf-8")
    assert "export.json" in refusal(world, "memory", "import", export)
    with export.open("wb") as file:
        file.truncate(64 * MIB + 1)
    assert "64 MiB" in refusal(world, "memory", "import", export)
    assert not world.events("value")


@pytest.mark.parametrize(
    "secret", [f"token:\t{SECRET}", f"password: |\n  {SECRET}"], ids=["tab", "block"]
)
def test_quoting_as_yaml_or_json_hides_no_secret(world, secret):
    page = tool_call("write_page", path="a", body="Otters.", tags=[secret])
    value = tool_call("usage", action="store", key="a", value={"note": [secret]})
    assert not any(reply["result"]["isError"] for reply in replies(world, page, value))
    assert SECRET.encode() not in world.stored_bytes()


# MCP and HTTP


def test_an_mcp_message_may_have_10_mib_and_a_batch_100(world):
    ping = json.dumps(rpc("ping", more="")).encode()
    sizes = (10 * MIB - 1, 10 * MIB + 1, 20 * MIB - 1, 100)
    batches = ([rpc("ping")] * count for count in (100, 101))
    said = replies(world, *(padded(ping, size) for size in sizes), *batches)
    assert [said[0]["result"], said[3]["result"], len(said[4])] == [{}, {}, 100]
    assert all("10 MiB" in reply["error"]["message"] for reply in said[1:3])
    assert "100" in said[5]["error"]["message"]


DEPTHS = (200, 400, 600, *range(940, 1000, 2), 100_000)  # Python gives up at about 1,000


@pytest.mark.frozen  # which depth is the last to fit depends on the frames below `main`
def test_no_depth_of_nesting_ends_the_mcp_server(world):
    value = tool_call("usage", action="store", key="a", value="HERE")
    shapes = (value, b'{"id": "HERE"}', tool_call("query", query="a", project="HERE"))
    deep = [s.replace(b'"HERE"', nested(depth).encode()) for depth in DEPTHS for s in shapes]
    lines = world.run("mcp", stdin=b"\n".join(deep)).stdout.splitlines()
    assert len(lines) == len(deep)
    assert not json.loads(lines[0])["result"]["isError"]


def test_over_http_deep_nesting_and_a_long_batch_are_bad_requests(world):
    item = {"url": "/hook?event=other", "body": {"cwd": str(world.project)}}
    with Server(world) as server:
        deep = f'{{"q": "a", "body": {{"a": {nested(100_000)}}}}}'
        for path, body in (("/hook", deep), ("/hook/batch", f"[{deep}]"), ("/api/v1/search", deep)):
            assert server.post(path, body.encode()).status == 400, path
        assert json.loads(server.post("/hook/batch", [item] * 256).text) == {"accepted": 256}
        assert "at most 256" in server.post("/hook/batch", [item] * 257).text


# Settings and markers


@pytest.mark.parametrize(
    ("within", "beyond", "cause"),
    [
        ("#" * 64 * KIB, "#" * (64 * KIB + 1), "64 KiB"),
        (*(f"[capture]\nignore_paths = {['a.b.c'] * n}" for n in (128, 129)), "over 128"),
        (*(f"a = {nested(depth)}" for depth in (100, 10_000)), "not valid TOML"),
        (*("a." * depth + "a = 1" for depth in (100, 2000)), "500 dots"),
    ],
    ids=["size", "ignore_paths", "arrays", "keys"],
)
def test_a_marker_beyond_a_limit_is_named_and_stops_capture(world, within, beyond, cause):
    marker = world.project / ".ai-memory.toml"
    marker.write_bytes(beyond.encode())
    warning = prompt_hook(world)
    assert ".ai-memory.toml" in warning and cause in warning
    marker.write_bytes(within.encode())
    assert prompt_hook(world) == ""
    assert world.texts("prompt") == [GOAL]


def test_settings_beyond_the_limit_are_named_and_cost_no_prompt(world):
    world.data.mkdir()
    (world.data / "settings.toml").write_bytes(b"#" * (64 * KIB + 1))
    prompt_hook(world)
    assert world.texts("prompt") == [GOAL]
    assert "settings.toml is over the limit of 64 KiB" in refusal(world, "maintain")


@pytest.mark.parametrize(
    ("client", "name", "form"),
    [("claude-code", ".claude.json", '{"a": %s}'), ("codex", ".codex/config.toml", "a = %s")],
    ids=["JSON", "TOML"],
)
def test_an_agents_settings_beyond_a_limit_are_left_unchanged(world, client, name, form):
    path = world.home / name
    path.parent.mkdir(exist_ok=True)
    install = ("install-mcp", "--client", client)
    path.write_bytes((form % nested(50)).encode())
    assert "ai-memory" in world.run(*install).stdout
    path.write_bytes((form % nested(100_000)).encode())
    assert "It is unchanged" in refusal(world, *install)
    with path.open("wb") as file:
        file.truncate(64 * MIB + 1)
    assert "over 64 MiB" in refusal(world, *install)


# As Windows editors save them. Markers, settings, pages and hook entries are tested with theirs.


def from_notepad(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def test_a_memory_keeps_its_fields_when_notepad_saves_it(world):
    memory = remember(world, "Never serve the café menu from a cache.", "--pin")
    page = page_of(world, memory)
    page.write_bytes(from_notepad(page.read_text("utf-8").replace("a cache", "Redis")))
    [edited] = world.json("memories")
    assert edited["text"] == "Never serve the café menu from Redis."
    assert (edited["id"], edited["rule"], edited["pinned"]) == (memory["id"], True, True)
    assert edited["text"] in world.handoff()


def test_an_agents_own_memory_file_is_imported_as_notepad_saves_it(world):
    file = world.home / ".codex" / "memories" / "MEMORY.md"
    file.parent.mkdir(parents=True)
    file.write_bytes(from_notepad("## User preferences\n- Café menus in French\n- Short commits\n"))
    world.run("bridge", "import")
    assert texts(world) == ["Café menus in French", "Short commits"]


@pytest.mark.frozen
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_is_imported_as_powershell_saves_it(world, encoding):
    export = world.temp / "export.json"
    export.write_bytes('{\r\n"default": [{"key": "a", "value": "café"}]}\r\n'.encode(encoding))
    world.run("memory", "import", export)
    assert world.run("memory", "get", "a").stdout.strip() == "café"


@pytest.mark.frozen
def test_a_value_from_stdin_is_utf8_or_refused(world):
    for encoding in ("cp1252", "utf-16"):
        assert "UTF-8" in refusal(world, "memory", "store", "a", "-", stdin="café".encode(encoding))
    world.run("memory", "store", "a", "-", stdin=from_notepad("café"))
    assert world.run("memory", "get", "a").stdout.strip() == "café"


# Input that isn't as specified, but that other programs write or accept


COMMENTED = '{\n  // the theme that Ana likes\n  "theme": "dark" /* for now */\n}\n'
SETTINGS = {
    "gemini-cli": ".gemini/settings.json",
    "qwen-code": ".qwen/settings.json",
    "copilot-cli": ".copilot/settings.json",
}


@pytest.mark.parametrize("agent", SETTINGS)
def test_commented_settings_get_hooks_and_uninstall_names_the_backups(world, agent):
    def run(*words):
        return world.run(*words, "--agent", agent, "--apply").stdout

    (file := world.home / SETTINGS[agent]).parent.mkdir()
    file.write_text(COMMENTED)
    run("install-hooks")
    assert "session-start" in file.read_text() and "// the theme that Ana" in file.read_text()
    told = run("uninstall")
    assert file.read_text() == COMMENTED
    backups = [*file.parent.glob("*.bak-*")]
    assert backups and all(str(backup) in told for backup in backups)


def test_a_list_may_be_sent_as_text(world):
    steps = json.dumps(["Add the callback", "Test the refresh"])
    tool(world, "handoff_begin", summary="OAuth is half done.", next_steps=steps)
    told = world.handoff()
    assert "- Add the callback" in told and "- Test the refresh" in told


@pytest.mark.skipif(sys.platform != "linux", reason="limits the memory of a process")
def test_a_huge_transcript_of_zeros_is_passed_over_in_little_memory(world):
    import resource

    (file := world.home / ".claude" / "projects" / "shop" / "zeros.jsonl").parent.mkdir(
        parents=True
    )
    with file.open("wb") as zeros:
        zeros.truncate(300 << 20)
    limit = (resource.RLIMIT_DATA, (200 << 20, 200 << 20))
    done = world.run("import", "sessions", preexec_fn=lambda: resource.setrlimit(*limit))
    assert "memory" not in done.stderr.replace("ai-memory", "").lower()
    assert world.json("sessions") == []
