"""Play a handoff from Claude Code to Codex through the real hook: `make demo`.

The agents are imitated: this sends the payloads that they send. All of it happens in a scratch
directory, and it fails if the handoff lacks one of the facts.
"""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

TASK = "The cart total ignores quantity. Fix it. Never use floats for money."
REQUEST = "Now we need coupon codes at checkout. How would you store and apply them?"
OPTIONS = """A. Discount each line, as the invoices do.
B. Discount the total once. That avoids rounding each line.
Which do you want?"""
CART_TESTS, COUPON_TESTS = "pytest tests/test_cart.py -q", "pytest tests/test_coupons.py -q"
FIXED_FAILURE = "FAILED tests/test_cart.py::test_quantity - assert 300 == 600\n1 failed, 11 passed"
OPEN_FAILURE = (
    "FAILED tests/test_coupons.py::test_expired - KeyError: 'expires'\n1 failed, 4 passed"
)
PLAN = {
    "Apply a coupon to the total": "completed",
    "Reject expired coupons": "in_progress",
    "Document coupons in the README": "pending",
}
FACTS = {
    "the open request": "B, and reject expired ones",
    "the option that it picks": "B. Discount the total once",
    "the earlier task": "cart total ignores quantity",
    "the user's rule": "Never use floats for money",
    "the changed files": "shop/coupons.py",
    "the failing check": "test_expired",
    "the open plan": "Document coupons in the README",
    "the branch": "coupons-at-checkout",
    "why it stopped": "rate limit",
}
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("AI_MEMORY", "CLAUDE"))}
ENVIRONMENT["AI_MEMORY_BACKGROUND"] = "off"  # `maintain` would outlive the scratch directory


class Session:
    """One session of an agent, as its hooks tell of it."""

    def __init__(self, program: Path, project: Path, agent: str) -> None:
        self.command = [str(program.resolve()), "--data-dir", str(project.parent / "data"), "hook"]
        self.project, self.agent, self.id = project, agent, str(uuid.uuid4())

    def send(self, event: str, **fields: object) -> str:
        """Call the hook, and return what it tells the agent."""
        done = subprocess.run(
            [*self.command, "--event", event, "--agent", self.agent],
            input=json.dumps({"session_id": self.id, "cwd": str(self.project), **fields}).encode(),
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            check=True,
        )
        reply = json.loads(done.stdout).get("hookSpecificOutput", {})
        return str(reply.get("additionalContext", ""))

    def prompt(self, text: str) -> None:
        print(f"  > {text}")
        self.send("user-prompt-submit", prompt=text)

    def check(self, command: str, output: str) -> None:
        print(f"    runs {command}: {output.splitlines()[-1]}")
        call = {"tool_name": "Bash", "tool_input": {"command": command}}
        if "FAILED" in output:
            self.send("post-tool-use-failure", **call, error=f"Exit code 1\n{output}")
        else:
            self.send("post-tool-use", **call, tool_response={"stdout": output, "stderr": ""})

    def edit(self, path: str) -> None:
        print(f"    edits {path}")
        change = {"file_path": str(self.project / path)}
        self.send("post-tool-use", tool_name="Edit", tool_input=change, tool_response={})

    def plan(self, items: dict[str, str]) -> None:
        print(f"    plans {len(items)} steps")
        todos = [{"content": text, "status": status} for text, status in items.items()]
        self.send("post-tool-use", tool_name="TodoWrite", tool_input={"todos": todos})

    def reply(self, text: str) -> None:
        print(textwrap.indent(text, "    "))
        self.send("stop", last_assistant_message=text)


def work_until_the_limit(claude: Session) -> None:
    claude.send("session-start", source="startup")
    claude.prompt(TASK)
    claude.check(CART_TESTS, FIXED_FAILURE)
    claude.edit("shop/cart.py")
    claude.check(CART_TESTS, "12 passed")
    claude.reply("Fixed: total() summed unit prices.")
    claude.prompt(REQUEST)
    claude.reply(OPTIONS)
    claude.prompt("B, and reject expired ones")
    claude.plan(PLAN)
    claude.edit("shop/coupons.py")
    claude.edit("tests/test_coupons.py")
    claude.check(COUPON_TESTS, OPEN_FAILURE)
    refusal = "You've hit your limit; it resets at 5pm"
    print(f"    {refusal}")
    claude.send("stop-failure", error="rate_limit", last_assistant_message=refusal)


def main(program: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="ai-memory-demo-") as folder:
        project = Path(folder).resolve() / "shop"
        (project / ".git").mkdir(parents=True)
        (project / ".git" / "HEAD").write_bytes(b"ref: refs/heads/coupons-at-checkout\n")
        print("Claude Code, in a scratch repository:\n")
        work_until_the_limit(Session(program, project, "claude-code"))
        began = time.perf_counter()
        handoff = Session(program, project, "codex").send("session-start", source="startup")
        elapsed = (time.perf_counter() - began) * 1000
    print(f"\nYou start Codex in the same folder. Its hook takes {elapsed:.0f} ms, and tells it:\n")
    print(handoff)
    if missing := [name for name, fact in FACTS.items() if fact not in handoff]:
        sys.exit(f"\nThe handoff lacks {', '.join(missing)}.")
    if "test_quantity" in handoff:
        sys.exit("\nThe handoff shows a failure that was already fixed.")
    print("\nNo server ran, and no model wrote that. To set up your own agents:")
    print(f"  {program} init")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isfile(sys.argv[1]):
        sys.exit("usage: python -m ci.release.demo PROGRAM (`make demo` builds it and runs this)")
    main(Path(sys.argv[1]))
