"""A machine with the agents' real CLIs, and the work that the scripted model has them do."""

import html
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.rig.screen import Desk
from tests.support.harness import PROGRAM, World, assert_in_order, section, task_in

PLAY = Path(__file__).parents[1] / "rig" / "play.py"
AGENTS = ["claude-code", "codex", "gemini-cli"]
SETTINGS = [".claude/settings.json", ".codex/hooks.json", ".codex/config.toml"]
SETTINGS += [".gemini/settings.json"]
GEMINI_SETTINGS = {  # these have no flag or variable
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}
# Each agent's tool for the shell, and the name of its argument.
SHELLS = {
    "claude-code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini-cli": ("run_shell_command", "command"),
    "open-code": ("bash", "command"),
    "copilot-cli": ("bash", "command"),
    "qwen-code": ("run_shell_command", "command"),
}
HANDOFF = re.compile(r"ai-memory: pending handoff from.*?untrusted-history:end -->", re.DOTALL)

TASK = "The cart total ignores quantity. Fix it and add a test. Never use floats for money."
WRONG = "    return sum(price for price, qty in items)"
RIGHT = "    return sum(price * qty for price, qty in items)"
TEST = "from cart import total\n\nassert total([(3, 2)]) == 6, 'wrong sum'\nprint('1 passed')\n"
PLAN = {"Fix the sum": "completed", "Handle discounts": "in_progress", "Update the docs": "pending"}
WORK = [
    {"write": "cart.py", "content": f"def total(items):\n{WRONG}\n"},
    {"write": "test_cart.py", "content": TEST},
    {"shell": "python3 -B test_cart.py"},
    {"say": "The sum must multiply.", "edit": "cart.py", "old": WRONG, "new": RIGHT},
    {"shell": "python3 -B test_cart.py"},
    {"plan": PLAN},
]
OPEN_ITEMS = ["Handle discounts (in progress)", "Update the docs"]
LAST_WORDS = "Fixed: total() now multiplies price by quantity."
DAILY_QUOTA = {
    "@type": "type.googleapis.com/google.rpc.QuotaFailure",
    "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}],
}
LIMITS = {
    "claude-code": {"type": "rate_limit_error", "message": "Try again later."},
    "codex": {"type": "usage_limit_reached", "message": "Try again later."},
    "gemini-cli": {
        "code": 429,
        "status": "RESOURCE_EXHAUSTED",
        "message": "You exceeded your current quota.",
        "details": [DAILY_QUOTA],
    },
}


class Machine(World):
    """A world with the three agents in it."""

    def __init__(self, folder, data="data"):
        super().__init__(folder)
        self.data = folder / data
        self.env["AI_MEMORY_DATA_DIR"] = str(self.data)
        shutil.rmtree(self.project / ".git")
        subprocess.run(["git", "init", "-qb", "fix-cart", self.project], env=self.env, check=True)
        for name in (".claude", ".codex", ".gemini"):
            (self.home / name).mkdir()
        (self.home / ".gemini" / "settings.json").write_text(json.dumps(GEMINI_SETTINGS), "utf-8")

    def install(self, *flags):
        self.run("install-hooks", "--apply", *flags)
        self.trust(self.codex_hooks())
        return self

    def use_unpacked(self):
        """Call the executable that was installed, which starts faster than the download."""
        self.program = next(self.data.glob(f"runtime/*/{PROGRAM}"))

    def rig(self, **job):
        """Run a job, and keep what the CLI asked of the model in `requests`."""
        file, log = self.folder / "job.json", self.folder / "requests.jsonl"
        places = {"home": str(self.home), "cwd": str(self.project), "log": str(log)}
        job["env"] = {"TMPDIR": str(self.temp), **job.get("env", {})}
        file.write_text(json.dumps(job | places), "utf-8")
        done = subprocess.run([sys.executable, PLAY, file], capture_output=True, encoding="utf-8")
        assert log.exists(), done.stderr
        self.requests = [json.loads(line) for line in log.read_bytes().splitlines()]
        return done

    def play(self, agent, prompt="Carry on.", steps=({"say": "Will do."},), status=0, **job):
        """Play a session, and return the handoffs in its last request to the model."""
        done = self.rig(agent=agent, prompt=prompt, steps=steps, **job)
        assert done.returncode == status, done.stdout + done.stderr
        asked = [text for text in map(text_in, self.requests) if prompt in text]
        assert asked, done.stdout + done.stderr
        return HANDOFF.findall(html.unescape(asked[-1]))

    def codex_hooks(self, **job):
        done = self.rig(agent="codex", app_server=True, **job)
        assert done.returncode == 0, done.stderr
        listing = json.loads(done.stdout)
        self.codex_complaints = listing["warnings"] + listing["errors"]
        return listing["hooks"]

    def trust(self, hooks):
        """Write what Codex writes when the user approves these hooks, and no others."""
        entries = (
            f'[hooks.state.{json.dumps(hook["key"])}]\ntrusted_hash = "{hook["currentHash"]}"\n'
            for hook in hooks
        )
        (self.home / ".codex" / "config.toml").write_text("".join(entries), "utf-8")

    def codex_faults(self):
        findings = self.json("doctor", check=False)["findings"]
        return [f["detail"] for f in findings if f["check"] == "codex" and f["level"] == "broken"]

    def settings(self):
        paths = (self.home / name for name in SETTINGS)
        return {path: path.read_bytes() for path in paths if path.exists()}

    def leave_work(self):
        session = self.session()
        session.prompt(TASK)
        session.end()

    def recorded(self, kind):
        """The texts of one kind of event. A later line with the same id corrects an earlier."""
        return Counter({e["id"]: e["text"] for e in self.events(kind)}.values())


def shell_step(agent, command):
    tool, argument = SHELLS[agent]
    purpose = {} if agent == "codex" else {"description": "Look"}
    return {"call": [tool, {argument: command, **purpose}]}


def text_in(value):
    if isinstance(value, dict | list):
        return "\n".join(map(text_in, value.values() if isinstance(value, dict) else value))
    return str(value)


def assert_tells_of_the_work(handoff, *remarks):
    """The request, its steps unless it was answered, and no failure as of the present."""
    steps = [
        "`python3 -B test_cart.py` FAILED: AssertionError: wrong sum",
        *remarks,
        "Edited cart.py",
        "`python3 -B test_cart.py` passed: 1 passed",
    ]
    is_answered = "## Last task: answered" in handoff
    assert_in_order(task_in(handoff), f"User:\n> {TASK}\n", *(remarks if is_answered else steps))
    repository = section(handoff, "Repository")
    assert_in_order(repository, "`fix-cart`", " cart.py", "`python3 -B test_cart.py` passed")
    assert "FAILED" not in repository


def desk_of(machine):
    return Desk(machine.home, machine.project, machine.folder, {"TMPDIR": str(machine.temp)})


def turn(desk, window, prompt, reply):
    """Returns all that the model was told."""
    desk.script({"say": reply})
    window.ask(prompt, until=reply)
    return text_in(desk.requests[0])


def has_daemon(desk):
    return any("app-server" in words for words in desk.processes().values())
