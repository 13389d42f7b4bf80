"""Drives the interactive Claude Code and Codex in pseudo-terminals, against the mock model.

    with Desk(home, project, folder) as desk:
        desk.script({"say": "Done."})
        window = desk.open("codex")
        window.ask("Fix the cart.", until="Done.")
        window.quit()

A desk's windows share a network namespace with only loopback, a clean environment and a dummy key.
The agents are set up by files in the scratch home, not by flags, so they start as a user's do:
Codex with its shared daemon and its sandbox. Steps really run, so give only scratch folders.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyte
import tomlkit

from tests.rig.mock_model import SIDE_REPLY, MockModel, offered_tools

PROGRAMS = Path(__file__).resolve().parents[2] / ".cache" / "clients" / "node_modules" / ".bin"
DUMMY_KEY = "dummy-key"
ROWS, COLUMNS, SECONDS = 100, 200, 40
COMMANDS = {"claude-code": "claude", "codex": "codex"}
READY = {"claude-code": "❯", "codex": "›"}
VARIABLES = {
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TERM": "xterm-256color",
    "MOCK_API_KEY": DUMMY_KEY,
    "ANTHROPIC_API_KEY": DUMMY_KEY,
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
}
# Runs in the new namespace: hands out a socket made there, and lasts until the desk hangs up.
KEEPER = """
import socket, subprocess, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"], "the namespace has other interfaces"
subprocess.run([sys.argv[1], "link", "set", "lo", "up"], check=True)
desk, listener = socket.socket(fileno=0), socket.create_server(("127.0.0.1", 0))
socket.send_fds(desk, [b"."], [listener.fileno()])
desk.recv(1)
"""


class Model(MockModel):
    """The mock on a given socket. A step may also be a function from the request to a step."""

    def __init__(self, listener, cwd, log):
        super().__init__([], cwd, log)
        self.socket.close()
        self.socket, self.url = listener, f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.requests = []

    def next_step(self, path, body):
        counts = offered_tools(body) or (self.cue and self.cue in json.dumps(body))
        if not counts or "format" in body.get("text", {}):  # Codex's title has tools
            return {"say": SIDE_REPLY}
        self.requests.append(body)
        if self.steps and callable(self.steps[0]):
            self.steps[0] = self.steps[0](body)
        return super().next_step(path, body)


class Desk:
    """One person's terminal windows. Closing it ends all that they started, daemons included."""

    def __init__(self, home, project, folder, env=None):
        self.home, self.project, self.windows = home, project, []
        ip = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin") or "ip"
        is_root = os.geteuid() == 0
        self.line, theirs = socket.socketpair()
        with theirs:
            unshare = ["unshare", "-n", *([] if is_root else ["--map-root-user"])]
            self.keeper = subprocess.Popen(
                [*unshare, sys.executable, "-c", KEEPER, ip], stdin=theirs
            )
        [listener] = socket.recv_fds(self.line, 1, 1)[1]
        self.namespace = os.readlink(f"/proc/{self.keeper.pid}/ns/net")
        assert self.namespace != os.readlink("/proc/self/ns/net")
        self.enter = ["nsenter", "-t", str(self.keeper.pid), "-n"]
        self.enter += [] if is_root else ["-U", "--preserve-credentials"]
        self.model = Model(socket.socket(fileno=listener), project, folder / "requests.jsonl")
        threading.Thread(target=self.model.serve_forever, daemon=True).start()
        path = f"{PROGRAMS}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        self.env = VARIABLES | {"HOME": str(home), "PATH": path}
        self.env |= {"ANTHROPIC_BASE_URL": self.model.url, **(env or {})}
        self.set_up_claude_code()
        self.set_up_codex()

    def set_up_claude_code(self):
        """Answer the questions of a first start: the theme, the key, trust and auto mode."""
        file = self.home / ".claude.json"
        state = json.loads(file.read_bytes()) if file.exists() else {}
        state |= {
            "hasCompletedOnboarding": True,
            "hasSeenAutoDefaultNudge": True,
            "customApiKeyResponses": {"approved": [DUMMY_KEY], "rejected": []},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        file.write_text(json.dumps(state), "utf-8")
        file = self.home / ".claude" / "settings.json"
        file.parent.mkdir(exist_ok=True)
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        # Its default mode has each command judged by a service that the mock lacks.
        settings["permissions"] = {"defaultMode": "acceptEdits", "allow": ["Bash"]}
        file.write_text(json.dumps(settings), "utf-8")

    def set_up_codex(self):
        file = self.home / ".codex" / "config.toml"
        file.parent.mkdir(exist_ok=True)
        provider = {"name": "mock", "base_url": f"{self.model.url}/v1", "env_key": "MOCK_API_KEY"}
        provider |= {"request_max_retries": 0, "stream_max_retries": 0}
        settings = tomlkit.parse(file.read_bytes()).unwrap() if file.exists() else {}
        settings |= {
            "model_provider": "mock",
            "model_providers": {"mock": provider},
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "sandbox_workspace_write": {"exclude_slash_tmp": True},  # the scratch home is there
            "features": {"plugins": False},
            "projects": {str(self.project): {"trust_level": "trusted"}},
        }
        file.write_text(tomlkit.dumps(settings), "utf-8")

    @property
    def requests(self):
        """The bodies of the requests since the last `script`, without those for titles."""
        return self.model.requests

    def script(self, *steps):
        """Set what the model does next, in whichever window asks. See mock_model.py."""
        self.model.steps, self.model.requests = list(steps), []

    def start(self, *argv, env=None):
        """Run a command in a new window."""
        command = [*self.enter, "setsid", "--ctty", *map(str, argv)]
        self.windows.append(Window(command, self.project, self.env | (env or {})))
        return self.windows[-1]

    def open(self, agent, *flags, env=None):
        """Start an agent, and wait until it takes a prompt."""
        window = self.start(COMMANDS[agent], *flags, env=env)
        window.wait_for(READY[agent])
        return window

    def processes(self):
        """The command line of each process in the desk's namespace, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns" / "net") == self.namespace:
                    found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")[:-1]
        found.pop(self.keeper.pid, None)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The keeper goes last: while it lives, no other namespace can be given this one's number.
        while running := self.processes():
            for pid in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
        for window in self.windows:
            window.close()
        self.model.shutdown()
        self.model.server_close()
        self.line.close()
        self.keeper.wait()
        shutil.rmtree(self.home / ".codex" / "packages", ignore_errors=True)  # the daemon's 400 MB


class Terminal(pyte.Screen):
    """A screen that answers a program's questions, such as where the cursor is."""

    def __init__(self, keyboard):
        super().__init__(COLUMNS, ROWS)
        self.keyboard = keyboard

    def write_process_input(self, data):
        with contextlib.suppress(OSError):
            os.write(self.keyboard, data.encode())

    def report_device_status(self, mode=0, **_):
        super().report_device_status(mode)

    def select_graphic_rendition(self, *_, **__):
        pass


class Window:
    """One command in a pseudo-terminal."""

    def __init__(self, command, cwd, env):
        import termios  # which Windows lacks

        self.keyboard, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(command, cwd=cwd, env=env, **streams)
        os.close(theirs)
        self.terminal, self.lock = Terminal(self.keyboard), threading.Lock()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self):
        stream = pyte.ByteStream(self.terminal)
        with contextlib.suppress(OSError):  # the last writer is gone
            while self.process.poll() is None or select.select([self.keyboard], [], [], 0)[0]:
                if select.select([self.keyboard], [], [], 0.1)[0]:
                    data = os.read(self.keyboard, 65536)
                    with self.lock:
                        stream.feed(data)

    @property
    def text(self):
        """What the person sees now, without empty lines."""
        with self.lock:
            lines = self.terminal.display
        return "\n".join(line.rstrip() for line in lines if line.strip())

    def wait_for(self, text, seconds=SECONDS):
        deadline = time.monotonic() + seconds
        while text not in self.text:
            in_vain = time.monotonic() > deadline or not self.reader.is_alive()
            assert not in_vain or text in self.text, f"waited in vain for {text!r}:\n{self.text}"
            time.sleep(0.1)

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def type(self, line):
        """Enter a line. It is pasted, as Codex takes an Enter after quick keys for a new line."""
        self.press(f"\x1b[200~{line}\x1b[201~")
        self.wait_for(line)
        self.press("\r")

    def ask(self, prompt, until):
        self.type(prompt)
        self.wait_for(until)

    def quit(self):
        """Leave the agent as a person does, and return the command's exit status."""
        self.type("/exit")
        # Wait for the process, not its terminal, which closes a moment before the exit.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(SECONDS)
        assert self.process.returncode is not None, f"waited in vain for the exit:\n{self.text}"
        return self.process.returncode

    def close(self):
        self.process.wait()
        self.reader.join()
        os.close(self.keyboard)
