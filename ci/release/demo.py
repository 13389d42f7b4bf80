"""Play a handoff from Claude Code to Codex through the real hook: `make demo`.

The agents are imitated: this sends the payloads that they send. All of it happens in a scratch
directory, and it fails if the handoff lacks one of the facts.
"""

import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.support.harness import AgentSession, World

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


class Narrated:
    """A session of Claude Code that prints each step."""

    def __init__(self, session: AgentSession) -> None:
        self.session, self.send = session, session.send

    def prompt(self, text: str) -> None:
        print(f"  > {text}")
        self.session.prompt(text)

    def check(self, command: str, output: str) -> None:
        print(f"    runs {command}: {output.splitlines()[-1]}")
        self.session.shell(command, output, status=int("FAILED" in output))

    def edit(self, path: str) -> None:
        print(f"    edits {path}")
        self.session.edit(path)

    def plan(self, items: dict[str, str]) -> None:
        print(f"    plans {len(items)} steps")
        self.session.plan(items)

    def reply(self, text: str) -> None:
        print(textwrap.indent(text, "    "))
        self.session.reply(text)


def work_until_the_limit(claude: Narrated) -> None:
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
        world = World(Path(folder).resolve(), program.resolve())
        (world.project / ".git" / "HEAD").write_bytes(b"ref: refs/heads/coupons-at-checkout\n")
        print("Claude Code, in a scratch repository:\n")
        work_until_the_limit(Narrated(world.session()))
        began = time.perf_counter()
        handoff = world.handoff("codex")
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
