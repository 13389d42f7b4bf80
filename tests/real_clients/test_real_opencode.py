"""The real OpenCode without our plugin: its database is imported, and `continue` starts it."""

import sys

import pytest

from tests.real_clients.test_real_clients import (
    LAST_WORDS,
    OPEN_ITEMS,
    TASK,
    Machine,
    assert_tells_of_the_work,
    text_in,
)
from tests.real_clients.test_real_more_clients import work
from tests.support.harness import BINARY, to_do_in

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

# Runs `continue` in a terminal, and presses Ctrl-C until it ends once the reply is on the screen.
AT_TERMINAL = """
import contextlib, os, pty, select, sys, termios
child, screen = pty.fork()
if not child:
    termios.tcsetwinsize(0, (50, 160))
    os.execv(sys.argv[1], [*sys.argv[1:4], "continue", "opencode"])
shown = b""
with contextlib.suppress(OSError):
    while True:
        if select.select([screen], [], [], 2)[0]:
            shown += os.read(screen, 65536)
        elif b"Quokka" in shown and b"\\x1b[?1049l" not in shown:
            os.write(screen, b"\\x03")
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("has_plugin", [False, True])
def test_its_database_is_imported_with_nothing_counted_twice(tmp_path, has_plugin):
    machine = Machine(tmp_path.resolve())
    if has_plugin:
        machine.run("install-hooks", "--agent", "open-code", "--apply")
    machine.play("open-code", TASK, work("open-code", machine.project))
    machine.run("import", "sessions")
    assert machine.recorded("prompt") == {TASK: 1}
    assert machine.recorded("command") == {"python3 -B test_cart.py": 2}
    assert machine.recorded("reply") == {LAST_WORDS: 1}
    [session] = machine.json("sessions")
    handoff = machine.run("handoff", session["id"]).stdout
    assert_tells_of_the_work(handoff)
    assert "## Last task: answered" in handoff and to_do_in(handoff) == OPEN_ITEMS


def test_continue_starts_it_on_the_task_and_records_what_it_did(tmp_path):
    machine = Machine(tmp_path.resolve())
    machine.leave_work()
    launcher = [sys.executable, "-c", AT_TERMINAL, str(BINARY), "--data-dir", str(machine.data)]
    job = {"prompt": "", "steps": [{"say": "Quokka"}], "env": {"TERM": "xterm-256color"}}
    done = machine.rig(agent="open-code", launcher=launcher, **job)
    assert done.returncode == 0, done.stderr
    assert TASK in text_in(machine.requests)
    assert machine.recorded("reply") == {"Quokka": 1}
