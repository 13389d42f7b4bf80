"""`doctor` finds each fault, names its remedy, and with --fix repairs what is ours."""

import hashlib
import json
import re
import shutil

import pytest

from tests.support.harness import BINARY, PROGRAM, WINDOWS, snapshot


@pytest.fixture
def world(world):
    """Only the agents that a test sets up are found."""
    world.env["PATH"] = str(world.folder / "bin")
    return world


def install(world, agent="claude-code", *flags):
    world.run("install-hooks", "--agent", agent, "--apply", *flags)
    return next(world.home.glob(f".{agent.partition('-')[0]}/*.json"))


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content), "utf-8")


def examine(world, *flags):
    done = world.run("doctor", "--json", *flags, check=False)
    report = json.loads(done.stdout)
    is_healthy = all(finding["level"] != "broken" for finding in report["findings"])
    assert (report["ok"], done.returncode) == (is_healthy, 0 if is_healthy else 1)
    assert all(finding["remedy"] for finding in report["findings"] if finding["level"] != "ok")
    return report["findings"]


def by_check(findings, level):
    return {f["check"]: f"{f['detail']} {f['remedy']}" for f in findings if f["level"] == level}


def broken(world, *flags):
    return by_check(examine(world, *flags), "broken")


def trust_as_codex_does(path, source=None):
    """test_real_clients.py holds the doctor to the hashes that Codex itself gives."""
    entries = []
    for event, [group] in json.loads(path.read_bytes())["hooks"].items():
        name = re.sub(r"\B(?=[A-Z])", "_", event).lower()
        identity = {**group, "event_name": name, "hooks": [{"async": False, **group["hooks"][0]}]}
        text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        key, digest = f"{source or path}:{name}:0:0", hashlib.sha256(text.encode()).hexdigest()
        entries.append(f'[hooks.state.{json.dumps(key)}]\ntrusted_hash = "sha256:{digest}"\n')
    path.with_name("config.toml").write_text("".join(entries), "utf-8")


def test_a_healthy_installation_passes_and_its_memory_is_left_alone(world):
    world.installer = BINARY
    install(world)
    install(world, "gemini-cli")
    trust_as_codex_does(install(world, "codex"))
    world.session().prompt("Rename the billing module.")
    before = snapshot(world.data / "journal")
    findings = examine(world)
    assert {f["check"] for f in findings if f["level"] != "ok"} <= {"round trip"}  # if it is slow
    assert by_check(findings, "broken") == {}
    details = {finding["check"]: finding["detail"] for finding in findings}
    assert set(details) >= {"data directory", "runtime", "codex", "gemini-cli", "hook errors"}
    assert re.search(r"\d+ ms", details["round trip"])
    assert [agent for agent in details if re.search(r"\d{4}-\d\d-\d\d ", details[agent])] == [
        "claude-code"
    ]
    assert snapshot(world.data / "journal") == before


def test_before_init_the_remedy_is_init_and_nothing_is_created(world):
    done = world.run("doctor", check=False)
    assert done.returncode == 1
    assert re.search(r"does not exist\s+Remedy: .* init", done.stdout)
    assert not world.data.exists()
    assert broken(world, "--fix") == {}


def test_an_agent_that_never_had_hooks_gets_a_warning_and_fix_does_not_install_them(world):
    (world.home / ".codex").mkdir()
    findings = examine(world, "--fix")
    assert by_check(findings, "broken") == {}
    assert "install-hooks --agent codex --apply" in by_check(findings, "warning")["codex"]
    assert list((world.home / ".codex").iterdir()) == []


def test_hooks_removed_by_uninstall_are_not_a_fault_and_stay_removed(world):
    path = install(world)
    world.run("uninstall", "--apply")
    assert broken(world, "--fix") == {}
    assert json.loads(path.read_bytes()) == {}


def point_elsewhere(settings):
    settings["hooks"]["Stop"][0]["hooks"][0]["command"] = f"/media/stick/{PROGRAM}"


@pytest.mark.parametrize(
    "damage",
    [lambda s: s.pop("hooks"), lambda s: s["hooks"].pop("Stop"), point_elsewhere],
    ids=["saved over by the agent", "one is missing", "one calls another program"],
)
def test_damaged_entries_are_found_and_restored(world, damage):
    path = install(world)
    installed = json.loads(path.read_bytes())
    edit_json(path, damage)
    edit_json(path, lambda settings: settings.update(model="opus"))
    faults = broken(world)
    assert list(faults) == ["claude-code"]
    assert re.search("doctor --fix|install-hooks", faults["claude-code"])
    assert broken(world, "--fix") == {}
    assert json.loads(path.read_bytes()) == installed | {"model": "opus"}


def test_fix_keeps_an_installation_of_all_events(world):
    path = install(world, "claude-code", "--all-events")
    installed = json.loads(path.read_bytes())
    edit_json(path, lambda settings: settings["hooks"].pop("Stop"))
    assert broken(world, "--fix") == {}
    assert json.loads(path.read_bytes()) == installed


@pytest.mark.parametrize(
    ("pattern", "content"),
    [(PROGRAM, None), ("*/library.zip", None), ("*/*hook.code", b"\0"), ("build.json", b"{")],
    ids=["launcher gone", "library gone", "code cut short", "record cut short"],
)
def test_a_damaged_runtime_is_found_and_mended_without_touching_the_hooks(world, pattern, content):
    world.installer = BINARY
    path = install(world)
    installed = path.read_bytes()
    [file] = world.data.glob(f"runtime/*/{pattern}")
    file.write_bytes(content) if content else file.unlink()
    faults = broken(world)
    assert faults.keys() & {"runtime", "round trip"}
    assert all("doctor --fix" in fault for fault in faults.values())
    assert broken(world, "--fix") == {}
    assert path.read_bytes() == installed


def test_a_runtime_of_an_older_build_is_reported_and_upgraded(world):
    world.run("init")
    [record] = world.data.glob("runtime/*/build.json")
    edit_json(record, lambda build: build.update(version="0.0.1", build="lib-000000000000"))
    assert re.search(r"0\.0\.1.*doctor --fix", by_check(examine(world), "warning")["runtime"])
    assert "runtime" in by_check(examine(world, "--fix"), "ok")


def test_hooks_follow_a_data_directory_that_was_moved(world):
    path = install(world)
    shutil.move(world.data, world.folder / "moved")
    world.env["AI_MEMORY_DATA_DIR"] = str(world.folder / "moved")
    assert list(broken(world)) == ["claude-code"]
    assert broken(world, "--fix") == {}
    [handler] = json.loads(path.read_bytes())["hooks"]["Stop"][0]["hooks"]
    assert handler["command"].startswith(str(world.folder / "moved"))


def test_codex_trust_is_asked_of_the_user_and_never_granted_by_fix(world):
    path = install(world, "codex")
    assert re.search("not trusted.*/hooks", broken(world, "--fix")["codex"])
    assert not path.with_name("config.toml").exists()


def test_codex_trust_is_lost_when_an_entry_changes_or_moves(world):
    def change(settings):
        settings["hooks"]["Stop"][0]["hooks"][0]["timeout"] = 11
        settings["hooks"]["SessionEnd"].insert(0, {"hooks": [{"type": "command", "command": "ls"}]})

    path = install(world, "codex")
    trust_as_codex_does(path)
    edit_json(path, change)
    named = set(re.findall(r"\w+", broken(world)["codex"]))
    assert named & set(json.loads(path.read_bytes())["hooks"]) == {"Stop", "SessionEnd"}


def test_codex_trust_given_to_another_file_does_not_count(world):
    trust_as_codex_does(install(world, "codex"), source=world.folder / "old" / "hooks.json")
    assert "not trusted" in broken(world)["codex"]


@pytest.mark.parametrize(
    ("agent", "switch"),
    [
        ("claude-code", {"disableAllHooks": True}),
        ("gemini-cli", {"hooksConfig": {"enabled": False}}),
    ],
)
def test_hooks_that_the_user_switched_off_are_reported_and_left_off(world, agent, switch):
    path = install(world, agent)
    edit_json(path, lambda settings: settings.update(switch))
    before = path.read_bytes()
    assert str(path) in broken(world, "--fix")[agent]
    assert path.read_bytes() == before


def test_files_that_cannot_be_parsed_are_each_named_and_left_alone(world):
    files = {
        "claude-code": install(world),
        "codex": install(world, "codex").with_name("config.toml"),
        "settings": world.data / "settings.toml",
    }
    for path in files.values():
        path.write_bytes(b"[oops\n")
    faults = broken(world, "--fix")
    assert faults.keys() == files.keys()
    for check, path in files.items():
        assert str(path) in faults[check]
        assert path.read_bytes() == b"[oops\n"


def test_a_broken_project_file_is_named(world):
    world.run("init")
    (world.project / ".ai-memory.toml").write_bytes(b"[capture\n")
    assert ".ai-memory.toml" in broken(world)["settings"]


def test_a_store_of_a_newer_format_is_reported_and_not_touched(world):
    (world.data / "journal").mkdir(parents=True)
    (world.data / "journal" / "FORMAT").write_bytes(b"99\n")
    assert "newer" in broken(world)["data directory"]
    assert world.run("doctor", "--fix", check=False).returncode == 1
    assert [path.name for path in world.data.rglob("*")] == ["journal", "FORMAT"]


def test_recent_hook_errors_are_shown_until_fix_clears_them(world):
    world.run("init")
    world.run("hook", "--event", "stop", "--agent", "codex", stdin=b"not JSON")
    findings = examine(world)
    assert by_check(findings, "broken") == {}
    assert "could not parse" in by_check(findings, "warning")["hook errors"]
    assert "hook errors" in by_check(examine(world, "--fix"), "ok")


@pytest.mark.skipif(WINDOWS, reason="needs POSIX modes")
def test_a_store_that_others_can_list_is_reported_and_closed(world):
    world.run("init")
    world.data.chmod(0o755)
    assert "doctor --fix" in by_check(examine(world), "warning")["data directory"]
    examine(world, "--fix")
    assert world.data.stat().st_mode & 0o777 == 0o700


def test_a_broken_file_of_an_agent_that_we_never_touched_is_no_fault(world):
    (world.home / ".gemini").mkdir()
    (world.home / ".gemini" / "settings.json").write_text('{"theme": "dark"')
    for command in (("init",), ("doctor",), ("uninstall", "--apply")):
        world.run(*command)
    assert "cannot edit" in world.run("install-hooks", "--agent", "gemini", check=False).stderr
