"""Have the frozen program write a small store with one of everything.

    python -m tests.data.stores.write_store FOLDER

Run it once for each new format. A store that is kept here is never written again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.harness import World
from tests.support.remembering import remember, tool


def hold_sessions(world):
    first = world.session("claude-code")
    first.start()
    first.prompt("Fix the cart total before the zanzibar acquisition. Never use floats for money.")
    first.plan({"Round in the total": "completed", "Recheck the invoices": "pending"})
    first.edit("src/cart.py")
    first.shell("pytest tests/test_cart.py", "FAILED tests/test_cart.py::test_rounding", status=1)
    first.reply("The total now rounds once, at the end.")
    first.hit_limit()
    second = world.session("codex")
    assert "Fix the cart total" in second.start()
    second.prompt("Go on, and rename the coupon module to 割引.")
    second.reply("The coupon module is renamed.")
    second.end()
    world.run("maintain")


def write_pages(world):
    for body in ("Amounts are pounds.", "# Money\nAmounts are pennies. See [[deploys]]."):
        world.run("write-page", "--path", "notes/money.md", "--body", body, "--tag", "billing")
    [page] = world.data.glob("pages/*/notes/money.md")
    page.with_name("deploys.md").write_bytes(b"# Deploys\r\n\r\nThe heron script ships it.\r\n")


def keep_memories(world):
    remember(world, "The runtime is Node 18.")
    remember(world, "The runtime is Node 20.")
    world.run("consolidate")
    remember(world, "I prefer short answers.", "--global", "--pin")
    refuted = remember(world, "Staging listens on port 8001.")
    tool(world, "feedback", path=refuted["path"], signal="wrong", reason="It moved.")
    remember(world, "The cache is Redis.")
    world.run("forget", "Redis")


def keep_values(world):
    world.run("memory", "store", "api_style", "REST", "--namespace", "arch")
    world.run("memory", "store", "owner", "alice")
    world.run("memory", "store", "draft", "unwanted")
    world.run("memory", "delete", "draft")


def main(target):
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder).resolve())
        # A portable store names a checkout beside it by a relative path.
        world.data = world.folder / "ai-memory-data"
        world.env["AI_MEMORY_DATA_DIR"] = str(world.data)
        world.project = world.repository("webshop", "https://example.com/acme/webshop.git")
        world.install_program()
        settings = world.data / "settings.toml"
        settings.write_bytes(settings.read_bytes().replace(b"# budget = 6000", b"budget = 4000"))
        for step in (hold_sessions, write_pages, keep_memories, keep_values):
            step(world)
        world.run("forget", "--purge", "--text", "the zanzibar acquisition")
        shutil.copytree(world.data, target, ignore=shutil.ignore_patterns("local", "runtime"))


if __name__ == "__main__":
    main(sys.argv[1])
