"""A marker with a slip in it stops capture, and one in a sub-folder holds for any session."""

import pytest

from tests.support.transcript_builders import BUILDERS

SLIPS = {
    "captures": "[captures]\nenabled = false",
    "caputre": "[caputre]\nenabled = false",
    "ignore_paths": '[capture]\nignore_paths = "secrets/**, *.pem"',
    "enabled": "[capture]\nenable = false",
    "true or false": '[capture]\nenabled = "nope"',
    "under [capture]": "capture = false",
}


def refusal(world):
    payload = b'{"session_id": "one", "prompt": "Raise the salary of Zanzibar"}'
    arguments = ("hook", "--event", "user-prompt-submit", "--agent", "claude-code")
    done = world.run(*arguments, stdin=payload)
    assert b"Zanzibar" not in world.stored_bytes()
    return done.stderr


@pytest.mark.parametrize("named", SLIPS)
def test_a_slip_stops_capture_and_is_named(world, named):
    (world.project / ".ai-memory.toml").write_text(SLIPS[named])
    assert named in refusal(world)


@pytest.mark.parametrize("name", [".ai-memory.toml.txt", "ai-memory.toml", ".ai_memory.toml"])
def test_so_does_a_slip_in_the_files_name(world, name):
    (world.project / name).write_text("[capture]\nenabled = false")
    assert name in refusal(world)


def test_doctor_fails_on_it(world):
    (world.project / ".ai-memory.toml").write_text(SLIPS["caputre"])
    findings = world.json("doctor", check=False)["findings"]
    assert any(f["level"] == "broken" and "caputre" in f["detail"] for f in findings)


def mark_hr(world, text):
    (world.project / "hr" / "pay").mkdir(parents=True)
    (world.project / "hr" / ".ai-memory.toml").write_text(text)


@pytest.mark.parametrize(
    "text", ["[capture]\nenabled = false", '[capture]\nignore_paths = ["pay"]', SLIPS["caputre"]]
)
def test_a_sub_folders_marker_holds_for_a_session_at_the_root(world, text):
    mark_hr(world, text)
    session = world.session()
    session.prompt("Tidy the repository")
    session.edit("hr/pay/zanzibar.csv")
    session.tool("Read", file_path=str(world.project / "hr/pay/zanzibar.csv"))
    session.shell("python hr/pay/check.py", "ValueError: zanzibar earns 90000", status=1)
    session.shell("cd hr/pay && python check.py", "ValueError: zanzibar earns 90000", status=1)
    session.shell("pytest", "FAILED hr/pay/test_zanzibar.py::test_raise - 90000", status=1)
    session.edit("cart.py")
    stored = world.stored_bytes()
    assert b"cart.py" in stored and b"zanzibar" not in stored


@pytest.mark.parametrize("builder", BUILDERS)
def test_it_holds_for_a_transcript_too(world, builder):
    mark_hr(world, "[capture]\nenabled = false")
    log = builder(world)
    log.prompt("Tidy the repository")
    log.shell("cd hr && python check.py", "ValueError: zanzibar earns 90000", status=1)
    log.shell("make lint")
    log.read()
    stored = world.stored_bytes()
    assert b"make lint" in stored and b"zanzibar" not in stored
