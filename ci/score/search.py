"""Score search on a retrieval benchmark, through the frozen program: `make search-score`.

Each conversation becomes a project and each session a page, which opens with the session's date as
the data gives it. Every question is searched as typed, over MCP.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

BINARY = Path(__file__).resolve().parents[2] / "dist" / "ai-memory"


def call_tools(folder: str, calls: list[tuple[str, dict]]) -> list[dict]:
    requests = (
        {"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": t, "arguments": a}}
        for n, (t, a) in enumerate(calls)
    )
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [BINARY, "--data-dir", folder, "mcp"]
    printed = subprocess.check_output(command, input=lines.encode(), cwd=folder)
    return [json.loads(json.loads(x)["result"]["content"][0]["text"]) for x in printed.splitlines()]


def ranks(folder: str, conversation: dict, with_dates: bool) -> list[int]:
    """For each question, the rank of the first page that answers it, or 0."""
    project = {"project": conversation["id"]}
    pages = (
        {"path": f"{key}.md", "body": f"{session['date']}\n\n" * with_dates + session["text"]}
        for key, session in conversation["sessions"].items()
    )
    call_tools(folder, [("memory_write_page", project | page) for page in pages])
    questions = conversation["questions"]
    calls = [("memory_query", project | {"query": q["q"], "limit": 5}) for q in questions]
    return [
        next((hit["rank"] for hit in reply["hits"] if hit["path"][:-3] in question["sessions"]), 0)
        for question, reply in zip(questions, call_tools(folder, calls), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", type=Path)
    conversations = json.loads(parser.parse_args().benchmark.read_bytes())
    for with_dates, name in ((True, "with their dates"), (False, "without dates")):
        with tempfile.TemporaryDirectory() as folder:
            found = [rank for c in conversations for rank in ranks(folder, c, with_dates)]
        first, in_five = found.count(1) / len(found), 1 - found.count(0) / len(found)
        print(f"Pages {name}: hit@1 {first:.1%}, hit@5 {in_five:.1%} of {len(found)} questions")


if __name__ == "__main__":
    main()
