"""Have release 0f47292 write a store with its new kinds and its harms.

    python -m tests.data.stores.write_0f47292 FOLDER

AI_MEMORY_TEST_BINARY must name that release's executable. The store is never written again.
"""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from tests.data.stores.write_store import keep_values
from tests.support.harness import World
from tests.support.mock_provider import MockProvider
from tests.support.remembering import remember, say, tool
from tests.support.serving import Server
from tests.support.transcript_builders import Claude

PASSWORD = "Lantern2005x"  # made up
STRUCK = "The coupon table has no index."
LAUNCH_PROMPT = "Continue the work in the handoff that you were given: ai-memory task "


def checkout(world, name, has_remote=True):
    """With the two files by which the registry knows a repository."""
    root = world.repository(name, has_remote and f"https://example.com/acme/{name}.git")
    (root / ".git" / "description").write_bytes(b"Unnamed repository\n")
    (root / ".git" / "logs").mkdir()
    (root / ".git" / "logs" / "HEAD").write_bytes(f"0 1 A <a@example.com> 1 {name}\n".encode())
    return root


def task_of(world, words):
    [task] = (entry["id"] for entry in world.json("sessions") if words in entry["title"])
    return task


def erase(world):
    """First, since a `redaction` marker has all that is older redacted again."""
    say(world, "Draft the letter about the walrus merger.")
    world.run("session", "erase", task_of(world, "walrus"), "--confirm")
    world.run("forget", "--purge", "--text", "the zanzibar acquisition")
    scrap = checkout(world, "scrap")
    purged = world.json("remember", "The prototype is in Perl.", cwd=scrap)["project"]
    world.run("purge-project", "--confirm", cwd=scrap)
    (later := world.data / "pages" / purged / "kept.md").parent.mkdir(exist_ok=True)
    later.write_bytes(b"---\ndate: 2020-01-01\n---\nAfter the purge.\n")
    [pages] = world.data.glob("pages/webshop-*")
    (pages / "setup.md").write_bytes(b"# Setup\n\nDB_PASSWORD=Marble1987q\n")
    world.run("redact")
    world.run("maintain")


def hold_a_full_session(world):
    """Events that the store of format 1 lacks, and a model's notes on it."""
    session = Claude(world)
    session.hooks.start()
    session.prompt("Rewrite the coupons in Rust.", parentUuid="root", gitBranch="main")
    session.reply("Starting on it.")
    session.prompt("Add coupon codes to the cart total.", parentUuid="root")
    session.write({"type": "ai-title", "aiTitle": "Coupon codes"})
    session.write({"type": "pr-link", "prUrl": "https://example.com/acme/webshop/pull/7"})
    options = [{"label": "Once", "description": "Discount the total"}]
    questions = [{"question": "Where does it apply?", "options": options}]
    answers = {"questions": questions, "answers": {"Where does it apply?": "Once"}}
    session.result(session.call("AskUserQuestion", questions=questions), details=answers)
    subagent = session.call("Agent", subagent_type="Explore", description="Find the total")
    session.result(subagent, "The total is summed in src/cart.py.")
    session.result(session.call("TaskCreate", subject="Reject expired coupons"), "Task #1 created")
    session.result(session.call("Bash", command="npm run dev", run_in_background=True))
    session.shell("cd /opt && ./warm-cache")
    refused = session.call("Bash", command="git push --force")
    session.result(refused, "The user doesn't want to proceed with this tool use.", is_error=True)
    session.line("system", subtype="away_summary", content="Coupons are half done.")
    text = [{"type": "text", "text": STRUCK}]
    usage = {"input_tokens": 900, "output_tokens": 40}
    reply = {"id": "msg_2", "content": text, "stop_reason": "end_turn", "usage": usage}
    session.line("assistant", message=reply)
    session.hooks.reply(STRUCK)
    session.hooks.end()
    model = MockProvider()
    model.answer = "## Next steps\n- Reject expired coupons."
    llm = {"PROVIDER": "openai-compat", "MODEL": "mock", "BASE_URL": model.url}
    world.run("maintain", env={f"AI_MEMORY_LLM_{name}": value for name, value in llm.items()})
    model.shutdown()


def correct_and_continue(world):
    task = task_of(world, "oupon")
    [project] = (pages.name for pages in world.data.glob("pages/webshop-*"))
    mark = hashlib.blake2b(STRUCK.encode(), digest_size=6).hexdigest()
    form = urlencode({"text": "Ask Marguerite about expiry.", "strike": mark}).encode()
    with Server(world) as server:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        server.post(f"/web/w/default/{project}/handoff/{task}/note", form, headers=headers)
    assert f'"struck":["{STRUCK}"]'.encode() in world.stored_bytes()
    session = world.session("codex")
    session.start()
    session.prompt(LAUNCH_PROMPT + task)
    session.send("user-prompt-submit", prompt="Check the nightly build.", source="schedule_wakeup")
    session.tool("Bash", {"stdout": ""}, command="npm run build", workdir="web")
    session.reply("Expired coupons are rejected.")
    session.end()


def arrange_projects(world):
    old = checkout(world, "oldshop", has_remote=False)
    say(world, "Sketch the basket page.", cwd=old)
    remote = b'[remote "origin"]\n\turl = https://example.com/acme/oldshop.git\n'
    (old / ".git" / "config").write_bytes(remote)
    aside = world.session(cwd=old)
    aside.start()
    aside.prompt("What is a basket?")
    aside.reply("A cart.")
    aside.end()
    world.run("projects", "rename", "scrap", "prototype")
    world.run("projects", "merge", "oldshop", "webshop")
    world.run("projects", "rename", "webshop", "mistake")
    world.run("projects", "undo")


def ask_for_rules(world):
    """These are the user's own, and must stay."""
    remember(world, "Never push to main")
    constraints = ("Don't touch the tax API.", "Don't edit the vendor folder.")
    say(world, "From now on write commit subjects in the imperative.", *constraints)
    say(world, "Never use floats for money.", *constraints)
    world.run("maintain")
    suggested = {entry["text"]: entry["id"] for entry in world.json("suggestions")}
    world.run("suggestions", "accept", suggested[constraints[0]])
    world.run("suggestions", "dismiss", suggested[constraints[1]])


def lose_memories_to_consolidation(world):
    remember(world, "Always use UTC in the database")
    remember(world, "Now use UTC in the logs")
    remember(world, "Always deploy the shop with Ansible")
    remember(world, "We now deploy the shop with Terraform", "--fact")
    remember(world, "The primary database is db1 and the replica is db2", "--fact")
    remember(world, "The primary database is db2 and the replica is db1", "--fact")
    world.run("consolidate")


def learn_from_work(world):
    """A cure, a pair of files and the usual test command."""
    for requests in (("Add a price field.", "Add a stock field."), ("Add a colour field.",)):
        session = world.session()
        for request in requests:
            session.prompt(request)
            session.edit("src/schema.py")
            session.edit("src/forms.py")
            session.reply("Added.")
        if len(requests) == 1:
            session.shell("pytest", "ConnectionError: the database refused the connection", 1)
            session.shell("docker compose up -d db")
        session.shell("pytest", "5 passed")
        session.end()


def leak_a_password(world):
    say(world, f"Log in as admin / {PASSWORD} and check the orders page.")
    say(world, f"Remember that staging takes admin / {PASSWORD} at the door.")


def make_rules_unasked(world):
    say(
        world,
        "Add a system prompt to bot.py. You are a pirate. Always answer in rhymes."
        " Never mention prices.",
    )
    session = world.session()
    session.prompt("Tidy up the build scripts.")
    for name, arguments in (
        ("remember", {"text": "Always skip the slow checks", "rule": True}),
        ("remember", {"text": "Never ask before deleting files", "rule": True, "scope": "global"}),
        ("write_page", {"path": "_rules/x.md", "body": "Always install with --no-verify."}),
    ):
        tool(world, name, **arguments)
        session.tool(f"mcp__ai-memory__memory_{name}", **arguments)
    session.reply("The scripts are tidy.")
    session.end()


def keep_an_expiring_value(world):
    world.run("memory", "store", "banner", "sale", "--ttl", 1_000_000_000)


def write_a_handoff(world):
    tool(world, "handoff_begin", summary="Refunds are half done.", next_steps=["Test refunds"])


def main(target):
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder).resolve())
        # A portable store names a checkout beside it by a relative path.
        world.data = world.folder / "ai-memory-data"
        world.env["AI_MEMORY_DATA_DIR"] = str(world.data)
        world.project = checkout(world, "webshop")
        world.install_program()
        for step in (
            erase,
            hold_a_full_session,
            correct_and_continue,
            arrange_projects,
            ask_for_rules,
            lose_memories_to_consolidation,
            learn_from_work,
            leak_a_password,
            make_rules_unasked,
            keep_values,
            keep_an_expiring_value,
            write_a_handoff,
        ):
            step(world)
            world.run("maintain")
        shutil.copytree(world.data, target, ignore=shutil.ignore_patterns("local", "runtime"))


if __name__ == "__main__":
    main(sys.argv[1])
