"""Score recall through the frozen program's prompt hook: `make recall-score`.

Each file in data/recall is one project's memories and prompts. Every prompt opens a new session.
"""

import functools
import json
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("AI_MEMORY_TEST_BINARY") or ROOT / "dist" / "ai-memory"


def read_cases(path: Path) -> tuple[list[str], list[tuple[str, str]]]:
    """The memories, and each prompt with the memory that it should bring back, or ""."""
    memories, prompts = [], []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith(("? ", "! ")):
            prompts.append((line[2:], memories[-1] if line[0] == "?" else ""))
        elif line and line[0] != "#":
            memories.append(line)
    return memories, prompts


def run_in(folder: str | Path, *arguments: str, stdin: str = "") -> str:
    """The frozen program, with this folder as its home and its data below it."""
    command = [BINARY, "--data-dir", f"{folder}/data", *arguments]
    env = {"HOME": str(folder), "AI_MEMORY_BACKGROUND": "off"}
    return subprocess.check_output(command, input=stdin, cwd=folder, env=env, encoding="utf-8")


def recalled(folder: str, memories: list[str], prompts: list[str]) -> list[list[str]]:
    run = functools.partial(run_in, folder)

    def ask(prompt: str) -> list[str]:
        payload = {"session_id": str(uuid.uuid4()), "cwd": folder, "prompt": prompt}
        printed = json.loads(run("hook", "--event", "user-prompt", stdin=json.dumps(payload)))
        context = printed.get("hookSpecificOutput", {}).get("additionalContext", "")
        return [memory for memory in memories if memory in context]

    for memory in memories:
        run("remember", "--fact", memory)
    return [*map(ask, prompts)]


def main() -> None:
    for path in sorted((ROOT / "ci" / "score" / "data" / "recall").glob("*.txt")):
        memories, cases = read_cases(path)
        with tempfile.TemporaryDirectory() as folder:
            answers = recalled(folder, memories, [prompt for prompt, _ in cases])
        results = [(wanted, got) for (_, wanted), got in zip(cases, answers, strict=True)]
        related = [(wanted, got) for wanted, got in results if wanted]
        unrelated = [got for wanted, got in results if not wanted]
        print(
            f"{path.stem}: {len(memories)} memories;"
            f" hits {sum(wanted in got for wanted, got in related)}/{len(related)},"
            f" with {sum(len(set(got) - {wanted}) for wanted, got in related)} others beside them;"
            f" false injections {sum(map(bool, unrelated))}/{len(unrelated)}"
        )


if __name__ == "__main__":
    main()
