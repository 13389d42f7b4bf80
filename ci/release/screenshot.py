"""Make docs/screenshot.png from made-up sessions: `python -m ci.release.screenshot`."""

import json
import tempfile
from pathlib import Path

from tests.support.browsing import Person, chromium
from tests.support.harness import ROOT, World
from tests.support.serving import Server

# The scratch folders and the long command that names them, as they would be on a real machine.
AS_INSTALLED = """folder => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT)
    while (texts.nextNode())
        texts.currentNode.data = texts.currentNode.data
            .replace(/.*(?= continue [0-9a-f]{8}$)/, "ai-memory").replace(folder, "/home/dana")
}"""


def work(world: World) -> None:
    claude = world.session("claude-code")
    claude.start()
    claude.prompt("The cart total ignores quantity. From now on, never use floats for money.")
    claude.edit("src/cart.py")
    claude.shell("pytest -q", "FAILED tests/test_cart.py::test_discount\n1 failed", status=1)
    claude.reply("`total()` now multiplies by quantity. The discount test still fails.")
    claude.prompt("Fix that too.")
    claude.hit_limit()
    claude.end()
    world.pass_time(minutes=4)

    codex = world.session("codex")
    codex.start()
    codex.prompt("Continue.")
    codex.edit("src/cart.py")
    codex.shell("pytest -q", "12 passed")
    subject = "Count quantities and discounts in the cart total"
    codex.shell(f'git commit -am "{subject}"', f"[main 4f2a9c1] {subject}")
    codex.reply("Discounts now apply once to the total, in pennies. All 12 tests pass.")
    codex.end()
    world.pass_time(minutes=35)

    gemini = world.session("gemini-cli")
    gemini.prompt("Verify the signatures of payment webhooks.")
    gemini.edit("src/webhooks.py")
    gemini.reply("`verify()` checks the HMAC. Replayed events are not rejected yet.")
    gemini.prompt("Reject those as well.")
    gemini.hit_limit()
    world.pass_time(minutes=6)

    codex = world.session("codex")
    codex.prompt("Add VAT to the invoices. I'd like a PR when you are through.")
    codex.edit("src/invoice.py")
    codex.hit_limit()
    world.pass_time(minutes=2)
    found = {"kind": "rule", "text": "Open a PR when you finish.", "quotes": ["I'd like a PR"]}
    world.run("reflect", "--from", "-", stdin=json.dumps({"memories": [found]}).encode())
    world.run("maintain")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder).resolve())
        world.install_program()
        work(world)
        with chromium() as browser, Server(world) as server:
            page = Person(browser, server, script=True).page
            page.set_viewport_size({"width": 1040, "height": 1054})
            page.goto(f"{server.url}/web/w/default/shop")
            page.evaluate(AS_INSTALLED, str(world.folder))
            page.screenshot(path=ROOT / "docs" / "screenshot.png")


if __name__ == "__main__":
    main()
