"""Try real models: `python -m ci.score.provider URL MODEL [EMBEDDING_URL EMBEDDING_MODEL]`.

The servers must be OpenAI-compatible. The built program runs in a scratch directory, on made-up
text. It fails if a server can't be used; what a model makes of the text is only printed.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support.harness import World

PASSED_ON = ("LLM_API_KEY", "EMBEDDING_API_KEY", "SSL_CERT_FILE")
# A query shares no word with its page.
PAGES = {
    "automobile repair": "The mechanic replaced the car's brakes.",
    "baking bread": "Knead the dough and let the loaf rise before it goes in the oven.",
    "stormy weather": "Heavy rain, thunder and strong winds are forecast.",
    "login credentials": "Users sign in with a name and a passphrase.",
    "sluggish database": "The SQL query takes ten seconds because an index is missing.",
}


def turn_on(world, role, url, model):
    settings = {"PROVIDER": "openai-compat", "BASE_URL": url, "MODEL": model}
    world.env |= {f"AI_MEMORY_{role}_{name}": value for name, value in settings.items()}


def timed(world, role, command, *flags):
    began = time.monotonic()
    done = world.run(command, *flags, check=False)
    seconds, status = time.monotonic() - began, world.json("status")["providers"][role]
    print(done.stderr + done.stdout, end="")
    print(f"{command} took {seconds:.1f} s; {status['state']}: {status['detail']}")


def try_llm(world, url, model):
    turn_on(world, "LLM", url, model)
    print(world.run("llm-test", "--prompt", "What is the capital of France?").stdout, end="")
    session = world.session()
    session.prompt("The cart total ignores quantity. Fix it, then add coupon codes.")
    session.edit("cart.py")
    session.shell("pytest -q", "FAILED test_coupons.py::test_expired - KeyError: 'expires'", 1)
    session.reply("`total()` now multiplies by quantity. Expired coupons are not rejected yet.")
    session.prompt("We use uv here, not pip. And keep coupons in SQLite, to survive a restart.")
    session.reply("Understood. Coupons stay in SQLite.")
    session.end()
    timed(world, "llm", "reflect", "--agent", "llm", "--once", "--yes")


def try_embeddings(world, url, model):
    def count_found():
        firsts = [world.json("search", query)[:1] for query in PAGES]
        return sum(hit["path"] == f"{n}.md" for n, hits in enumerate(firsts) for hit in hits)

    for number, text in enumerate(PAGES.values()):
        world.run("write-page", "--path", f"{number}.md", "--body", text)
    by_words = count_found()
    turn_on(world, "EMBEDDING", url, model)
    timed(world, "embedding", "maintain")
    assert world.json("status")["providers"]["embedding"]["state"] == "on"
    print(f"First of {len(PAGES)} pages: {by_words} by words, {count_found()} with embeddings")


def main(arguments):
    if len(arguments) not in (2, 4):
        sys.exit(__doc__)
    for trial, server in ((try_llm, arguments[:2]), (try_embeddings, arguments[2:])):
        if server:
            with tempfile.TemporaryDirectory() as folder:
                world = World(Path(folder).resolve())
                world.env |= {name: os.environ[name] for name in PASSED_ON if name in os.environ}
                trial(world, *server)


if __name__ == "__main__":
    main(sys.argv[1:])
