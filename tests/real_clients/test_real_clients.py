"""The real agents' CLIs hand work to each other, against a mock model and with no server."""

import html
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.harness import BINARY, World, assert_in_order, section, task_in, to_do_in

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

PLAY = Path(__file__).parents[1] / "rig" / "play.py"
AGENTS = ["claude-code", "codex", "gemini-cli"]
SETTINGS = [".claude/settings.json", ".codex/hooks.json", ".codex/config.toml"]
SETTINGS += [".gemini/settings.json"]
GEMINI_SETTINGS = {  # these have no flag or variable
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}
HANDOFF = re.compile(r"ai-memory: pending handoff from.*?untrusted-history:end -->", re.DOTALL)

TASK = "The cart total ignores quantity. Fix it and add a test. Never use floats for money."
WRONG, RIGHT = (
    f"    return sum({term} for price, qty in items)" for term in ("price", "price * qty")
)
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


def text_in(value):
    if isinstance(value, dict | list):
        return "\n".join(map(text_in, value.values() if isinstance(value, dict) else value))
    return str(value)


def assert_tells_of_the_work(handoff, *remarks):
    """The request, its steps in order, and a failure that is no longer of the present."""
    assert_in_order(
        task_in(handoff),
        f"User:\n> {TASK}\n",
        "`python3 -B test_cart.py` FAILED: AssertionError: wrong sum",
        *remarks,
        "Edited cart.py",
        "`python3 -B test_cart.py` passed: 1 passed",
    )
    repository = section(handoff, "Repository")
    assert_in_order(repository, "`fix-cart`", " cart.py", "`python3 -B test_cart.py` passed")
    assert "FAILED" not in repository


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


@pytest.mark.parametrize("ending", ["exit", "kill", "limit"])
@pytest.mark.parametrize("source", AGENTS)
def test_both_other_agents_are_told_the_facts(machine, source, ending):
    last_step, status = {
        "exit": ({"say": LAST_WORDS}, 0),
        "kill": ({"signal": "SIGKILL"}, 137),
        "limit": ({"http_error": 429, "error": LIMITS[source]}, 1),
    }[ending]
    # Headless Gemini tells neither a hook nor its transcript of a limit: its turn just ends.
    names_limit = ending == "limit" and source != "gemini-cli"
    machine.install()
    assert machine.play(source, TASK, [*WORK, last_step], status) == []

    # A receiver that is recorded would be the newest session, and the next one's source.
    for receiver in (agent for agent in AGENTS if agent != source):
        [handoff] = machine.play(receiver, env={"AI_MEMORY_PERSIST": "false"})
        assert handoff.startswith(f"ai-memory: pending handoff from {source}")
        assert_tells_of_the_work(handoff, "The sum must multiply.")
        assert to_do_in(handoff) == OPEN_ITEMS
        assert ("## Last task: answered" in handoff) == (ending == "exit")
        assert ("## Current task: unfinished" in handoff) == (ending != "exit")
        assert (f"Agent, last: {LAST_WORDS}" in handoff) == (ending == "exit")
        assert ("## Current task: unfinished, stopped by a usage" in handoff) == names_limit
        assert ("limit" in handoff) == names_limit
        assert ("interrupted" in handoff.lower()) == (ending != "exit" and not names_limit)

    assert machine.recorded("prompt") == {TASK: 1}
    assert machine.recorded("command") == {"python3 -B test_cart.py": 2}
    assert max(machine.recorded("reply").values()) == 1
    assert len({event["id"] for event in machine.events("edit") if not event.get("git")}) == 3


@pytest.mark.parametrize("agent", AGENTS)
def test_every_hook_works_from_an_awkward_path_and_nothing_is_recorded_twice(tmp_path, agent):
    name = 'Jane\'s "記憶"　$HOME ${HOME} & `id` (x86)'
    machine = Machine(tmp_path.resolve(), name).install("--all-events")
    machine.leave_work()
    steps = [{"say": "I will check.", "shell": "python3 --version"}, {"say": "All is well."}]
    [handoff] = machine.play(agent, "Carry on.", steps)
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert machine.recorded("command") == {"python3 --version": 1}
    said = " ".join(machine.recorded("reply").elements())
    assert said.count("I will check.") == said.count("All is well.") == 1
    journal = b"".join(log.read_bytes() for log in machine.data.glob("journal/**/*.jsonl"))
    assert b"pending handoff" not in journal
    assert machine.json("handoff")["handoff"]["agent"] == "claude-code"  # a script consumes nothing
    assert not (machine.data / "local" / "errors.jsonl").exists()


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_still_works_when_the_runtime_is_gone(machine, agent):
    machine.install()
    shutil.rmtree(machine.data)
    assert machine.play(agent, steps=[{"shell": "touch done"}, {"say": "Done."}]) == []
    assert (machine.project / "done").exists()


def test_a_session_of_codexs_shared_server_is_not_called_still_open(machine):
    show = [str(BINARY), "--data-dir", str(machine.data), "handoff"]
    done = machine.install().rig(agent="codex", app_server=True, prompt=TASK, then=show)
    assert "Never use floats for money" in done.stdout, done.stderr
    assert "(still open)" not in done.stdout


def test_codex_runs_no_hook_until_the_user_trusts_it(machine):
    machine.run("install-hooks", "--apply")
    machine.leave_work()
    assert {hook["trustStatus"] for hook in machine.codex_hooks()} == {"untrusted"}
    assert machine.play("codex") == []
    assert machine.recorded("prompt") == {TASK: 1}


@pytest.mark.parametrize("flags", [[], ["--all-events"]], ids=["usual", "all events"])
def test_doctor_and_codex_agree_on_which_hooks_are_trusted(tmp_path, flags):
    machine = Machine(tmp_path.resolve(), "Jane's 記憶")
    machine.run("install-hooks", "--apply", *flags)
    hooks = machine.codex_hooks()
    installed = json.loads((machine.home / ".codex" / "hooks.json").read_bytes())["hooks"]
    assert (len(hooks), machine.codex_complaints) == (len(installed), [])
    for trusted in (hooks[::2], hooks[1::2], hooks):
        machine.trust(trusted)
        refused = {h["eventName"] for h in machine.codex_hooks() if h["trustStatus"] != "trusted"}
        assert len(refused) == len(hooks) - len(trusted)
        named = set(re.findall(r"\w+", " ".join(machine.codex_faults()))) & set(installed)
        assert {event.lower() for event in named} == {event.lower() for event in refused}


@pytest.mark.parametrize("cause", ["moved", "feature off", "unknown key", "byte order mark"])
def test_doctor_notices_whatever_makes_codex_drop_our_hooks(machine, cause):
    folder, variables = machine.install().home / ".codex", {}
    hooks, config = folder / "hooks.json", folder / "config.toml"
    if cause == "moved":
        variables = {"CODEX_HOME": str(folder.rename(machine.home / "codex"))}
    elif cause == "feature off":
        config.write_bytes(config.read_bytes() + b"[features]\nhooks = false\n")
    else:
        opening = b'{"$schema": "",' if cause == "unknown key" else b"\xef\xbb\xbf{"
        hooks.write_bytes(opening + hooks.read_bytes()[1:])
    machine.env |= variables
    assert "trusted" not in {hook["trustStatus"] for hook in machine.codex_hooks(env=variables)}
    assert machine.codex_faults()


def test_installing_leaves_the_users_own_codex_hooks_trusted(machine):
    own = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "true"}]}]}}
    (machine.home / ".codex" / "hooks.json").write_text(json.dumps(own), "utf-8")
    machine.trust(machine.codex_hooks())
    machine.run("install-hooks", "--apply")
    trusted = [hook for hook in machine.codex_hooks() if hook["trustStatus"] == "trusted"]
    assert [hook["command"] for hook in trusted] == ["true"]


def launcher(machine):
    return [str(BINARY), "--data-dir", str(machine.data), "run"]


def test_run_gives_claude_code_hooks_for_one_launch(machine):
    theirs = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "touch stopped"}]}]}}
    (machine.home / ".claude" / "settings.json").write_text(json.dumps(theirs), "utf-8")
    machine.leave_work()
    before = machine.settings()
    [handoff] = machine.play("claude-code", launcher=launcher(machine))
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert (machine.project / "stopped").exists()
    assert machine.settings() == before
    assert machine.play("claude-code") == []


def test_run_gives_codex_hooks_for_one_launch_once_they_are_trusted(tmp_path):
    machine = Machine(tmp_path.resolve(), "R&D's 記憶 (100%)")
    machine.leave_work()
    assert machine.play("codex", launcher=launcher(machine)) == []
    machine.trust(machine.codex_hooks(launcher=launcher(machine)))
    [handoff] = machine.play("codex", launcher=launcher(machine))
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert not (machine.home / ".codex" / "hooks.json").exists()
    assert machine.codex_hooks() == []
