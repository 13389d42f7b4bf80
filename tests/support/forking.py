"""Calls `ai_memory.main` in a fork of a warm process, which saves each call the program's start.

The module has global state, reads the environment and ends a hook with `os._exit`, so each call
needs a process of its own. pytest's won't do as their parent: it has threads, and tests patch it.

The warm process runs the checkout's source, but takes itself for the unpacked executable, by the
three attributes that PyInstaller sets. So it installs, prints and spawns what that one would.
"""

import contextlib
import gc
import importlib
import marshal
import os
import re
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import msgspec

ROOT = Path(__file__).resolve().parents[2]
NUMBER = struct.Struct("q")


def receive(channel, size):
    data = b""
    while len(data) < size:
        if not (chunk := channel.recv(size - len(data))):
            raise EOFError("the warm process has ended; does `import ai_memory` work?")
        data += chunk
    return data


def receive_number(channel):
    return NUMBER.unpack(receive(channel, NUMBER.size))[0]


class WarmProcess:
    """It stands in for `program`, one call at a time."""

    def __init__(self, program):
        self.program, self.turn = program, threading.Lock()
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-X", "utf8", "-m", __name__, program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                cwd=ROOT,
                # Without HOME, a path made as the module loads would lead to the real home.
                env={"HOME": os.path.join(os.devnull, "no-home")},
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()
        self.process.wait()

    def run(self, command, *, input, cwd, env, timeout):
        """As `subprocess.run` with captured output. Calls that overlap go to the executable."""
        if not self.turn.acquire(blocking=False):
            options = {"input": input, "cwd": cwd, "env": env, "timeout": timeout}
            return subprocess.run(command, capture_output=True, **options)
        try:
            return self.call(command, input or b"", cwd, env, timeout)
        finally:
            self.turn.release()

    def call(self, command, given, cwd, env, timeout):
        request = marshal.dumps((command, str(cwd), {k: os.fspath(v) for k, v in env.items()}))
        (stdin, feed), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        socket.send_fds(self.channel, [NUMBER.pack(len(request))], [stdin, stdout, stderr])
        self.channel.sendall(request)
        for theirs in (stdin, stdout, stderr):
            os.close(theirs)
        pid = receive_number(self.channel)
        try:
            printed = exchange(feed, given, (output, errors), timeout)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            status = receive_number(self.channel)
        return subprocess.CompletedProcess(command, status, *printed)


def exchange(feed, given, outputs, timeout):
    """Write to one pipe and read the others to their ends. All are closed afterwards."""
    deadline, rest = time.monotonic() + timeout, memoryview(given)
    printed = {pipe: bytearray() for pipe in outputs}
    os.set_blocking(feed, False)
    with selectors.PollSelector() as pipes:
        pipes.register(feed, selectors.EVENT_WRITE)
        for pipe in outputs:
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map():
            if not (ready := pipes.select(deadline - time.monotonic())):
                raise TimeoutError(f"the program ran for over {timeout} s")
            for pipe in (key.fd for key, _ in ready):
                if pipe == feed:
                    try:
                        more = rest = rest[os.write(feed, rest) :]
                    except BrokenPipeError:
                        more = b""
                else:
                    printed[pipe] += (more := os.read(pipe, 1 << 16))
                if not more:
                    pipes.unregister(pipe)
                    os.close(pipe)
    return map(bytes, printed.values())


def rehearse_libraries():
    """They too compile patterns and load parts of themselves on first use."""
    import argparse
    import io

    from ruamel.yaml import YAML

    matter = "title: 'A: b'\ntags: [a, -1, 0.5, true, null]\ndate: 2026-01-02T03:04:05Z\nby: Ana\n"
    YAML().dump(YAML().load(matter.encode("utf-8-sig").decode("utf-8-sig")), io.StringIO())
    parser = argparse.ArgumentParser()
    parser.add_argument("--flag")
    parser.add_subparsers().add_parser("command").add_argument("words", nargs="*")
    parser.parse_args(["--flag", "value", "command", "word"])
    parser.format_help()


def warm_up(program):
    """The module, with all done that it would leave until first use. No name in it is relied on."""
    source = (ROOT / "ai_memory.py").read_text(encoding="utf-8")
    for name in re.findall(r"(?m)^ *(?:import|from) ([\w.]+)(?:$| import | as )", source):
        if name != "ai_memory":
            with contextlib.suppress(ImportError):  # another system's, or the build's
                importlib.import_module(name)
    rehearse_libraries()
    (bundle,) = Path(program).parent.glob("lib-*")
    sys.frozen, sys.executable, sys._MEIPASS = True, program, str(bundle)
    sys.path.append(str(bundle))
    sys.modules["_ai_memory_loader"] = SimpleNamespace(  # the source has nothing left to load
        compiled_pattern=lambda key: None, open_library=lambda is_packed: None
    )
    import ai_memory

    for thing in gc.get_objects():
        if type(thing).__module__ == "ai_memory" and hasattr(type(thing), "__getattr__"):
            with contextlib.suppress(ImportError):
                getattr(thing, "pattern", None)  # a lazy pattern compiles, a lazy module loads
        elif isinstance(thing, type) and issubclass(thing, msgspec.Struct):
            with contextlib.suppress(TypeError, NameError):  # one that is never decoded
                msgspec.json.Decoder(thing)  # which leaves its fields' types on the class
    gc.collect()
    gc.freeze()  # a collection in a fork would copy every page that it walks
    return ai_memory


def become_the_program(main, streams, command, cwd, env):
    """In the fork. Returns the exit status."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    text = {"encoding": "utf-8", "errors": "surrogateescape", "closefd": False}
    sys.stdin, sys.stdout = open(0, **text), open(1, "w", **text)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, **text)  # noqa: SIM115
    try:
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        time.tzset()
        sys.argv = command
        return main(command[1:])
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        return 1 if isinstance(ending.code, str) else ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def serve(program, channel):
    main = warm_up(program).main
    while True:
        size, streams, _, _ = socket.recv_fds(channel, NUMBER.size, 3)
        if not size:
            return
        request = marshal.loads(receive(channel, *NUMBER.unpack(size)))
        if not (pid := os.fork()):
            status = 1
            try:
                channel.close()
                status = become_the_program(main, streams, *request)
            finally:
                os._exit(status)
        for stream in streams:
            os.close(stream)
        channel.sendall(NUMBER.pack(pid))
        channel.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
