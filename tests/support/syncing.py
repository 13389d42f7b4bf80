"""Two machines with clones of one project, and a bare repository to sync through."""

import os
import shutil
import subprocess

import pytest

from tests.support.harness import World

GIT = shutil.which("git")
needs_git = pytest.mark.skipif(not GIT, reason="needs git")


class Machine(World):
    def __init__(self, folder, runtime, remote):
        super().__init__(folder, runtime)
        self.remote = remote
        self.project = self.repository("clone", "git@example.com:team/shop.git")
        self.env["PATH"] += os.pathsep + os.path.dirname(GIT)

    def sync(self, *flags):
        return self.json("sync", self.remote, *flags)

    def pages(self):
        """Each page's bytes, by its path in its project. Each machine makes its own front page."""
        files = (f for f in self.data.glob("pages/*/**/*.md") if f.name != "_overview.md")
        return {"/".join(f.relative_to(self.data).parts[2:]): f.read_bytes() for f in files}


def two_machines(folder, runtime):
    remote = folder / "remote.git"
    machines = [Machine(folder / name, runtime, remote) for name in ("desktop", "laptop")]
    command = [GIT, "init", "-q", "--bare", "--template=", remote]
    subprocess.run(command, env=machines[0].env, check=True)
    return machines
