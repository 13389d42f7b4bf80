"""Score the learning of rules through the frozen program's hooks: `make rule-score`.

Each file in data/rules has prompts, written by a model and model-labelled as stating a standing
instruction or not. Every prompt is a session in a project of its own. Whatever it leaves among the
memories counts as learned, be it a rule or a fact.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

from ci.score.recall import ROOT, run_in


def teaches(folder: Path, prompts: list[str]) -> list[bool]:
    run = functools.partial(run_in, folder)
    for number, prompt in enumerate(prompts):
        payload = {"session_id": str(number), "cwd": str(folder / str(number)), "prompt": prompt}
        for event in ("user-prompt", "session-end"):
            run("hook", "--event", event, stdin=json.dumps(payload))
    run("maintain")
    ids = {project["name"]: project["id"] for project in json.loads(run("projects", "--json"))}
    pages = (folder / "data" / "pages" / ids[str(number)] for number in range(len(prompts)))
    return [any(project.glob("memories/*.md")) for project in pages]


def main() -> None:
    for path in sorted((ROOT / "ci" / "score" / "data" / "rules").glob("*.jsonl")):
        cases = [*map(json.loads, path.read_text(encoding="utf-8").splitlines())]
        with tempfile.TemporaryDirectory() as folder:
            answers = teaches(Path(folder), [case["prompt"] for case in cases])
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
