"""Running `init` as a person at a keyboard does."""

import contextlib
import os
import subprocess

from tests.support.harness import BINARY


def init_at_a_terminal(world, typed):
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed)
    with subprocess.Popen([BINARY, "init"], env=world.env, stdin=terminal, stdout=terminal) as init:
        os.close(terminal)
        with open(keyboard, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            screen.read()  # until the program closes the terminal, which Linux calls an error
    assert init.returncode == 0
