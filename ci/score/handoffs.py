"""Score the frozen program's handoffs on real sessions, and fail below the floors: `make score`.

SHARED holds the sessions and the scripts that judge them, which share no code with the product.
docs/figures.md describes the folder and each measure.
"""

import argparse
import importlib
import random
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "build" / "score"
PROGRAM = [str(ROOT / "dist" / "ai-memory")]
CUTS = 120
FLOORS = {
    "facts carried": 0.90,
    "request whole": 0.98,
    "last remark whole": 0.98,
    "next files named": 0.88,
}
READING_CASES = {"in mid-turn": 16, "at a turn's end": 8}


def judges(shared: Path, *names: str) -> list:
    sys.path[:0] = [str(shared / "sessions"), str(shared / "histories")]
    return [importlib.import_module(name) for name in names]


def histories(shared: Path) -> list[Path]:
    folders = (shared / "histories").iterdir()
    return sorted(folder for folder in folders if any(folder.glob("*.jsonl")))


def facts_carried(shared: Path) -> float:
    replay, score = judges(shared, "replay", "score")
    (OUTPUT / "facts").mkdir(parents=True, exist_ok=True)
    for transcript in sorted((shared / "sessions" / "transcripts").glob("*.jsonl")):
        text = replay.handoff(PROGRAM, transcript, None)
        (OUTPUT / "facts" / f"{transcript.stem}.md").write_text(text, encoding="utf-8")
    result = score.score(shared / "sessions" / "labels", OUTPUT / "facts")
    print(*(line for line in result.details if line.startswith("missed")), sep="\n")
    return sum(result.carried.values()) / sum(result.total.values())


def write_reading_cases(shared: Path, seed: int) -> Path:
    """Handoffs, and what really came next, for a reader who has seen neither."""
    cuts, steps, replay = judges(shared, "cuts", "steps", "replay")
    folder = OUTPUT / "reading"
    shutil.rmtree(folder, ignore_errors=True)
    number = READING_CASES["in mid-turn"]
    cuts.measure(PROGRAM, histories(shared), seed, number, folder)
    chance = random.Random(f"ends {seed}")
    paths = [path for history in histories(shared) for path in sorted(history.glob("*.jsonl"))]
    chance.shuffle(paths)
    for lines, taken in map(steps.read, paths):
        starts = [n for n, step in enumerate(taken) if step.kind == "prompt"]
        ends = [
            pair
            for pair in zip(starts, starts[1:], strict=False)
            if taken[pair[1] - 1].kind == "say"
        ]
        if not ends:
            continue
        start, end = chance.choice(ends)
        number += 1
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "cut.jsonl").write_bytes(b"".join(lines[: taken[end - 1].line + 1]))
            told = replay.handoff(PROGRAM, Path(scratch, "cut.jsonl"), None)
        for kind, text in (("handoffs", told), ("truth", cuts.truth(taken, start, end - 1))):
            (folder / kind / f"{number:02}.md").write_text(text, encoding="utf-8")
        if number == sum(READING_CASES.values()):
            break
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--seed", type=int, default=1, help="chooses the cuts")
    parser.add_argument("--reading", action="store_true", help="write cases for the reading test")
    options = parser.parse_args()
    shared = options.shared.resolve()
    if not (shared / "sessions" / "replay.py").exists():
        parser.error(f"{shared} has no sessions/replay.py; name the folder with SHARED=")
    if options.reading:
        print(f"The cases are in {write_reading_cases(shared, options.seed)}")
        return
    [cuts] = judges(shared, "cuts")
    scores = {"facts carried": facts_carried(shared)}
    scores |= cuts.measure(PROGRAM, histories(shared), options.seed, CUTS)
    for name, floor in FLOORS.items():
        print(f"{name:<20}{scores[name]:7.1%}  (floor {floor:.0%})")
    print(f"{'characters':<20}{scores['characters']:7.0f}")
    if below := [name for name, floor in FLOORS.items() if scores[name] < floor]:
        sys.exit(f"Below the floor: {', '.join(below)}")


if __name__ == "__main__":
    main()
