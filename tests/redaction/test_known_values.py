"""A value once seen to be secret is not stored again in any wording, and earlier copies go."""

import json
import os
import subprocess
import tarfile
from urllib.parse import quote

import pytest

from tests.support.harness import traces
from tests.support.remembering import remember, tool
from tests.support.repositories import git, new_repository
from tests.support.syncing import GIT, needs_git, two_machines
from tests.support.tasks import OAUTH, leave
from tests.support.transcript_builders import BUILDERS, Claude

# Nothing in its form gives it away, so only having learned it keeps it out.
VALUE = "marble-coffee-monkey"
TELLING = f"DB_PASSWORD={VALUE}"
REPEAT = f"The server accepts {VALUE} now."
RANDOM = "q7Zx2LmP9vKd4RtY8wNb3HcF"


def assert_gone(world, value=VALUE):
    world.run("maintain")
    assert traces(world.data, value) == []


def from_a_file(name):
    def teach(session):
        (session.world.project / name).write_text(f"PORT=80\nexport {TELLING}\n")
        session.prompt("Look around")

    return teach


TEACHERS = {
    "prompt": lambda s: s.prompt(f"Use {TELLING} for staging"),
    "private": lambda s: s.prompt(f"Log in with <private>{VALUE}</private> please"),
    "url": lambda s: s.prompt(f"Try postgres://app:{VALUE}@db.internal/shop"),
    "command": lambda s: s.shell(f"mysql --password={VALUE} shop"),
    "output": lambda s: s.shell("cat config/prod.env", f"PORT=80\n{TELLING}\n"),
    "json output": lambda s: s.shell("vault read db", f'{{\n  "password": "{VALUE}",\n}}'),
    "failed output": lambda s: s.shell("env; false", f"{TELLING}\nboom", status=1),
    "heredoc": lambda s: s.shell(f"cat > prod.conf <<EOF\n{TELLING}\nEOF"),
    "write": lambda s: s.tool("Write", file_path="deploy/prod.env", content=f"{TELLING}\n"),
    "edit": lambda s: s.tool("Edit", file_path="a.ini", old_string="x", new_string=TELLING),
    "reply": lambda s: s.reply(f"I set {TELLING} there."),
    ".env": from_a_file(".env"),
    ".env.local": from_a_file(".env.local"),
    "variable": lambda s: s.world.session(env={"DB_PASSWORD": VALUE}).start(),
}


def test_the_value_is_stored_while_nothing_has_shown_it_to_be_secret(world):
    leave(world, OAUTH, REPEAT)
    assert world.texts("reply") == [REPEAT]


@pytest.mark.parametrize("teacher", TEACHERS)
def test_wherever_it_was_seen_another_agent_in_another_project_cannot_repeat_it(world, teacher):
    (session := world.session()).prompt(OAUTH)
    TEACHERS[teacher](session)
    leave(world, "Check the login", REPEAT, "codex", cwd=world.repository("depot"))
    assert traces(world.data, VALUE) == []
    assert "The server accepts [REDACTED] now." in world.texts("reply")


def test_it_is_learned_from_a_file_that_the_agent_read(world):
    log = Claude(world)
    log.prompt(OAUTH)
    log.result(log.call("Read", file_path=str(world.project / "k8s/db.yml")), f"1\t{TELLING}")
    log.reply(REPEAT)
    log.read()
    assert traces(world.data, VALUE) == [] and world.texts("reply")


def use_everywhere(world, value):
    (world.project / ".git" / "HEAD").write_text(f"ref: refs/heads/try-{value}\n")
    session = world.session()
    session.prompt(f"Does {value} work?")
    session.prompt(f"From now on, try {value} first.")
    session.shell(f"./login {value}", f"1 passed with {value}")
    session.shell("make check", f"Error: {value}: not found", status=2)
    session.shell(f"git commit -m 'Drop {value}'", f"[main 1a2b3c4] Drop {value}")
    session.edit(f"notes/{value}.txt")
    session.plan({f"Rotate {value}": "pending"})
    session.tool("Task", description=f"Find {value}", prompt=f"Find {value}")
    session.tool("WebFetch", url=f"https://example.com/?q={value}")
    session.send("post-compact", compact_summary=f"We tried {value}.")
    session.send("stop-failure", error="unknown", last_assistant_message=f"Bad {value}")
    session.reply(f"`{value.upper()}` is accepted.")
    session.end()
    remember(world, f"Staging takes {value}.")
    tool(world, "write_page", path="notes/login.md", body=f"# On {value}\nUse it.", tags=[value])
    world.run("memory", "store", "login", f"with {value}")
    world.run("search", value)
    world.run("maintain")


@pytest.mark.parametrize("learned", ["before", "after"])
def test_it_is_in_no_file_whichever_way_it_came(world, learned):
    if learned == "after":
        use_everywhere(world, VALUE)
        assert traces(world.data, VALUE)
    leave(world, f"Use {TELLING}")
    if learned == "before":
        use_everywhere(world, VALUE)
    assert_gone(world)
    assert world.json("search", "staging")


def test_an_earlier_copy_is_told_to_nobody_even_before_it_is_swept(world):
    remember(world, f"Always try {VALUE} first.")
    leave(world, f"Does {VALUE} work?", REPEAT)
    world.run("maintain")
    world.session(cwd=world.repository("depot")).prompt(f"Use {TELLING}")
    told = {"start": world.handoff(), "tool": json.dumps(tool(world, "query", query="accepts"))}
    for line in ("handoff --full", "handoff --export -", "sessions", "log", "memories", "rules"):
        told[line] = world.run(*line.split()).stdout
    told["search"] = world.run("search", "accepts").stdout
    assert [way for way, text in told.items() if VALUE in text] == []


def test_a_backup_has_no_earlier_copy(world):
    leave(world, OAUTH, REPEAT)
    world.session().prompt(f"Use {TELLING}")
    with tarfile.open(world.json("backup")["path"]) as archive:
        packed = b"".join(archive.extractfile(m).read() for m in archive if m.isfile())
    assert b"The server accepts" in packed and VALUE.encode() not in packed


def test_it_is_known_when_quoted_escaped_or_in_an_address(world):
    value = "tulip&gar/den+x"
    session = world.session()
    session.prompt(f"Use DB_PASSWORD='{value}'")
    spellings = (quote(value, safe=""), r"tulip\&gar\/den+x", f"**{value}**", value.upper())
    session.reply("\n".join(f"I tried {spelling} there." for spelling in spellings))
    assert traces(world.data, "tulip") == [] and world.texts("reply")[0].count("I tried") == 4


def test_an_everyday_word_is_blanked_in_its_own_session_only(world):
    leave(world, "Use DB_PASSWORD=sunshine", "It accepts sunshine.")
    leave(world, "Draw the sunshine icon")
    world.run("maintain")
    assert "It accepts [REDACTED]." in world.texts("reply")
    assert "Draw the sunshine icon" in world.texts("prompt")


def test_the_parts_of_a_private_remark_are_not_stored_when_repeated(world):
    leave(world, "Book it <private>for Zebedee Quill, card 4821</private>", "Quill pays by 4821.")
    assert world.texts("reply") == ["[REDACTED] pays by [REDACTED]."]


def test_a_tag_that_is_only_named_hides_nothing_and_an_open_one_is_told_of(world):
    named = "The C++ class has a <private> section; fix the getter"
    (session := world.session()).prompt(named)
    notice = session.notice("user-prompt-submit", prompt="Log in. <private>I am Zebedee")
    assert "not closed" in notice
    assert named in world.texts("prompt") and traces(world.data, "zebedee") == []


def test_no_files_name_comes_from_what_was_said(world):
    leave(world, "From now on, feed the zebracorn first.")
    remember(world, "The zebracorn eats at noon.")
    world.run("maintain")
    assert len([*world.data.glob("pages/*/*/*.md")]) >= 3
    assert [path for path in world.data.rglob("*") if "zebracorn" in path.name] == []


@needs_git
def test_a_random_string_stays_only_if_git_knows_it(world):
    public, app = RANDOM[::-1], new_repository(world, "app")
    (app / "ids.txt").write_text(public)
    git(world, app, "add", "ids.txt")
    git(world, app, "commit", "-m", "Add")
    (app / "untracked.txt").write_text(RANDOM)
    commit = (app / ".git" / "refs" / "heads" / "main").read_text().strip()
    world.env["PATH"] += os.pathsep + os.path.dirname(GIT)
    said = "Compare {} with {}, then {} and {}"
    leave(world, said.format(commit, public, RANDOM, commit[::-1]), cwd=app)
    assert world.texts("prompt") == [said.format(commit, public, "[REDACTED]", "[REDACTED]")]


@pytest.mark.parametrize("value", [VALUE, "sunshine", RANDOM, "Sunset7232"])
@pytest.mark.parametrize("builder", BUILDERS)
def test_learning_doubles_no_event_between_hook_transcript_and_import(world, builder, value):
    log = builder(world)
    turns = [(f"Does {value} work?", f"{value} fails."), (f"Use DB_PASSWORD={value}", "It works.")]
    log.hooks.start()
    for prompt, reply in turns:  # the transcript lags, so it is read once the value is known
        log.hooks.prompt(prompt)
        log.hooks.reply(reply)
    for prompt, reply in turns:
        log.prompt(prompt)
        log.reply(reply)
    log.hooks.end()
    for step in ("maintain", "import sessions", "lose local", "import sessions"):
        if step == "lose local":
            (world.data / "local").rename(world.folder / "lost")
        else:
            world.run(*step.split())
        counts = [len({e["id"] for e in world.events(kind)}) for kind in ("prompt", "reply")]
        assert counts == [2, 2], step
    assert value == "sunshine" or traces(world.data, value) == []


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_value_learned_elsewhere_in_mid_turn_doubles_nothing(world, builder):
    log = builder(world)
    log.hooks.prompt(f"Does {VALUE} work?")
    log.prompt(f"Does {VALUE} work?")
    world.session(cwd=world.repository("depot")).prompt(f"Use {TELLING}")
    world.run("maintain")
    log.reply(REPEAT)
    log.hooks.reply(REPEAT)
    log.hooks.end()
    assert_gone(world)
    told = world.run("handoff", log.id, "--full").stdout
    assert told.count("> Does [REDACTED] work?") == told.count("The server accepts") == 1


@pytest.mark.parametrize("builder", BUILDERS)
def test_an_import_keeps_no_copy_from_before_the_value_was_named(world, builder):
    for prompt in (f"Does {VALUE} work?", f"Use {TELLING}", f"And {VALUE} again?"):
        builder(world).prompt(prompt)
    world.run("import", "sessions")
    assert traces(world.data, VALUE) == [] and len(world.json("sessions")) == 3


# What leaves the machine

TOKEN = "ghp_" + "R8x2Lq9ZtV4mKc7NbW3yHd6PfJ1sGa5UeT0o"


@pytest.fixture
def machines(tmp_path, runtime):
    if not GIT:
        pytest.skip("needs git")
    return two_machines(tmp_path.resolve(), runtime)


def in_remote(machine):
    command = [GIT, "-C", machine.remote, "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.check_output(command, env=machine.env)


@pytest.mark.frozen
def test_sync_holds_back_and_names_each_file_with_a_secret_until_it_is_clean(machines):
    desktop, laptop = machines
    leave(desktop, f"Use {TELLING}")
    desktop.run("maintain")
    folder = next(desktop.data.glob("pages/shop-*"))
    files = {
        "token.md": f"# Deploy\nUse {TOKEN}.".encode(),
        "matter.md": f"---\ntitle: Deploy\nnote: {TOKEN}\n---\nHello.".encode(),
        "known.md": REPEAT.encode(),
        "private.md": b"Call <private>Zebedee</private>.",
        "prod.env": b"API_SECRET=Lantern2005x\n",
        "wide.txt": TOKEN.encode("utf-16"),
        "dump.bin": b"\0\1" + TOKEN.encode(),
        "long.md": b"All is well.\n" * 20_000 + TOKEN.encode(),
        f"{TOKEN}.md": b"Hello.",
    }
    for name, data in (files | {"clean.md": b"Otters."}).items():
        (folder / name).write_bytes(data)
    held = {path.rpartition("/")[2] for path in desktop.sync()["held_back"]}
    assert held >= files.keys() - {f"{TOKEN}.md"} and len(held) == len(files)
    sent = in_remote(desktop)
    assert [w for w in (TOKEN, VALUE, "Zebedee", "Lantern2005x") if w.encode() in sent] == []
    (folder / "token.md").write_text("# Deploy\nAsk Ana.")
    assert "prod.env" in desktop.run("sync").stdout
    laptop.sync()
    assert laptop.pages().keys() & {*files, "clean.md"} == {"token.md", "clean.md"}


def test_a_secret_added_to_a_synced_page_is_not_sent_and_costs_neither_side_its_page(machines):
    desktop, laptop = machines
    tool(desktop, "write_page", path="deploy.md", body="Ask Ana.")
    desktop.sync()
    laptop.sync()
    (page := next(desktop.data.glob("pages/*/deploy.md"))).write_text(f"Use {TOKEN}.")
    next(laptop.data.glob("pages/*/deploy.md")).write_text("Ask Bob.")
    for machine in (desktop, laptop, desktop, desktop):
        machine.sync()
    assert TOKEN.encode() not in in_remote(desktop) and traces(page.parent, TOKEN)
    assert laptop.pages()["deploy.md"] == b"Ask Bob."


def test_sync_holds_back_nothing_of_our_own(machines):
    desktop, laptop = machines
    use_everywhere(desktop, VALUE)
    awkward = [f"Use {TELLING}", f"Authorization: Bearer {TOKEN}", "Reset the password:", RANDOM]
    awkward += ["The token", "api_key =", "A <private> section", "Hi <private>there", "secret: |"]
    session = desktop.session()
    for text in awkward:
        session.prompt(text)
        session.shell(f"login --token {text}", text, status=1)
        session.reply(text)
        leave(desktop, text, text)
    session.end()
    remember(desktop, f"The password is {VALUE}")
    desktop.run("memory", "store", "token", "is kept in the vault")
    desktop.run("maintain")
    assert desktop.sync()["held_back"] == laptop.sync()["held_back"] == []
    assert len(laptop.json("sessions")) == len(desktop.json("sessions")) > len(awkward)
    assert VALUE.encode() not in in_remote(desktop)


def test_a_copy_that_arrives_from_another_machine_goes_too(machines):
    desktop, laptop = machines
    leave(desktop, f"Use {TELLING}")
    leave(laptop, OAUTH, REPEAT)
    for machine in (desktop, laptop, desktop, laptop, desktop):
        assert machine.sync()["held_back"] == []
    assert traces(desktop.data / "journal", VALUE) == traces(desktop.data / "pages", VALUE) == []
    assert len(desktop.json("sessions")) == len(laptop.json("sessions")) == 2


def test_an_export_of_values_has_no_known_value(world):
    world.run("memory", "store", "login", f"with {VALUE}")
    world.run("memory", "store", "style", "REST")
    world.session().prompt(f"Use {TELLING}")
    exported = world.run("memory", "export").stdout
    assert VALUE not in exported and "REST" in exported


def test_rules_written_into_the_repository_have_no_secret(world):
    rule = remember(world, "Always ask Ana.")
    page = world.data / "pages" / rule["project"] / rule["path"]
    page.write_text(page.read_text().replace("ask Ana", f"deploy with {TOKEN}"))
    world.run("rules", "--write")
    assert traces(world.project, "Always deploy") and traces(world.project, TOKEN) == []


def test_an_exported_task_leaves_out_an_earlier_request_on_other_work(world):
    session = world.session()
    for prompt in ("Draft a letter to my landlord about the zebracorn", OAUTH):
        session.prompt(prompt)
        session.reply("Done.")
    exported = world.json("handoff", "--export", "-")
    assert OAUTH in exported["text"] and "landlord" not in exported["text"]
    assert "--full" in exported["held_back"][0]
    assert "landlord" in world.json("handoff", "--export", "-", "--full")["text"]


def test_a_table_of_long_names_under_a_telling_word_is_read_in_time(world):
    """A pattern once took minutes over such names, so the hook gave up and lost the reply."""
    name = "TestListOrphanedSessionStates_RecentSessionNotOrphanedOrEvenOlderThanThat_with_more"
    leave(world, "Run the tests", f"| Token | Result |\n| {name.lower()} | ok |\n| {name} | ok |")
    assert name in world.texts("reply")[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("  secret: shop-tls-cert", "shop-tls-cert"),
        ('  "resetPassword": "Send reset link",', "Send reset link"),
        ('AUTH: "oauth2-proxy"', "oauth2-proxy"),
    ],
)
def test_a_name_or_a_label_in_a_file_that_was_read_stays_in_the_users_rules(world, line, words):
    remember(world, rule := f"Never change {words} here.")
    session = world.session()
    session.prompt("Read the settings")
    session.shell("cat values.yaml", f"tls:\n{line}\n")
    world.run("maintain")
    assert [each["text"] for each in world.json("rules")] == [rule]


def test_everyday_words_of_a_private_remark_stay_in_the_users_rules(world):
    remember(world, rule := "Always check authentication on ubuntu22.04 before 2027-03-01.")
    leave(world, "Fix it <private>Acme hates authentication on ubuntu22.04 by 2027-03-01</private>")
    world.run("maintain")
    assert [each["text"] for each in world.json("rules")] == [rule]


@pytest.mark.parametrize("value", ["plumtiger77", "MyDogRex", "xkqzvbnmwp", "winter_canyon"])
@pytest.mark.parametrize("place", ["", "api/.env:", ".env:3:"])
def test_a_password_that_a_search_printed_is_known(world, place, value):
    session = world.session()
    session.prompt("Find the setting")
    session.shell("grep -r DB_ .", f"{place}DB_PASSWORD={value}\n")
    leave(world, "Connect", f"It connects with {value} fine.")
    assert_gone(world, value)


def test_a_name_with_a_number_is_no_password(world):
    leave(world, prompt := "Rename widget118 to shard0003 in build2024")
    assert world.texts("prompt") == [prompt]


@needs_git
def test_sync_holds_back_a_page_with_a_bare_key(tmp_path, runtime):
    desktop, _ = two_machines(tmp_path.resolve(), runtime)
    desktop.run("write-page", "--path", "a.md", "--body", "Plain.")
    [page] = desktop.data.glob("pages/*/a.md")
    page.with_name("b.md").write_text(f"I rotated it, the new one is {RANDOM}\n")
    assert [path.rpartition("/")[2] for path in desktop.sync()["held_back"]] == ["b.md"]


def test_a_dotenv_file_as_powershell_saves_it_is_read(world):
    (world.project / ".env").write_text(f"{TELLING}\r\n", "utf-16")
    leave(world, "Connect", REPEAT)
    assert_gone(world)
