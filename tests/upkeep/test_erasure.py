"""Purging a text or a project, so that nothing brings it back."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.harness import to_do_in
from tests.support.remembering import memories, page_of, remember, say, texts, tool
from tests.support.serving import Server, rpc
from tests.support.tasks import OAUTH, leave, listed
from tests.support.transcript_builders import Claude

RULE = "the zanzibar acquisition closes under the codename quokka, led by our Lisbon office."
CHINESE = "收购桑给巴尔公司的代号是短尾矮袋鼠。"


def transcript(world, *prompts):
    path = world.home / ".claude" / "projects" / "shop" / "old.jsonl"
    path.parent.mkdir(parents=True)
    common = {"type": "user", "cwd": str(world.project), "timestamp": "2026-01-05T10:00:00Z"}
    lines = (common | {"uuid": text, "message": {"content": text}} for text in prompts)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    ("prompt", "words"),
    [(f"Remember that {RULE}", ("zanzibar", "quokka")), (f"记住：{CHINESE}", ("桑给", "袋鼠"))],
    ids=["English", "Chinese"],
)
def test_a_purged_memory_leaves_no_byte_and_the_rest_stays(world, prompt, words):
    session = world.session()
    session.prompt(prompt)
    session.reply(f"Noted.\n{prompt.upper()}")
    session.prompt("Fix the cart total")
    session.reply("Fixed.")
    receiver = world.session("codex")
    receiver.start()
    receiver.prompt("Go on")
    world.run("session", "end", session.fields["session_id"], "--export-metrics")
    [memory] = memories(world)
    world.run("forget", memory["id"])
    assert (
        "agents' own transcripts"
        in world.run("forget", "--purge", "--confirm", memory["id"]).stdout
    )
    assert world.traces(*words) == []
    assert world.json("search", "cart total") and world.json("lint") == []
    assert "Fix the cart total" in world.run("handoff", memory["source_session"]).stdout


def test_no_transcript_import_page_or_copy_brings_purged_text_back(world):
    path = transcript(world, f"Remember that {RULE}", "Fix the cart")
    remember(world, RULE)
    say(world, f"Note: {RULE}")
    shutil.copytree(world.data / "journal", world.folder / "copy")
    world.run("forget", "--purge", "--confirm", "zanzibar")
    world.session(transcript_path=str(path)).reply("Done.")
    world.run("import", "sessions")
    world.run("write-page", "--path", "a.md", "--body", f"We heard that {RULE}")
    assert "was purged" in world.run("remember", RULE, check=False).stderr
    assert texts(world) == [] and world.traces("zanzibar") == []
    shutil.copytree(world.folder / "copy", world.data / "journal", dirs_exist_ok=True)
    shutil.rmtree(world.data / "local")
    world.run("init")
    world.run("maintain")
    assert world.traces("zanzibar") == []


def test_any_words_can_be_purged_but_only_on_purpose(world):
    say(world, "Log in as admin with correct horse battery staple and fix the cart")
    assert "--text" in world.run("forget", "--purge", "correct horse", check=False).stderr
    assert "6 letters" in world.run("forget", "--purge", "--text", "and", check=False).stderr
    world.run("forget", "--purge", "--confirm", "--text", "correct horse battery staple")
    assert world.traces("horse") == []
    assert world.texts("prompt") == ["Log in as admin with (erased) and fix the cart"]


def test_a_purged_project_is_gone_for_good_and_can_start_anew(world):
    path = transcript(world, "Plan the zanzibar launch")
    live = world.session(transcript_path=str(path))
    live.reply("Planned.")
    remember(world, RULE)
    world.run("write-page", "--path", "a.md", "--body", "Zanzibar notes")
    say(world, "Write the quokka post", cwd=world.repository("blog"))
    assert "--confirm" in world.run("purge-project", check=False).stderr
    assert world.traces("zanzibar")
    world.run("purge-project", "--confirm")
    world.run("import", "sessions")
    assert [project["name"] for project in world.json("projects")] == ["blog"]
    live.prompt("Fix the cart")
    live.reply("Fixed.")
    world.run("maintain")
    assert world.traces("zanzibar") == []
    assert "Fix the cart" in world.handoff() and world.json("search", "--all-projects", "quokka")


def test_a_few_words_that_another_memory_shares_are_purged_only_as_text(world):
    short, other = remember(world, "Use Postgres"), "Never use Postgres triggers for billing"
    remember(world, other, "--global")
    refusal = world.run("forget", "--purge", short["id"], check=False)
    assert refusal.returncode == 1 and other in refusal.stderr
    assert texts(world) == [other, "Use Postgres"]
    world.run("forget", "--purge", "--confirm", "--text", "Use Postgres")
    assert texts(world) == ["Never (erased) triggers for billing"]


@pytest.mark.parametrize(
    ("purged", "other"),
    [
        ("The parser is written in C#", "The parser is written in C++"),
        ("Never log the card number", "Never log the card number in production"),
    ],
)
def test_purging_one_memory_never_guts_another_unasked(world, purged, other):
    remember(world, other)
    refusal = world.run("forget", "--purge", remember(world, purged)["id"], check=False)
    assert other in refusal.stderr and texts(world) == sorted([purged, other])


@pytest.mark.frozen
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_words_leave_a_file_that_a_person_wrote(world, encoding):
    folder = page_of(world, remember(world, "A seed.")).parent
    files = (folder / "team.md", folder.parent / "rota.txt")
    for file in files:
        file.write_bytes("Zebulon Quartz is on call.\r\nCI is Buildkite.".encode(encoding))
    world.run("forget", "--purge", "--confirm", "--text", "Zebulon Quartz")
    left = {file.read_bytes().decode(encoding) for file in files}
    assert left == {"(erased) is on call.\r\nCI is Buildkite."}


def test_a_page_with_an_old_date_that_came_after_a_purge_survives_a_restore(world):
    remember(world, RULE)
    world.run("purge-project", "--confirm")
    world.run("write-page", "--path", "a.md", "--body", "---\ndate: 2024-03-14\n---\nOtters.")
    world.run("restore", "--from", world.json("backup")["path"], "--force")
    assert world.json("search", "otters")


PHRASE = "zanzibar acquisition"
SAID = "Mind the Zanzibar acquisition, and the otters."


@pytest.fixture
def purged(world):
    """A project with a page and a session, in which PHRASE may not be stored again."""
    say(world, "Fix the cart")
    world.run("write-page", "--path", "notes.md", "--body", "Amounts are pennies.")
    world.run("forget", "--purge", "--confirm", "--text", PHRASE)
    return world


def assert_kept_out(world):
    """Both at once, since a later pass might hide a leak, and after what is derived is made."""
    assert world.traces("zanzibar") == []
    world.run("maintain")
    assert "zanzibar" not in world.handoff().lower()
    assert world.traces("zanzibar") == []


# Tool: its calls. It may refuse one, or store the rest of it.
WRITING_CALLS = {
    "handoff_begin": [
        {"summary": SAID},
        {"summary": f"{'So far so good. ' * 4}The {PHRASE} is where the title is cut."},
        {"summary": "Half done.", "next_steps": [SAID], "open_questions": [SAID]},
        {"summary": "Half done.", "files_touched": [f"docs/{PHRASE}.md"]},
    ],
    "feedback": [{"path": "notes.md", "signal": "stale", "reason": SAID}],
    "write_page": [
        {"path": "a.md", "body": f"# {SAID}", "tags": [PHRASE]},
        {"path": "b.md", "body": "Otters.", "title": SAID},
        {"path": "c.md", "body": f"---\n# {SAID}\n{PHRASE}: 1\nstatus: [{PHRASE}]\n---\nOtters."},
        {"path": "zanzibar-acquisition.md", "body": "Otters."},
    ],
    "usage": [
        {"action": "store", "key": "a", "value": SAID},
        {"action": "store", "key": "b", "value": {"status": SAID, PHRASE: 1}},
        {"action": "store", "key": PHRASE, "value": "Otters."},
        {"action": "store", "key": "c", "value": "Otters.", "namespace": PHRASE},
    ],
    "remember": [{"text": SAID}, {"text": SAID, "scope": "global"}, {"text": "Otters."}],
}


@pytest.mark.parametrize("name", WRITING_CALLS)
def test_no_tool_stores_purged_text(purged, name):
    calls = [rpc("tools/call", name=f"memory_{name}", arguments=a) for a in WRITING_CALLS[name]]
    replies = purged.run("mcp", stdin="\n".join(map(json.dumps, calls)).encode()).stdout
    assert len(replies.splitlines()) == len(calls)
    assert_kept_out(purged)
    assert purged.traces("otters")
    assert [finding for finding in purged.json("lint") if finding["kind"] == "unreadable"] == []


def test_no_hook_stores_purged_text(purged):
    head = purged.project / ".git" / "HEAD"
    head.write_bytes(b"ref: refs/heads/zanzibar-acquisition\n")
    session = purged.session()
    session.start()
    session.prompt(f"From now on, always {SAID}")
    session.shell(f"make '{PHRASE}'", f"Error: {SAID}", status=1)
    session.edit("docs/zanzibar-acquisition.md")
    session.plan({SAID: "pending"})
    session.tool("Agent", {"content": SAID}, subagent_type=PHRASE, description=SAID)
    session.tool("AskUserQuestion", {"answers": {SAID: SAID}}, questions=[{"question": SAID}])
    session.send("stop-failure", error="server_error", last_assistant_message=SAID)
    session.reply(SAID)
    session.send("session-end", reason=SAID)
    head.write_bytes(b"ref: refs/heads/main\n")
    assert_kept_out(purged)
    assert "(erased), and the otters" in purged.run("handoff", session.fields["session_id"]).stdout


def test_no_route_of_the_server_stores_purged_text(purged):
    with Server(purged) as server:
        session = server.work(purged.project, SAID, SAID).fields["session_id"]
        address = f"/web/w/default/shop/handoff/{session}/edit"
        assert server.post(address, f"text=Edited. {SAID}".encode()).status == 303
        assert "Edited. Mind the (erased), and the otters." in purged.run("handoff").stdout
    assert_kept_out(purged)


def test_no_import_stores_purged_text(purged):
    export = purged.folder / "values.json"
    export.write_text(json.dumps({"arch": [{"key": "plan", "value": SAID}]}))
    purged.run("memory", "import", export)
    own = Path(purged.json("bridge", "status")["file"])
    own.parent.mkdir(parents=True)
    own.write_text(f"- {SAID}\n- Builds need Java 21\n")
    purged.run("bridge", "import")
    assert_kept_out(purged)
    assert texts(purged) == ["Builds need Java 21"]
    assert purged.json("memory", "list")[0]["value"] == "Mind the (erased), and the otters."


def hold_one_of_everything(world):
    session = world.session()
    session.prompt("Fix the cart total. Never use floats for money.")
    session.plan({"Round once": "completed", "Add tests": "in_progress"})
    session.tool("TaskCreate", {"task": {"id": "1"}}, subject="Tell the team")
    session.tool("TaskUpdate", taskId="1", status="completed")
    session.shell("make test", "2 passed")
    session.send("interrupt")
    session.end()
    for text in ("Always squash merges.", "Never squash merges."):
        remember(world, text)
    runbook = remember(world, "The runbook is at https://example.com/runbook")
    tool(world, "feedback", path=runbook["path"], signal="not_helpful")
    world.run("write-page", "--path", "a.md", "--body", "---\nexpires_at: 2020-01-01\n---\nOtters.")
    world.run("memory", "store", "style", "REST")
    world.run("consolidate")


def structure_of(world):
    """What the store says that rests on the names of fields, or on values from a fixed list."""
    pages = (p for p in world.data.glob("pages/shop-*/**/*.md"))
    matters = {page: yaml.safe_load(page.read_text("utf-8").split("---\n")[1]) for page in pages}
    restored = world.json("session", "restore")
    return {
        "front matter": {page.name: matter.keys() for page, matter in matters.items()},
        "tasks": (restored["tasks"], to_do_in(restored["context"])),
        "memories": memories(world, "--all"),
        "values": world.json("memory", "list"),
        **{name: world.json(name) for name in ("changes", "sessions", "stats", "lint")},
    }


@pytest.mark.parametrize(
    "words",
    [
        "completed in_progress interrupt not_helpful superseded consolidate claude-code",
        "feedback reference procedural semantic",
        "confidence confirmed expires_at source_words superseded_by session_id namespace",
    ],
    ids=["values in logs", "values in front matter", "keys"],
)
def test_purging_a_word_that_the_format_uses_too_erases_only_what_was_said(world, words):
    hold_one_of_everything(world)
    blog = world.repository("blog")
    say(world, f"Explain {', '.join(words.split())}.", cwd=blog)
    before = structure_of(world)
    for word in words.split():
        world.run("forget", "--purge", "--confirm", "--text", word)
    after = structure_of(world)
    assert [name for name in before if after[name] != before[name]] == []
    erased = ", ".join("(erased)" for _ in words.split())
    assert f"Explain {erased}." in world.texts("prompt")


def test_the_words_of_a_person_leave_front_matter_under_any_key(world):
    matter = f"status: {PHRASE}\nkind: {PHRASE}\ntags: [{PHRASE}]\n{PHRASE}: soon  # {PHRASE}\n"
    folder = page_of(world, remember(world, "A seed.")).parent
    (folder / "deal.md").write_bytes(f"---\n{matter}pinned: true\n---\nOtters.\n".encode())
    world.run("forget", "--purge", "--confirm", "--text", PHRASE)
    assert world.traces("zanzibar") == []
    assert world.json("read-page", "--path", "memories/deal.md")["pinned"]


# `session erase` takes one session out of the store, and leaves the others


def test_its_log_its_page_and_its_rule_go_and_its_transcript_brings_nothing_back(world):
    leave(world, OAUTH)
    log = Claude(world)
    log.prompt("Remember that the zanzibar deal closes in May.")
    log.reply("Noted: zanzibar.")
    log.hooks.end()
    world.run("maintain")
    assert texts(world)
    refused = world.run("session", "erase", log.id, check=False)
    assert "--confirm" in refused.stderr and world.traces("zanzibar")
    world.run("session", "erase", log.id, "--confirm")
    assert world.traces("zanzibar") == []
    world.run("import", "sessions")
    log.hooks.start("resume")
    world.run("maintain")
    assert world.traces("zanzibar") == []
    assert [entry["title"] for entry in world.json("sessions")] == [OAUTH]


def test_a_session_that_continued_it_keeps_only_its_own_words(world):
    leave(world, "Draft the zanzibar contract")
    erased = listed(world, "Draft")["id"]
    leave(world, "continue", "The signature page is ready.", agent="codex")
    world.run("maintain")
    world.run("session", "erase", erased, "--confirm")
    assert "The signature page is ready." in world.handoff("claude-code")
    assert len(world.json("search", "signature")) == 1 and world.json("lint") == []
    assert world.traces("zanzibar") == []


def test_an_unknown_or_empty_id_erases_nothing(world):
    leave(world, OAUTH)
    for wanted in ("0badc0de", ""):
        assert world.run("session", "erase", wanted, "--confirm", check=False).returncode
    assert OAUTH in world.handoff()
