"""Runs a program in a Windows console of its own, and reads the screen."""

import ctypes
import os
import queue
import re
import subprocess
import sys
import threading
from ctypes import byref, c_size_t, c_uint32, c_void_p

PSEUDOCONSOLE_ATTRIBUTE = 0x20016
EXTENDED_STARTUPINFO, UNICODE_ENVIRONMENT = 0x80000, 0x400
TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[@-~]|\x1b\][^\x07]*\x07")

# Wine gives a pseudo console's first process no standard streams, so this one opens them. Like
# Explorer, it is no longer attached by the time that the program looks; a shell would still be.
STARTER = """
import ctypes, subprocess, sys
keys, screen = open("CONIN$", "rb", 0), open("CONOUT$", "wb", 0)
program = subprocess.Popen(sys.argv[2:], stdin=keys, stdout=screen, stderr=screen)
if sys.argv[1] == "explorer":
    ctypes.windll.kernel32.FreeConsole()
program.wait()
"""


class StartupInfo(ctypes.Structure):
    _fields_ = [
        ("size", c_uint32),
        ("names", c_void_p * 3),
        ("window", c_uint32 * 7),
        ("flags", c_uint32),
        ("reserved", c_void_p * 2),
        ("streams", c_void_p * 3),
        ("attributes", c_void_p),
    ]


class Console:
    """A pseudo console, which needs no window and can be read through a pipe."""

    def __init__(self, argv, env, cwd, like="shell"):
        import msvcrt

        self.kernel, self.console = ctypes.windll.kernel32, c_void_p()
        (keys, self.keyboard), (screen, drawn) = os.pipe(), os.pipe()
        ends = (c_void_p(msvcrt.get_osfhandle(end)) for end in (keys, drawn))
        size = 200 | 100 << 16
        assert self.kernel.CreatePseudoConsole(size, *ends, 0, byref(self.console)) == 0
        self.process = self.start([sys._base_executable, "-c", STARTER, like, *argv], env, cwd)
        self.shown, self.chunks = b"", queue.Queue()
        threading.Thread(target=self.watch, args=(screen,), daemon=True).start()

    def start(self, argv, env, cwd):
        attributes, size = ctypes.create_string_buffer(256), c_size_t(256)
        assert self.kernel.InitializeProcThreadAttributeList(attributes, 1, 0, byref(size))
        assert self.kernel.UpdateProcThreadAttribute(
            attributes, 0, c_size_t(PSEUDOCONSOLE_ATTRIBUTE), self.console, c_size_t(8), None, None
        )
        startup = StartupInfo(ctypes.sizeof(StartupInfo))
        startup.attributes = ctypes.addressof(attributes)
        line = ctypes.create_unicode_buffer(subprocess.list2cmdline(argv))
        block = ctypes.create_unicode_buffer("".join(f"{k}={v}\0" for k, v in env.items()))
        flags, started = EXTENDED_STARTUPINFO | UNICODE_ENVIRONMENT, (c_void_p * 3)()
        assert self.kernel.CreateProcessW(
            None, line, None, None, False, flags, block, str(cwd), byref(startup), started
        )
        return c_void_p(started[0])

    def watch(self, screen):
        while chunk := os.read(screen, 65536):
            self.chunks.put(chunk)

    def shows(self, text):
        """Wait for `text`. Spaces don't count, since a console may move its cursor instead."""
        while squeezed(text) not in squeezed(self.shown.decode("utf-8", "replace")):
            try:
                self.shown += self.chunks.get(timeout=30)
            except queue.Empty:
                return False
        return True

    def press_enter(self):
        os.write(self.keyboard, b"\r")

    def has_exited(self, patience):
        return self.kernel.WaitForSingleObject(self.process, patience * 1000) == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kernel.TerminateProcess(self.process, 1)
        self.kernel.ClosePseudoConsole(self.console)


def squeezed(text):
    return "".join(TERMINAL_CODES.sub("", text).split())
