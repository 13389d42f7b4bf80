"""`maintain` syncs by itself, once that is switched on."""

import pytest

from tests.support.harness import WINDOWS
from tests.support.syncing import needs_git, two_machines
from tests.support.tasks import COUPONS, leave_at_limit

pytestmark = needs_git


@pytest.fixture
def machines(tmp_path, runtime):
    machines = two_machines(tmp_path.resolve(), runtime)
    for machine in machines:
        machine.sync()
    leave_at_limit(machines[0], COUPONS)
    return machines


def switch_on(machine, more=""):
    (machine.data / "settings.toml").write_text(f"[sync]\nauto = true\n{more}")


def test_it_is_off_until_asked_for_and_then_a_task_waits_on_the_other_machine(machines):
    desktop, laptop = machines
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
def test_a_remote_that_never_answers_is_given_up_on_and_reported(machines):
    desktop, _ = machines
    (hook := desktop.remote / "hooks" / "pre-receive").parent.mkdir()
    hook.write_text('#!/bin/sh\nwhile [ -e "$0" ]; do sleep 0.2; done\nexit 1\n')
    hook.chmod(0o700)
    switch_on(desktop, "timeout = 1\n")
    try:
        assert "automatic sync failed" in desktop.run("maintain").stderr
    finally:
        hook.unlink()
    assert desktop.sync()["sent"]
