"""The commands that report on a store, and how the command line fails."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import ai_memory
from tests.support.harness import BINARY, ROOT, WINDOWS
from tests.support.remembering import tool

COMMANDS = "init install-hooks uninstall run handoff status doctor audit-contamination bench hook"
GO_ON = "Continue, and translate the footer into Welsh."


def work(world, prompt, agent="claude-code", cwd=None, edits=()):
    session = world.session(agent, cwd)
    session.prompt(prompt)
    for path in edits:
        session.edit(path)
    session.end()
    return session


def take_handoff(world, prompt=GO_ON):
    session = world.session("codex")
    handoff = session.start()
    session.prompt(prompt)
    session.end()
    return handoff


def listed(world, **options):
    return {entry["title"]: entry for entry in world.json("handoff", "--list", **options)}


def test_handoff_shows_what_the_next_session_gets_without_consuming_it(world):
    work(world, "Rename the 請求 module → billing 🚀")
    shown = world.run("handoff").stdout.replace("\r\n", "\n").strip()
    assert "Rename the 請求 module → billing 🚀" in shown
    assert world.json("handoff")["handoff"]["text"] == shown
    assert world.handoff() == shown


def test_handoff_shows_the_latest_when_none_is_pending_and_says_so(world):
    work(world, "Rename the billing module.")
    tool(world, "handoff_accept")
    done = world.run("handoff")
    assert "billing module" in done.stdout
    assert "--use" in done.stderr


def test_the_list_has_this_projects_sessions_newest_first_with_their_state(world):
    work(world, "Rename the billing module.")
    take_handoff(world)
    work(world, "Write the blog post.", cwd=world.repository("blog"))
    world.session().end()
    entries = world.json("handoff", "--list")
    assert [(entry["agent"], entry["state"], entry["title"]) for entry in entries] == [
        ("codex", "pending", "Rename the billing module."),  # the task that it continues
        ("claude-code", "delivered", "Rename the billing module."),
    ]
    rows = world.run("handoff", "--list").stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == [entry["id"] for entry in entries]


def test_use_makes_a_delivered_handoff_pending_once_more(world):
    work(world, "Rename the billing module.")
    take_handoff(world)
    world.run("handoff", "--use", listed(world)["Rename the billing module."]["id"])
    handoff = take_handoff(world, "Continue.")
    assert handoff.startswith("ai-memory: pending handoff from claude-code")
    assert "billing module" in handoff
    assert listed(world)["Rename the billing module."]["state"] == "delivered"


def test_use_brings_a_handoff_over_from_another_checkout(world):
    first, second = (world.repository(n, "git@example.com:a/b.git") for n in ("first", "second"))
    source = work(world, "Rename the billing module.", cwd=first)
    assert "billing" not in world.handoff(cwd=second)
    chosen = world.json("handoff", "--use", source.fields["session_id"], cwd=second)
    assert chosen["handoff"]["state"] == "pending"
    assert "billing module" in world.handoff(cwd=second)


def test_the_command_at_the_end_of_a_handoff_reads_what_was_left_out(world):
    session = world.session()
    session.prompt("Port the importers.")
    session.plan({f"Port importer number {n} to the new parser": "pending" for n in range(10, 22)})
    world.env["AI_MEMORY_HANDOFF_BUDGET"] = "600"
    handoff = world.handoff()
    assert handoff.count("importer number") < 12
    arguments = re.search(r"`ai-memory (handoff [^`]+)`", handoff)[1].split()
    assert world.run(*arguments).stdout.count("importer number") == 12


def test_another_projects_session_is_shown_and_chosen_by_its_id_but_not_made_pending_here(world):
    blog = world.repository("blog")
    work(world, "Write the blog post.", cwd=blog)
    [entry] = listed(world, cwd=blog).values()
    assert "Write the blog post." in world.run("handoff", entry["id"]).stdout
    done = world.run("handoff", entry["id"], "--project", "shop", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert entry["id"] in done.stderr and "--list" in done.stderr
    assert "in blog" in world.run("handoff", "--use", entry["id"]).stdout
    assert "blog post" not in world.handoff("codex")


def test_reports_work_before_init_and_create_nothing(world):
    assert "No session" in world.run("handoff").stdout
    assert world.json("handoff") == {"handoff": None}
    assert world.json("handoff", "--list") == []
    assert world.json("status")["counts"] == {"projects": 0, "sessions": 0, "events": 0}
    assert world.json("audit-contamination")["findings"] == []
    assert not world.data.exists()


def test_status_counts_what_is_stored_and_knows_which_agents_have_hooks(world):
    world.run("install-hooks", "--agent", "codex", "--apply")
    work(world, "Rename the billing module.")
    work(world, "Write the blog post.", cwd=world.repository("blog"))
    status = world.json("status")
    assert status["version"] == ai_memory.__version__
    assert os.path.samefile(status["data_dir"], world.data)
    assert (status["counts"]["projects"], status["counts"]["sessions"]) == (2, 2)
    assert status["project"].items() >= {"name": "shop", "pending_handoffs": 1}.items()
    assert [a["agent"] for a in status["agents"] if a["hooks_installed"]] == ["codex"]
    assert [a["agent"] for a in status["agents"] if a["last_event"]] == ["claude-code"]
    said = world.run("status").stdout
    assert all(fact in said for fact in (str(world.data), "2 projects", "shop", "1 pending"))


def test_status_says_when_capture_is_off(world):
    (world.project / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = false\n")
    assert "capture is off" in world.run("status").stdout


def test_the_flag_wins_over_the_variable_on_either_side_of_the_command(world):
    flag = ["--data-dir", world.folder / "other"]
    for arguments in ([*flag, "status"], ["status", *flag]):
        assert world.json(*arguments)["data_dir"].endswith(str(world.folder / "other"))


def test_the_audit_passes_ordinary_work_across_projects(world):
    blog = world.repository("blog")
    work(world, "Write the blog post.", cwd=blog, edits=["post.md"])
    work(world, "Rename the billing module.", edits=["billing.py", blog / "post.md"])
    config = b'[remote "origin"]\n\turl = git@example.com:team/shop.git\n'
    (world.project / ".git" / "config").write_bytes(config)
    assert "billing module" in take_handoff(world)
    assert world.json("audit-contamination")["findings"] == []


def test_the_audit_finds_a_log_filed_under_another_project(world):
    work(world, "Rename the billing module.")
    stray = work(world, "Write the blog post.", cwd=world.repository("blog")).fields["session_id"]
    [log] = world.data.glob(f"journal/*/*/*{stray}.jsonl")
    [shop] = (folder for folder in world.data.glob("journal/*/*") if folder != log.parent)
    shutil.copy(log, shop)
    done = world.run("audit-contamination", "--json", check=False)
    [finding] = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert (finding["project"], finding["session"]) == (shop.parent.name, log.stem)
    assert log.parent.parent.name in finding["problem"]


def test_the_audit_finds_a_session_that_worked_only_on_another_project(world):
    blog = world.repository("blog")
    work(world, "Write the blog post.", cwd=blog)
    stray = work(world, "Fix the typo in the post.", edits=[blog / "post.md"])
    done = world.run("audit-contamination", check=False)
    assert done.returncode == 1
    assert stray.fields["session_id"] in done.stdout


def test_version_names_the_program_and_its_version(world):
    assert world.run("--version").stdout.split() == ["ai-memory", ai_memory.__version__]


def test_help_lists_the_commands_and_is_pointed_to_when_none_is_given(world):
    assert set(re.findall(r"[a-z-]+", world.run("--help").stdout)) >= set(COMMANDS.split())
    assert "--help" in world.run().stdout
    assert "--event" in world.run("hook", "--help").stdout


@pytest.mark.skipif(WINDOWS, reason="the example is for a POSIX shell")
def test_the_hook_example_in_the_help_works_as_typed(world):
    shown = world.run("hook", "--help").stdout
    path = f"{world.program.parent}:{world.env['PATH']}"
    done = world.run("-c", shown[shown.index("echo '") :], program="/bin/sh", env={"PATH": path})
    assert "ai-memory: pending handoff from claude-code" in done.stdout


def test_bench_times_each_event_on_each_route_in_a_scratch_store(world):
    report = world.json("bench", "--runs", "1", "--sessions", "2", program=BINARY)
    events, routes = ({row[key] for row in report["results"]} for key in ("event", "route"))
    assert report["budget_ms"] == 150
    assert events >= {"session-start", "user-prompt-submit", "post-tool-use", "stop", "session-end"}
    assert routes >= {"installed", "single file", *([] if WINDOWS else ["through shell"])}
    assert len(report["results"]) == len(events) * len(routes)
    assert all({"median_ms", "p95_ms", "within_budget"} <= set(row) for row in report["results"])
    assert not world.data.exists()
    assert not list(world.temp.glob("ai-memory*"))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("stauts", "status"),
        ("status --jsno", "--jsno"),
        ("install-hooks --agent clippy", "claude-code, codex, gemini-cli"),
        ("bench --runs 0", "--runs"),
        ("handoff --from-transcript missing.jsonl", "missing.jsonl"),
        ("handoff --list --use 1234abcd", "--use"),
    ],
)
def test_a_wrong_command_fails_and_names_what_is_wrong(world, arguments, named):
    done = world.run(*arguments.split(), check=False)
    assert done.returncode in (1, 2)
    assert done.stdout == ""
    assert named in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("settings.toml", "[handoff\n", "line 1"),
        ("settings.toml", "[handoff]\nbugdet = 3000\n", "bugdet"),
        ("journal/FORMAT", "99\n", "newer"),
    ],
)
def test_a_store_that_cannot_be_understood_is_named_with_the_cause(world, file, content, named):
    (world.data / "journal").mkdir(parents=True)
    (world.data / file).write_text(content, "utf-8")
    done = world.run("status", check=False)
    assert done.returncode == 1
    assert str(world.data) in done.stderr and named in done.stderr


@pytest.mark.skipif(WINDOWS, reason="needs a POSIX shell")
@pytest.mark.parametrize("closed", ["<&-", ">&-"])
def test_init_works_with_a_standard_stream_closed(world, closed):
    (world.home / ".codex").mkdir()
    assert world.run("-c", f'"$0" init {closed}', BINARY, program="/bin/sh").stderr == ""


@pytest.mark.skipif(WINDOWS, reason="needs POSIX pipes")
def test_a_reader_that_leaves_early_causes_no_complaint(world):
    work(world, "Rename the billing module.")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        streams = {"stdout": pipe, "stderr": subprocess.PIPE}
        done = subprocess.run([BINARY, "handoff"], cwd=world.project, env=world.env, **streams)
    assert done.stderr == b""


def test_words_about_hooks_do_not_make_another_command_a_hook(world):
    words = "call hook with --event"
    assert "Remembered" in world.run("remember", "--", *words.split()).stdout
    world.run("memory", "store", "usage", "--", *words.split())
    world.run("--data-dir", world.data, "memory", "store", "hook", "--", "--event=stop")
    assert [memory["text"] for memory in world.json("memories")] == [words]
    values = {value["key"]: value["value"] for value in world.json("memory", "list")}
    assert values == {"usage": words, "hook": "--event=stop"}
    assert words in world.run("search", "--", "hook", "--event").stdout


def test_a_flag_of_the_hook_is_an_error_after_another_command(world):
    done = world.run("search", "hook", "--event", "stop", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--event" in done.stderr.splitlines()[-1]


def test_a_hook_is_still_one_after_a_flag_that_we_do_not_know(world):
    payload = {"session_id": "one", "cwd": str(world.project), "prompt": "Fix the cart."}
    call = ("--log-level", "debug", "hook", "--event", "user-prompt-submit", "--agent", "codex")
    assert world.run(*call, stdin=json.dumps(payload).encode()).stdout.strip() == "{}"
    assert world.texts("prompt") == ["Fix the cart."]


@pytest.mark.parametrize("command", [[], ["search"]])
def test_help_is_a_command_too(world, command):
    assert world.run("help", *command).stdout == world.run(*command, "--help").stdout


def test_the_benchmarks_start_is_handed_the_long_session(world):
    script = (
        "import pathlib, sys, ai_memory\n"
        "ai_memory.ScratchStore(pathlib.Path(sys.argv[1])).fill(sessions=20)"
    )
    scene = world.folder / "scene"
    world.run("-c", script, scene, program=sys.executable, cwd=ROOT)
    told = world.handoff(cwd=scene / "shop", env={"AI_MEMORY_DATA_DIR": str(scene / "data")})
    assert "Turn 30, the latest" in told
