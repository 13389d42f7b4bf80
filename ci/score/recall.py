"""Score recall through the frozen program's prompt hook: `make recall-score`.

Each file in data/recall is one project's memories and prompts. Every prompt opens a new session.
"""

import tempfile
from pathlib import Path

from tests.support.harness import World


def read_cases(path: Path) -> tuple[list[str], list[tuple[str, str]]]:
    """The memories, and each prompt with the memory that it should bring back, or ""."""
    memories, prompts = [], []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith(("? ", "! ")):
            prompts.append((line[2:], memories[-1] if line[0] == "?" else ""))
        elif line and line[0] != "#":
            memories.append(line)
    return memories, prompts


def recalled(world: World, memories: list[str], prompts: list[str]) -> list[list[str]]:
    for memory in memories:
        world.run("remember", "--fact", memory)
    told = (world.session().prompt(prompt) for prompt in prompts)
    return [[memory for memory in memories if memory in context] for context in told]


def main() -> None:
    for path in sorted((Path(__file__).parent / "data" / "recall").glob("*.txt")):
        memories, cases = read_cases(path)
        with tempfile.TemporaryDirectory() as folder:
            answers = recalled(
                World(Path(folder).resolve()), memories, [prompt for prompt, _ in cases]
            )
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
