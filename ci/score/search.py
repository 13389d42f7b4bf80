"""Score search on a retrieval benchmark, through the frozen program: `make search-score`.

Each conversation becomes a project and each session a page, which opens with the session's date as
the data gives it. Every question is searched as typed, over MCP.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support.harness import World
from tests.support.remembering import call_tools


def ranks(world: World, conversation: dict, with_dates: bool) -> list[int]:
    """For each question, the rank of the first page that answers it, or 0."""
    project = {"project": conversation["id"]}
    pages = (
        {"path": f"{key}.md", "body": f"{session['date']}\n\n" * with_dates + session["text"]}
        for key, session in conversation["sessions"].items()
    )
    call_tools(world, [("memory_write_page", project | page) for page in pages])
    questions = conversation["questions"]
    calls = [("memory_query", project | {"query": q["q"], "limit": 5}) for q in questions]
    found = ([hit["path"][:-3] for hit in reply["hits"]] for reply in call_tools(world, calls))
    return [
        next((rank for rank, page in enumerate(pages, 1) if page in question["sessions"]), 0)
        for question, pages in zip(questions, found, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", type=Path)
    conversations = json.loads(parser.parse_args().benchmark.read_bytes())
    for with_dates, name in ((True, "with their dates"), (False, "without dates")):
        with tempfile.TemporaryDirectory() as folder:
            world = World(Path(folder).resolve())
            world.data.mkdir()
            (world.data / "settings.toml").write_text("[mcp]\nall_projects = true\n", "utf-8")
            found = [rank for c in conversations for rank in ranks(world, c, with_dates)]
        first, in_five = found.count(1) / len(found), 1 - found.count(0) / len(found)
        print(f"Pages {name}: hit@1 {first:.1%}, hit@5 {in_five:.1%} of {len(found)} questions")


if __name__ == "__main__":
    main()
