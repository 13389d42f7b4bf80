"""`sync`: two stores and a bare repository."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ai_memory import project_id, remote_identity
from tests.support.harness import WINDOWS, World
from tests.support.syncing import two_machines
from tests.support.tasks import COUPONS, leave_at_limit

GIT = shutil.which("git")
BRANCH = "refs/heads/ai-memory"
ORIGIN = "git@example.com:team/shop.git"
pytestmark = pytest.mark.skipif(not GIT, reason="needs git")
posix_only = pytest.mark.skipif(WINDOWS, reason="needs links or shell scripts")


class Machine(World):
    def __init__(self, folder, runtime, remote):
        super().__init__(folder, runtime)
        self.remote, self.project = remote, self.repository(f"{folder.name}-shop", ORIGIN)
        self.env["PATH"] += os.pathsep + os.path.dirname(GIT)

    def run(self, *arguments, **options):
        return super().run(*arguments, **{"program": self.program, **options})

    def sync(self, **options):
        return self.json("sync", self.remote, **options)

    def write(self, name, text):
        self.page(name).parent.mkdir(parents=True, exist_ok=True)
        self.page(f"{name}.md").write_text(text)

    def page(self, name):
        return self.data / "pages" / project_id(remote_identity(ORIGIN)) / name

    def work(self, prompt):
        session = self.session()
        session.prompt(prompt)
        session.reply("Done with that.")
        return session

    def shared(self):
        """Not a project's front page, which each machine makes for itself."""
        files = (f for top in ("journal", "pages") for f in (self.data / top).rglob("*"))
        files = (f for f in files if f.name != "_overview.md")
        return {f.relative_to(self.data).as_posix(): f.read_bytes() for f in files if f.is_file()}

    def git(self, *words, stdin=None):
        """Git on the remote."""
        command = [GIT, "--git-dir", self.remote, *words]
        done = subprocess.run(command, input=stdin, capture_output=True, env=self.env, check=True)
        return done.stdout

    def tip(self):
        names = self.git("ls-tree", "-rz", "--name-only", BRANCH).decode().split("\0")[:-1]
        return {name: self.git("cat-file", "blob", f"{BRANCH}:{name}") for name in names}

    def commit_on_remote(self, files, mode="100644"):
        script = f"commit {BRANCH}\ncommitter t <t@example.com> 1 +0000\ndata 0\nfrom {BRANCH}^0\n"
        for name, text in files.items():
            script += f"M {mode} inline {name}\ndata {len(text)}\n{text}\n"
        self.git("fast-import", stdin=script.encode())


@pytest.fixture
def desktop(tmp_path, runtime):
    machine = Machine(tmp_path.resolve() / "desktop", runtime, tmp_path / "remote.git")
    machine.git("init", "--bare", "--template=")
    return machine


@pytest.fixture
def laptop(desktop, runtime):
    return Machine(desktop.folder.with_name("laptop"), runtime, desktop.remote)


def hand_on(first, second):
    first.sync()
    second.sync()


def converge(first, second):
    reports = [machine.sync() for machine in (first, second, first)]
    assert first.shared() == second.shared()
    return reports


def test_a_handoff_follows_the_user_to_the_laptop_and_is_delivered_once(desktop, laptop):
    desktop.work("Move the cart total to integer cents.").hit_limit()
    desktop.sync()
    away = desktop.project.rename(desktop.folder / "away")  # the laptop has no such folder
    laptop.sync()
    session = laptop.session("codex")
    assert "integer cents" in session.start()
    session.prompt("Continue, and round half to even.")
    away.rename(desktop.project)
    converge(laptop, desktop)
    shutil.rmtree(laptop.project)
    assert "from codex" in desktop.handoff("gemini-cli")


def test_machines_that_worked_offline_converge_and_then_have_nothing_to_do(desktop, laptop):
    for machine, word in ((desktop, "marmot"), (laptop, "ocelot")):
        machine.work(f"Rename the {word} module.").end()
        machine.write(f"notes/{word} 語", f"All about the {word}.")
    converge(desktop, laptop)
    assert desktop.tip() == desktop.shared()
    assert len(desktop.json("search", "ocelot")) == len(laptop.json("search", "marmot")) == 2
    tip = desktop.git("rev-parse", BRANCH)
    for machine in (laptop, desktop):
        report = machine.json("sync")
        assert report["received"] == report["sent"] == []
    assert desktop.git("rev-parse", BRANCH) == tip


def test_pages_merge_three_ways(desktop, laptop):
    for name in ("both", "one", "deleted", "contested", "reversed"):
        desktop.write(name, "The first version.")
    hand_on(desktop, laptop)
    for name in ("both", "one", "contested"):
        desktop.page(f"{name}.md").write_text("From the desktop.")
    for name in ("both", "reversed"):
        laptop.page(f"{name}.md").write_text("From the laptop.")
    desktop.page("reversed.md").unlink()
    desktop.run("delete-page", "--path", "deleted")
    laptop.page("contested.md").unlink()
    (copy,) = converge(desktop, laptop)[1]["conflicts"]
    assert {file.name: file.read_text() for file in laptop.page("").glob("*.md")} == {
        **dict.fromkeys(("both.md", "one.md", "contested.md"), "From the desktop."),
        **dict.fromkeys((copy.rpartition("/")[2], "reversed.md"), "From the laptop."),
    }
    assert [*laptop.page(".archive").glob("*/deleted.md")]


def test_a_session_that_went_on_on_both_machines_keeps_one_page(desktop, laptop):
    session = desktop.work("Rename the marmot module.")
    hand_on(desktop, laptop)
    resumed = laptop.session(session_id=session.fields["session_id"])
    for each, word in ((session, "ocelot"), (resumed, "tapir")):
        each.prompt(f"Also the {word} one.")
        each.reply("Renamed.")
        each.world.run("maintain")
    assert not any(report["conflicts"] for report in converge(desktop, laptop))
    (page,) = desktop.page("sessions").iterdir()
    assert "ocelot" in page.read_text() and "tapir" in page.read_text()


def test_an_edited_session_page_outlasts_a_generated_one(desktop, laptop):
    session = desktop.work("Rename the marmot module.")
    hand_on(desktop, laptop)
    (page,) = laptop.page("sessions").iterdir()
    page.write_text(page.read_text() + "My own remark.\n")
    session.prompt("Also the ocelot one.")
    session.reply("Renamed.")
    assert not any(report["conflicts"] for report in converge(desktop, laptop))
    assert "My own remark." in page.read_text()
    assert laptop.json("search", "ocelot")


@posix_only
def test_only_journal_and_pages_travel_whatever_the_users_git_settings(desktop, laptop):
    hooks = desktop.home / "hooks"
    hooks.mkdir()
    (hooks / "pre-push").write_text("#!/bin/sh\nexit 1\n")
    (hooks / "pre-push").chmod(0o755)
    (desktop.home / "rules").write_text("* text eol=crlf filter=broken\n*.jsonl\n")
    (desktop.home / ".gitconfig").write_text(
        f"[core]\nautocrlf=true\nhooksPath={hooks}\nattributesFile=~/rules\nexcludesFile=~/rules\n"
        "[commit]\ngpgSign=true\n[push]\ngpgSign=true\n[user]\nuseConfigOnly=true\n"
        "[filter.broken]\nclean=false\nrequired=true\n[color]\nui=always\n"
    )
    desktop.run("init")
    desktop.write("mixed", "Text.")
    desktop.page("mixed.md").write_bytes(b"\xef\xbb\xbfone\r\ntwo\n")
    for name in (".obsidian/app.json", "draft.md.0a0b0c.ai-memory-tmp", "../../wiki/rust.md"):
        desktop.page(name).parent.mkdir(exist_ok=True)
        desktop.page(name).write_text("stays here")
    elsewhere = str(desktop.folder / "elsewhere")
    desktop.sync(env={"GIT_DIR": elsewhere, "GIT_OBJECT_DIRECTORY": elsewhere})
    laptop.sync()
    assert laptop.page("mixed.md").read_bytes() == b"\xef\xbb\xbfone\r\ntwo\n"
    assert laptop.tip() == laptop.shared()
    assert b"stays here" not in laptop.tip().values()
    assert not [*desktop.data.rglob(".git")] and not os.path.exists(elsewhere)


def test_a_remotes_password_is_neither_shown_nor_synced(desktop):
    url = "https://me:hunter2hunter2@example.invalid/memory.git"
    rewrite = f'[url "{desktop.remote.as_posix()}"]\ninsteadOf = {url}\n'
    (desktop.home / ".gitconfig").write_text(rewrite)
    desktop.write("note", "Text.")
    assert "hunter2" not in desktop.run("sync", url).stdout + desktop.run("sync").stdout
    assert b"hunter2" not in b"".join([*desktop.tip().values(), desktop.git("log", BRANCH)])


def test_faults_are_named_and_a_wrong_remote_is_not_remembered(desktop):
    assert "name a git remote" in desktop.run("sync", check=False).stderr
    desktop.sync()
    done = desktop.run("sync", desktop.folder / "missing.git", check=False)
    assert done.returncode == 1 and "git ls-remote failed" in done.stderr
    assert "needs git" in desktop.run("sync", env={"PATH": ""}, check=False).stderr
    assert desktop.json("sync")["remote"] == str(desktop.remote)


def test_a_remote_in_a_newer_format_is_refused_whole(desktop, laptop):
    desktop.write("note", "Text.")
    desktop.sync()
    desktop.commit_on_remote({"journal/FORMAT": "2\n"})
    assert "use a newer ai-memory" in laptop.run("sync", laptop.remote, check=False).stderr
    assert laptop.shared() == {} and laptop.tip()["journal/FORMAT"] == b"2\n"


@posix_only
def test_the_remote_can_write_nothing_but_plain_files_in_journal_and_pages(desktop):
    desktop.write("note", "Text.")
    desktop.sync()
    outside = desktop.folder / "outside"
    outside.mkdir()
    (desktop.data / "pages" / "linked").symlink_to(outside)
    names = ["settings.toml", "local/token", "pages/../up.md", "pages/p/..\\up.md"]
    names += ["pages/linked/a.md", "pages/p/.git/a.md", "journal/.git/a.jsonl"]
    desktop.commit_on_remote(dict.fromkeys(names, "planted"))
    desktop.commit_on_remote({"pages/p/link.md": str(outside)}, mode="120000")
    assert sorted(desktop.sync()["skipped"]) == sorted(names)
    assert not [*outside.iterdir()] and not (desktop.data / "pages" / "p").exists()
    assert b"planted" not in desktop.stored_bytes()
    entry = {"kind": "follows", "v": 1, "at": 1, "project": "../../outside"}
    desktop.commit_on_remote({"journal/p/w/ledger.jsonl": json.dumps(entry) + "\n"})
    assert "leads out of the store" in desktop.run("sync", check=False).stderr
    assert not (desktop.data / "journal" / "p").exists()


def test_a_remote_that_went_back_in_time_deletes_nothing(desktop):
    desktop.write("old", "Text.")
    desktop.sync()
    before = desktop.git("rev-parse", BRANCH).decode().strip()
    desktop.write("new", "Text.")
    desktop.sync()
    for rewind in ((BRANCH, before), ("-d", BRANCH)):
        desktop.git("update-ref", *rewind)
        desktop.sync()
        assert desktop.page("new.md").exists() and desktop.tip() == desktop.shared()


def test_a_store_put_back_from_a_copy_gets_its_later_work_again(desktop, laptop):
    session = desktop.work("Rename the marmot module.")
    desktop.sync()
    shutil.copytree(desktop.data, desktop.folder / "copy", ignore=shutil.ignore_patterns("local"))
    session.prompt("Also the ocelot one.")
    desktop.write("later", "Text.")
    hand_on(desktop, laptop)
    for top in ("journal", "pages"):
        shutil.rmtree(desktop.data / top)
        shutil.copytree(desktop.folder / "copy" / top, desktop.data / top)
    session.prompt("And then the tapir one, which is a much longer story than all of the others.")
    converge(desktop, laptop)
    assert len(laptop.texts("prompt")) == 3 and laptop.page("later.md").exists()


@pytest.mark.frozen
def test_hooks_and_another_machine_may_write_while_it_runs(desktop, laptop):
    session = desktop.work("Prompt 0")
    laptop.write("note", "Text.")
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(machine.sync) for machine in (desktop, laptop)]
        for number in range(1, 15):
            session.prompt(f"Prompt {number}")
    assert all(run.result()["sent"] for run in runs)
    converge(desktop, laptop)
    assert laptop.texts("prompt") == [f"Prompt {number}" for number in range(15)]


def git_wrapper(machine, step, action):
    """The environment for a git that does something more after one step."""
    wrapper = machine.folder / "bin" / "git"
    wrapper.parent.mkdir()
    script = f'{GIT} "$@"; status=$?\ncase "$*" in *" {step} "*) {action};; esac\nexit $status'
    wrapper.write_text(f"#!/bin/sh\n{script}\n")
    wrapper.chmod(0o755)
    return {"PATH": f"{wrapper.parent}:{machine.env['PATH']}"}


@posix_only
@pytest.mark.parametrize("step", ["fast-import", "push"])
def test_after_a_kill_the_next_run_finishes_the_job(desktop, laptop, step):
    desktop.write("note", "From the desktop.")
    desktop.sync()
    laptop.write("note", "From the laptop.")
    env = git_wrapper(laptop, step, "kill -9 $PPID")
    assert laptop.run("sync", laptop.remote, env=env, check=False).returncode == -9
    for name in ("config.lock", "shallow.lock", "refs/ours.lock"):
        (laptop.data / "local" / "sync.git" / name).touch()
    converge(laptop, desktop)
    texts = [file.read_text().split()[-1] for file in desktop.page("").glob("*.md")]
    assert sorted(texts) == ["desktop.", "laptop."]


@posix_only
def test_a_push_that_another_machine_overtook_is_merged_and_tried_again(desktop, laptop):
    desktop.write("first", "Text.")
    laptop.write("second", "Text.")
    rival = f"{desktop.program} --data-dir {desktop.data} sync {desktop.remote}"
    env = git_wrapper(
        laptop, "fast-import", f"env -i HOME=$HOME PATH={desktop.env['PATH']} {rival}"
    )
    laptop.sync(env=env)
    assert laptop.page("first.md").exists() and laptop.tip() == laptop.shared()


def holds(machine, word):
    """Whether a word is in its files, its git objects or the remote's tip."""
    cache = machine.data / "local" / "sync.git"
    dump = [GIT, "--git-dir", cache, "cat-file", "--batch", "--batch-all-objects"]
    objects = subprocess.run(dump, capture_output=True, env=machine.env).stdout
    return word in b"".join([machine.stored_bytes(), objects, *machine.tip().values()])


def test_a_purged_text_stays_purged_though_the_other_machine_repeated_it(desktop, laptop):
    text = "the marmot sleeps in vault nine"
    desktop.work(f"Fix the cart, where {text}.")
    desktop.write("note", f"Know that {text}.")
    hand_on(desktop, laptop)
    desktop.run("forget", "--purge", "--confirm", "--text", text)
    laptop.work(f"Again, {text}. Now fix the tax.")
    laptop.write("note", f"We know that {text}, and the ocelot.")
    laptop.sync()
    desktop.sync()
    assert not holds(desktop, b"marmot")
    converge(laptop, desktop)
    assert not holds(laptop, b"marmot")
    assert desktop.json("search", "ocelot") and len(desktop.texts("prompt")) == 2


def test_a_purged_project_stays_purged_and_can_begin_again(desktop, laptop):
    desktop.work("Rename the marmot module.")
    desktop.write("note", "The marmot.")
    hand_on(desktop, laptop)
    laptop.work("Test the marmot module.")
    laptop.run("write-page", "--path", "other", "--body", "More of the marmot.")
    desktop.run("purge-project", "--confirm")
    time.sleep(1)  # a page's date has whole seconds
    desktop.work("Begin with the ocelot.")
    laptop.sync()
    desktop.sync()
    assert not holds(desktop, b"marmot")
    laptop.sync()
    laptop.work("Go on with the ocelot.")
    converge(laptop, desktop)
    assert not holds(laptop, b"marmot") and not holds(desktop, b"marmot")
    assert len(desktop.json("sessions")) == len(laptop.json("search", "ocelot")) == 2


def test_a_memory_that_both_machines_made_is_one_memory(desktop, laptop):
    for machine in (desktop, laptop):
        machine.run("remember", "Always use pnpm for installs.")
    (page,) = laptop.page("memories").iterdir()
    page.write_text(page.read_text().replace("date: '2", "date: '1"))
    assert not any(report["conflicts"] for report in converge(desktop, laptop))
    assert laptop.handoff().count("Always use pnpm") == 1


def test_another_machines_sessions_do_not_pass_for_working_hooks_here(desktop, laptop):
    desktop.work("Fix the cart total")
    hand_on(desktop, laptop)
    events = [machine.json("status")["agents"][0]["last_event"] for machine in (desktop, laptop)]
    assert events[0] and events[1] is None


def test_what_is_written_after_a_purge_survives_on_every_machine(desktop, laptop):
    desktop.run("remember", "The marmot is old.")
    desktop.run("purge-project", "--confirm")
    desktop.run("remember", "Never deploy on Fridays")
    desktop.write("minutes", "---\ndate: 2024-03-14\n---\nThe ocelot.")
    converge(desktop, laptop)
    for machine in (desktop, laptop):
        assert machine.page("minutes.md").exists() and len(machine.json("memories")) == 1


def test_an_undated_page_that_was_pushed_before_a_purge_goes_with_it(desktop, laptop):
    desktop.write("plan", "A plan.")
    hand_on(desktop, laptop)
    laptop.write("plan", "The marmot.")
    laptop.sync()
    desktop.run("purge-project", "--confirm")
    desktop.sync()
    assert not holds(desktop, b"marmot")


@pytest.mark.parametrize("is_forgetting_first", [True, False])
def test_a_use_count_does_not_bring_back_a_forgotten_memory(desktop, laptop, is_forgetting_first):
    desktop.run("remember", "The quokka service listens on 8081.")
    hand_on(desktop, laptop)
    assert laptop.session().prompt("Which port has the quokka service?")
    assert laptop.json("consolidate")["changes"]
    desktop.run("forget", "quokka")
    if not is_forgetting_first:
        laptop.sync()
    converge(desktop, laptop)
    assert desktop.json("memories") == laptop.json("memories") == []


def test_an_old_attachment_or_a_page_dated_today_survives_an_earlier_purge(desktop, laptop):
    desktop.write("plan", "A plan.")
    hand_on(desktop, laptop)
    desktop.run("purge-project", "--confirm")
    desktop.write("new", "A page.")
    desktop.page("chart.png").write_bytes(b"\x89PNG\0")
    os.utime(desktop.page("chart.png"), (10**9, 10**9))
    laptop.write("today", f"---\ndate: {time.strftime('%Y-%m-%d')}\n---\nMinutes.")
    converge(desktop, laptop)
    assert laptop.page("chart.png").exists() and desktop.page("today.md").exists()


def test_going_back_to_an_archived_version_is_an_edit_that_outlives_a_deletion(desktop, laptop):
    for body in ("Draft.", "Final."):
        desktop.run("write-page", "--path", "p.md", "--body", body)
    hand_on(desktop, laptop)
    [draft] = laptop.page(".archive").glob("*/p.md")
    laptop.page("p.md").write_bytes(draft.read_bytes())
    desktop.run("delete-page", "--path", "p.md")
    converge(desktop, laptop)
    assert "Draft." in desktop.page("p.md").read_text()


# `maintain` syncs by itself, once that is switched on


@pytest.fixture
def synced(tmp_path, runtime):
    synced = two_machines(tmp_path.resolve(), runtime)
    for machine in synced:
        machine.sync()
    leave_at_limit(synced[0], COUPONS)
    return synced


def switch_on(machine, more=""):
    (machine.data / "settings.toml").write_text(f"[sync]\nauto = true\n{more}")


def test_it_is_off_until_asked_for_and_then_a_task_waits_on_the_other_machine(synced):
    desktop, laptop = synced
    switch_on(laptop)
    desktop.run("maintain")
    laptop.run("maintain")
    assert laptop.json("sessions") == []
    switch_on(desktop)
    desktop.run("maintain")
    laptop.run("maintain")
    desktop.project.rename(desktop.folder / "out-of-sight")  # as it is from another machine
    assert COUPONS in laptop.handoff("claude-code")


@pytest.mark.skipif(WINDOWS, reason="the remote's hook is a shell script")
def test_a_remote_that_never_answers_is_given_up_on_and_reported(synced):
    desktop, _ = synced
    (hook := desktop.remote / "hooks" / "pre-receive").parent.mkdir()
    hook.write_text('#!/bin/sh\nwhile [ -e "$0" ]; do sleep 0.2; done\nexit 1\n')
    hook.chmod(0o700)
    switch_on(desktop, "timeout = 1\n")
    try:
        assert "automatic sync failed" in desktop.run("maintain").stderr
    finally:
        hook.unlink()
    assert desktop.sync()["sent"]
