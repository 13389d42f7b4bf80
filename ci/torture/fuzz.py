"""Run the properties of the tests on new seeds until the time is up: `make fuzz`.

It runs the module from source, in a scratch home. A failure is printed with the command that
repeats it, once for each line that raises.
"""

import argparse
import collections
import os
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.support.harness import World
from tests.support.properties import PROPERTIES, check

SLOWEST_SECONDS = 2  # of CPU time, for inputs of a few kilobytes


def fuzz(name: str, seed: int, seconds: float, folder: Path) -> tuple[int, int]:
    """How many cases ran, and how many failed."""
    deadline, cases, failures = time.monotonic() + seconds, 0, collections.Counter()
    while not cases or time.monotonic() < deadline:
        began = time.process_time()
        try:
            check(name, seed + cases, folder)
            took = time.process_time() - began
            assert took < SLOWEST_SECONDS, f"{name} took {took:.1f} s on seed {seed + cases}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            failures[place] += 1
            if failures[place] == 1:
                traceback.print_exc(limit=-6)
        cases += 1
    return cases, failures.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="for all properties together")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first one")
    parser.add_argument("--only", choices=PROPERTIES, help="one property")
    options = parser.parse_args()
    names, failed = [options.only] if options.only else [*PROPERTIES], 0
    print(f"First seed: {options.seed}")
    with tempfile.TemporaryDirectory(prefix="ai-memory-fuzz-") as scratch:
        world = World(Path(scratch).resolve())
        os.environ.clear()
        os.environ.update(world.env)
        for name in names:
            cases, failures = fuzz(name, options.seed, options.seconds / len(names), world.folder)
            print(f"{name:12} {cases:9,} cases {failures:6,} failed", flush=True)
            failed += failures
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
