"""Score the learning of rules through the frozen program's hooks: `make rule-score`.

Each file in data/rules has prompts, written by a model and model-labelled as stating a standing
instruction or not. Every prompt is a session in a project of its own. Whatever it leaves among the
memories counts as learned, be it a rule or a fact.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.support.harness import World


def teaches(world: World, prompts: list[str]) -> list[bool]:
    for number, prompt in enumerate(prompts):
        session = world.session(cwd=world.folder / str(number))
        session.prompt(prompt)
        session.end()
    world.run("maintain")
    ids = {project["name"]: project["id"] for project in world.json("projects")}
    pages = (world.data / "pages" / ids[str(number)] for number in range(len(prompts)))
    return [any(project.glob("memories/*.md")) for project in pages]


def main() -> None:
    for path in sorted((Path(__file__).parent / "data" / "rules").glob("*.jsonl")):
        cases = [*map(json.loads, path.read_text(encoding="utf-8").splitlines())]
        with tempfile.TemporaryDirectory() as folder:
            answers = teaches(World(Path(folder).resolve()), [case["prompt"] for case in cases])
        learned = [case["rule"] for case, taught in zip(cases, answers, strict=True) if taught]
        print(
            f"{path.stem}: {len(cases)} prompts;"
            f" {sum(learned)} of {len(learned)} learned are right;"
            f" {sum(case['rule'] for case in cases) - sum(learned)} rules were missed"
        )
        for case, taught in zip(cases, answers, strict=True):
            if taught != case["rule"] and path.stem in sys.argv[1:]:
                print("  wrong: " if taught else "  missed:", repr(case["prompt"]))


if __name__ == "__main__":
    main()
