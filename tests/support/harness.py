"""The one driver of the program: `World`, a scratch machine on which it is called."""

import json
import os
import re
import subprocess
import sys
import uuid
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORDINGS = ROOT / "tests" / "data" / "recordings"
WINDOWS = sys.platform == "win32"
PROGRAM = "ai-memory.exe" if WINDOWS else "ai-memory"
BINARY = Path(os.environ.get("AI_MEMORY_TEST_BINARY") or ROOT / "dist" / PROGRAM).resolve()
# Naming an executable runs every test on it. Only Linux is known to fork this module safely.
ALL_FROZEN = bool(os.environ.get("AI_MEMORY_TEST_BINARY")) or sys.platform != "linux"
# What these do depends on which file was started.
SETTING_UP = {"init", "install-hooks", "install-mcp", "uninstall", "run", "doctor", "bench"}
INHERITED = ("SYSTEMROOT", "COMSPEC", "PATHEXT", "COMPUTERNAME", "LANG")


class World:
    """A machine of its own: a home, a data directory and a folder with projects.

    `program` is what it runs, as a rule the unpacked executable. While a test has a warm process
    that stands in for that file, calls go there instead.
    """

    warm = None  # set by conftest.py

    def __init__(self, folder, program=BINARY):
        self.folder, self.program = folder, program
        self.installer = program  # what runs the commands of SETTING_UP
        self.home, self.data, self.temp = folder / "home", folder / "data", folder / "temp"
        self.home.mkdir(parents=True)
        self.temp.mkdir()
        self.env = {k: v for k, v in os.environ.items() if k in INHERITED or k.startswith("WINE")}
        self.env |= dict.fromkeys(("HOME", "USERPROFILE"), str(self.home))
        self.env |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.temp))
        self.env |= {
            "PATH": os.environ["SYSTEMROOT"] + "\\System32" if WINDOWS else "/usr/bin:/bin",
            "LOCALAPPDATA": str(self.home / "AppData" / "Local"),
            "AI_MEMORY_DATA_DIR": str(self.data),
            "AI_MEMORY_BACKGROUND": "off",  # tests of the detached `maintain` turn it on
        }
        self.project = self.repository("shop")

    def repository(self, name, origin=None, branch="main"):
        """A checkout as far as ai-memory reads one, made without git."""
        root = self.folder / name
        (root / ".git").mkdir(parents=True)
        (root / ".git" / "HEAD").write_text(f"ref: refs/heads/{branch}\n", encoding="utf-8")
        remote = f'[remote "origin"]\n\turl = {origin}\n' if origin else ""
        (root / ".git" / "config").write_text(f"[core]\n{remote}", encoding="utf-8")
        return root

    def run(self, *arguments, stdin=b"", cwd=None, env=None, program=None, check=True, **popen):
        """Run the program. A variable set to None in `env` is removed."""
        variables = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        words = [*map(str, arguments)]
        if not program and "AI_MEMORY_DATA_DIR" not in variables:
            program = BINARY  # the unpacked one would take the store that it lies in
        program = program or (self.program if SETTING_UP.isdisjoint(words) else self.installer)
        options = {"input": stdin, "cwd": cwd or self.project, "env": variables, "timeout": 300}
        can_fork = self.warm and not popen
        if can_fork and program == self.warm.program:
            done = self.warm.run([str(program), *words], **options)
        else:
            done = subprocess.run([str(program), *words], capture_output=True, **options, **popen)
        done.stdout, done.stderr = done.stdout.decode("utf-8"), done.stderr.decode("utf-8")
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def install_program(self):
        """Run `init`, and from then on the executable that it unpacks, which starts faster."""
        self.run("init")
        self.program = next(self.data.glob(f"runtime/*/{PROGRAM}"))
        return self.program

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def hook(self, event, agent, payload, env=None):
        """Call a hook that must not warn, and return what it injects."""
        done = self.run(
            *("hook", "--event", event, "--agent", agent),
            stdin=json.dumps(payload).encode(),
            env=env,
            program=self.program,
        )
        assert done.stderr == ""
        assert_fits_a_hook(done.stdout)
        return json.loads(done.stdout).get("hookSpecificOutput", {}).get("additionalContext", "")

    def session(self, agent="claude-code", cwd=None, env=None, **fields):
        return AgentSession(self, agent, cwd or self.project, env, fields)

    def handoff(self, agent="codex", **options):
        """What a new session is told as it starts."""
        return self.session(agent, **options).start()

    def stored_bytes(self):
        return b"\n".join(path.read_bytes() for path in self.data.rglob("*") if path.is_file())

    def traces(self, *words):
        """The stored files that hold any of these words."""
        return [name for word in words for name in traces(self.data, word)]

    def events(self, *kinds):
        logs = sorted(self.data.glob("journal/*/*/*.jsonl"))
        lines = (line for log in logs for line in log.read_bytes().splitlines())
        events = map(json.loads, filter(bytes.strip, lines))  # an erasure blanks its lines
        return [event for event in events if event["kind"] in kinds]

    def texts(self, *kinds):
        return [event["text"] for event in self.events(*kinds)]

    def pass_time(self, **duration):
        """Move every time in the store back. A time is a number of 13 digits."""
        shift = int(timedelta(**duration).total_seconds() * 1000)
        stamp = re.compile(rb"(?<=[:,\[])\d{13}(?=[,\]}])")
        for path in (*self.data.glob("journal/**/*.jsonl"), *self.data.glob("local/*/*.json")):
            path.write_bytes(stamp.sub(lambda at: b"%d" % (int(at[0]) - shift), path.read_bytes()))


class AgentSession:
    """One session, sending Claude Code's payloads. Each method returns what was injected."""

    def __init__(self, world, agent, cwd, env, fields):
        self.world, self.agent, self.env = world, agent, env
        self.fields = {"session_id": str(uuid.uuid4()), "cwd": str(cwd), **fields}

    def send(self, event, **fields):
        return self.world.hook(event, self.agent, self.fields | fields, self.env)

    def notice(self, event, **fields):
        """The line that a hook puts on the person's screen."""
        words = ("hook", "--event", event, "--agent", self.agent)
        stdin, program = json.dumps(self.fields | fields).encode(), self.world.program
        done = self.world.run(*words, stdin=stdin, env=self.env, program=program)
        return json.loads(done.stdout).get("systemMessage", "")

    def start(self, source="startup"):
        return self.send("session-start", source=source)

    def prompt(self, text):
        return self.send("user-prompt-submit", prompt=text)

    def tool(self, name, response=None, **arguments):
        fields = {"tool_name": name, "tool_input": arguments, "tool_response": response or {}}
        return self.send("post-tool-use", **fields)

    def shell(self, command, output="", status=0):
        if not status:
            return self.tool("Bash", {"stdout": output, "stderr": ""}, command=command)
        call = {"tool_name": "Bash", "tool_input": {"command": command}}
        return self.send("post-tool-use-failure", **call, error=f"Exit code {status}\n{output}")

    def edit(self, path):
        return self.tool("Edit", file_path=str(Path(self.fields["cwd"], path)))

    def plan(self, items):
        todos = [{"content": text, "status": status} for text, status in items.items()]
        return self.tool("TodoWrite", todos=todos)

    def reply(self, text):
        return self.send("stop", last_assistant_message=text)

    def hit_limit(self):
        return self.send("stop-failure", error="rate_limit", last_assistant_message="API Error")

    def end(self):
        return self.send("session-end", reason="other")


def unpacked(folder):
    """The executable as `init` unpacks it, which is what installed hooks call."""
    assert BINARY.exists(), f"{BINARY} is missing; run `make build`"
    return World(folder).install_program()


def without_notice(printed):
    """What a hook printed, less its line for the person's screen."""
    return re.sub(r',?"systemMessage":"(?:[^"\\]|\\.)*"(?=}\n\Z)', "", printed)


def assert_fits_a_hook(printed):
    """Agents take 10,000 bytes, of which the last 500 are for the person's line."""
    assert len(without_notice(printed).encode()) < 9500
    assert len(printed.encode()) < 10_000


def section(handoff, title):
    """The text under the first heading that begins with `title`, a pattern. "" if there is none."""
    found = re.search(rf"(?ms)^## (?:{title})[^\n]*(.*?)(?=^## |^Read more: |^<!--|\Z)", handoff)
    return found[1].strip() if found else ""


def task_in(handoff):
    """The last request, what it leans on and its work. Never empty, so `not in` tells."""
    text = section(handoff, "Current task|Last task")
    assert text, handoff
    return text


def to_do_in(handoff):
    """The open items of the agent's to-do list."""
    listed = re.search(r"(?m)to-do list.*:\n((?:- .*\n)+)", handoff)
    return [line[2:] for line in listed[1].splitlines()] if listed else []


def assert_in_order(text, *parts):
    rest = text
    for part in parts:
        _, found, rest = rest.partition(part)
        assert found, f"{part!r} is missing or out of order in:\n{text}"


def snapshot(folder):
    """Everything below a folder, to compare before and after."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def traces(folder, word):
    """The files below a folder that have a word in their name or bytes, in either case."""
    files = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in files}
    wanted = word.lower().encode()
    return [n for n, path in named.items() if wanted in (n.encode() + path.read_bytes()).lower()]


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
