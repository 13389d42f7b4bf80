"""Coming from the Rust ai-memory: its data, its hooks and its commands."""

import base64
import contextlib
import json
import shutil
import time
import uuid

import pytest

import ai_memory
from tests.support.harness import snapshot
from tests.support.rust_store import Rust

SECRET = "ghp_" + "a1B2" * 9


@pytest.fixture
def rust(world):
    rust = Rust(world.folder / "rust")
    with contextlib.closing(rust.db):
        yield rust


def bring(world, rust, *flags):
    return world.json("import", "ai-memory", rust.folder, *flags)


def counts(report):
    return [report[kind] for kind in ("pages", "sessions", "handoffs")]


def test_everything_comes_over_once_redacted_and_its_files_stay_as_they_are(world, rust):
    rust.project("old-name", world.project)
    matter = "\ufeff---\r\ntitle: Money\r\ntags: [cart]\r\npinned: true\r\n---\r\n"
    rust.page("decisions/money.md", f"{matter}Keep integer cents. {SECRET}\r\n")
    rust.page("log-2026-05.md", "## [2026-05-01] stop | stop\n")
    source = rust.session(f"Fix the marmot rounding with {SECRET}")
    rust.session()
    rust.handoff(f"The totals are half converted. {SECRET}")
    rust.handoff("Started: something automatic", source=source)
    rust.handoff("Taken long ago", state="accepted")
    killed = world.folder / "killed"  # as its server leaves it, with all of that still in the WAL
    rust.folder = shutil.copytree(rust.folder, killed, ignore=shutil.ignore_patterns("*-shm"))
    assert (rust.folder / "db" / "memory.sqlite-wal").stat().st_size
    before = snapshot(rust.folder)

    def expected(word):
        return [{word: 1}, {word: 1, "skipped (no prompt)": 1}, {word: 2}]

    assert counts(bring(world, rust, "--dry-run")) == expected("to import")
    assert not world.data.exists()
    assert counts(bring(world, rust)) == expected("imported")
    page = world.json("read-page", "--path", "decisions/money.md")
    assert (page["title"], page["tags"], page["pinned"]) == ("Money", ["cart"], True)
    (hit,) = world.json("search", "marmot")
    assert hit["date"][:10] == time.strftime("%Y-%m-%d", time.gmtime(rust.clock / 1e6))
    session = world.session("codex")
    text = session.start()
    assert "half converted" in text and "Migrate the orders" in text and "half up" in text
    session.prompt("Go on.")
    listed = world.json("handoff", "--list")
    assert ["half converted" in e["title"] for e in listed if e["delivery"] == "taken"] == [True]
    assert counts(bring(world, rust)) == expected("already there")
    assert world.json("handoff", "--list") == listed
    assert not any(text.encode() in world.stored_bytes() for text in (SECRET, "file contents"))
    assert snapshot(rust.folder) == before and not [*world.temp.iterdir()]


def test_a_shared_data_directory_is_the_default_and_gains_no_wal_files(world):
    rust = Rust(world.data)
    rust.project("shop", world.project)
    rust.session("Fix the marmot rounding.")
    rust.db.close()
    before = snapshot(world.data / "db"), snapshot(world.data / "wiki")
    assert "import ai-memory" in world.run("init").stdout
    assert "1 session imported" in world.run("import", "ai-memory").stdout
    assert (snapshot(world.data / "db"), snapshot(world.data / "wiki")) == before


def test_a_later_import_brings_what_is_new_and_overwrites_no_edit(world, rust):
    rust.project("shop", world.project)
    session = rust.session("Fix the marmot rounding.")
    for name in ("changed", "edited", "deleted"):
        rust.page(f"{name}.md", "First.")
    bring(world, rust)
    (wiki,) = world.data.glob("pages/*")
    (wiki / "edited.md").write_text("Mine.")
    (wiki / "deleted.md").unlink()
    for name in ("changed", "edited"):
        rust.page(f"{name}.md", "Second.")
    rust.observe(session, "user-prompt", "Now the ocelot.")
    bring(world, rust)
    assert bring(world, rust)["pages"] == {"already there": 3}
    texts = {file.name[:11]: file.read_text().split()[-1] for file in wiki.glob("[!_]*.md")}
    assert texts == {"changed.md": "Second.", "edited.md": "Mine.", "edited.rust": "Second."}
    assert world.texts("prompt") == ["Fix the marmot rounding.", "Now the ocelot."]
    assert world.json("search", "ocelot") and world.handoff() == ""


def test_a_project_without_a_folder_is_found_from_the_checkout_of_its_name(world, rust):
    rust.project("Blog", world.folder / "gone")
    rust.page("notes/theme.md", "The marmot theme.")
    rust.handoff("The feed is half done.")
    bring(world, rust)
    assert world.json("search", "marmot") == [] and world.handoff() == ""
    blog = world.repository("blog", "https://example.com/me/site.git")
    assert world.json("search", "marmot", cwd=blog)
    assert "half done" in world.handoff(cwd=blog)
    rust.page("notes/later.md", "The ocelot theme.")
    assert bring(world, rust)["pages"] == {"imported": 1, "already there": 1}
    assert len(world.json("search", "theme", cwd=blog)) == 2
    other = world.repository("work/blog", "https://example.com/firm/news.git")
    assert world.json("search", "theme", cwd=other) == []


def test_projects_are_placed_by_their_sessions_and_respect_markers(world, rust):
    rust.project("shop")
    rust.session("Fix the marmot rounding.", cwd=world.project)
    rust.project("_global")
    rust.page("style.md", "Prefer tabs, says the marmot.")
    private = world.repository("private")
    (private / ".ai-memory.toml").write_text("[capture]\nenabled = false\n")
    rust.project("private", private)
    rust.session("The ocelot is confidential.")
    rust.project("shop", workspace="firm")
    rust.page("a.md", "The firm's marmot.")
    report = bring(world, rust)
    assert report["problems"] == ["private: capture is off there"]
    assert str(world.project) in [project["folder"] for project in report["projects"]]
    assert len(world.json("search", "marmot")) == 2 and b"ocelot" not in world.stored_bytes()
    assert world.json("read-page", "--project", "firm/shop", "--path", "a.md")


def test_our_own_record_of_a_session_and_our_later_work_come_first(world, rust):
    session = world.session()
    session.prompt("Fix the marmot rounding.")
    session.end()
    rust.project("shop", world.project)
    rust.session("Fix the marmot rounding.", id=uuid.UUID(session.fields["session_id"]).bytes)
    rust.handoff("Overtaken since.")
    assert bring(world, rust)["sessions"] == {"already there": 1}
    assert len(world.texts("prompt")) == 1 and "marmot" in world.handoff()


def test_a_wiki_alone_is_enough_and_bad_pages_are_named(world, rust):
    rust.project("old-name", world.project)
    rust.page("good.md", "The marmot.")
    rust.page("bad.md", "---\ntitle: [\n---\nText.")
    rust.db.close()
    (rust.folder / "db" / "memory.sqlite").write_bytes(b"not a database" * 100)
    done = world.run("import", "ai-memory", rust.folder, check=False)
    assert done.returncode == 1 and "cannot read" in done.stderr and "pages alone" in done.stderr
    (rust.folder / "db" / "memory.sqlite").unlink()
    done = world.run("import", "ai-memory", rust.folder)
    assert "1 page imported" in done.stdout and "bad.md: its front matter" in done.stderr
    assert world.json("search", "marmot")
    assert "has no wiki/" in world.run("import", "ai-memory", world.temp, check=False).stderr


def its_handlers(url):
    """Each form that its installer writes."""
    words = ["hook", "--event", "stop", "--agent", "claude-code", "--server-url", url]
    script = f"$env:AI_MEMORY_HOOK_URL='{url}'; & 'C:\\hooks\\stop.ps1'"
    encoded = base64.b64encode(script.encode("utf-16-le")).decode()
    commands = [
        f"'/opt/my tools/ai-memory' --data-dir /d {' '.join(words)} --auth-token t",
        f'"C:\\Program Files\\ai-memory.exe" {" ".join(words)}',
        f"AI_MEMORY_HOOK_URL={url} AI_MEMORY_AUTH_TOKEN=t /hooks/claude-code/stop.sh",
        f"bash -c 'AI_MEMORY_HOOK_URL='\\''{url}'\\'' /c/hooks/stop.sh'",
        f"powershell.exe -NoLogo -NoProfile -EncodedCommand {encoded}",
    ]
    return [{"command": "C:\\ai-memory.exe", "args": words}, *({"command": c} for c in commands)]


def write_hooks(world, handlers):
    groups = [{"matcher": "", "hooks": [{"type": "command", **handler}]} for handler in handlers]
    path = world.home / ".claude" / "settings.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"hooks": {"Stop": groups, "PreToolUse": groups[:-1]}}))
    return path


def test_install_hooks_replaces_every_form_of_its_entries_and_uninstall_leaves_them(world):
    other = {"command": "notify --server-url https://example.com ~/ai-memory/done"}
    path = write_hooks(world, [*its_handlers("http://127.0.0.1:49374"), other])
    before = path.read_bytes()
    world.run("uninstall", "--apply")
    assert path.read_bytes() == before
    world.run("install-hooks", "--agent", "claude-code", "--apply")
    hooks = json.loads(path.read_text())["hooks"]
    ours, kept = (group["hooks"][0] for group in hooks["Stop"])
    assert "--server-url" not in ours["args"] and kept["command"] == other["command"]
    assert "PreToolUse" not in hooks


def test_doctor_says_that_a_server_elsewhere_is_not_used(world):
    local = ("http://127.0.0.1:49374", "http://localhost:1/x", "http://[::1]:49374")
    handlers = [handler for url in local for handler in its_handlers(url)]
    handlers += [its_handlers(f"https://me:pw@host{n}.example:8/x")[n] for n in range(6)]
    write_hooks(world, handlers)
    findings = world.json("doctor", check=False)["findings"]
    found = [f for f in findings if f["check"] == "server url"]
    assert sorted(f["detail"].split()[0] for f in found) == [f"host{n}.example:8" for n in range(6)]
    assert all(f["level"] == "warning" and "not used" in f["detail"] for f in found)


def test_a_command_that_we_lack_says_what_to_use(world):
    done = world.run("--data-dir", world.data, "finalize-session", "--agent", "codex", check=False)
    assert done.returncode == 2 and "use `session end`" in done.stderr
    assert ai_memory.RUST_COMMANDS.keys().isdisjoint(ai_memory.COMMANDS)


def test_an_import_does_not_bring_back_what_was_purged(world, rust):
    text = "the marmot lives in vault nine"
    rust.project("shop", world.project)
    rust.page("note.md", f"Know that {text}.")
    rust.session(f"Note that {text}.")
    rust.handoff(f"We found that {text}.")
    world.run("forget", "--purge", "--text", text, "--confirm")
    assert counts(bring(world, rust)) == [{"imported": 1}] * 3
    assert b"marmot" not in world.stored_bytes()
    world.run("purge-project", "--confirm")
    assert counts(bring(world, rust)) == [{"skipped (purged)": 1}] * 3
    assert b"Know that" not in world.stored_bytes()
