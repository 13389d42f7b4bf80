"""Input that isn't as specified, but that other programs write or accept."""

import json
import sys

import pytest

from tests.support.remembering import tool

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
