"""Score `why` on real histories: does it list every session whose transcript edits a file?

A history is a folder of one project's Claude Code and Codex transcripts. The edits are counted
here, from the transcripts, with none of the program's parsers.
"""

import argparse
import collections
import json
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ai_memory import digest
from tests.support.harness import World

EDITING_TOOLS = ("Edit", "MultiEdit", "Write", "NotebookEdit")
PATCHED = re.compile(r"(?m)^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)")


def claude_edits(records: list[dict]) -> Iterator[str]:
    """Those with a result that is no error."""
    contents = (record.get("message", {}).get("content") for record in records)
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    worked = {b["tool_use_id"] for b in blocks if "tool_use_id" in b and not b.get("is_error")}
    for block in blocks:
        if block.get("name") in EDITING_TOOLS and block["id"] in worked:
            yield block["input"].get("file_path") or block["input"]["notebook_path"]


def codex_edits(records: list[dict]) -> Iterator[str]:
    payloads = [record["payload"] for record in records]
    worked = {p.get("call_id") for p in payloads if "Success" in str(p.get("output"))}
    for payload in payloads:
        if payload.get("name") == "apply_patch" and payload["call_id"] in worked:
            yield from PATCHED.findall(payload["input"])


def load(transcript: Path, home: Path) -> tuple[str, list[str]]:
    """Put it where its agent would. Returns its session's name, and the files that it edits."""
    records = [*map(json.loads, transcript.read_bytes().splitlines())]
    if records[0]["type"] != "session_meta":
        copy = home / ".claude" / "projects" / "x" / transcript.name
        name = f"claude-code-{transcript.stem}"
        edits = claude_edits(records)
    else:
        copy = home / ".codex" / "sessions" / f"rollout-{transcript.name}"
        meta = records[0]["payload"]
        parent = re.search(r'"parent_thread_id": "([^"]+)', json.dumps(meta["source"]))
        name = f"codex-{parent[1] if parent else meta['id']}"  # a subagent works for its parent
        edits = codex_edits(records)
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(transcript, copy)
    return name, [*edits]


def score(history: Path, world: World, count: int, seed: int) -> str:
    sessions = [load(transcript, world.home) for transcript in sorted(history.glob("*.jsonl"))]
    world.run("import", "sessions")
    project = max(world.json("projects"), key=lambda p: p["sessions"])
    root = project["folders"][0] + "/"
    editors = collections.defaultdict(set)
    for name, edits in sessions:
        for path in (path for path in edits if path.startswith(root) or path[0] != "/"):
            editors[path.removeprefix(root)].add(digest(f"{project['id']}/{name}", 4))
    files = random.Random(seed).sample(sorted(editors), min(count, len(editors)))
    complete = others = 0
    for file in files:
        story = world.json("why", "--project", project["id"], file)
        listed = {change["session"] for change in story}
        complete += editors[file] <= listed
        others += len(listed - editors[file])
        if missing := editors[file] - listed:
            print(f"  {file} lacks {', '.join(sorted(missing))}")
    return (
        f"{history.name}: every session is listed for {complete} of {len(files)} files;"
        f" {others} more were listed, as for a change made by a command"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path, nargs="+")
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for history in options.histories:
        with tempfile.TemporaryDirectory() as folder:
            print(score(history, World(Path(folder).resolve()), options.files, options.seed))


if __name__ == "__main__":
    main()
