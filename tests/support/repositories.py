"""Real git repositories, and work to leave in one."""

import os
import subprocess

from tests.support.syncing import GIT
from tests.support.tasks import OAUTH, leave

RULE = "Never use floats for money."


def git(world, folder, *words):
    person = ("-c", "user.name=Ana", "-c", "user.email=ana@example.com")
    env = world.env | {"PATH": world.env["PATH"] + os.pathsep + os.path.dirname(GIT)}
    subprocess.run([GIT, "-C", folder, *person, *words], env=env, check=True, capture_output=True)


def new_repository(world, name, origin="", first_commit="Begin"):
    (folder := world.folder / name).mkdir()
    git(world, folder, "init", "-qb", "main")
    git(world, folder, "commit", "--allow-empty", "-m", first_commit)
    if origin:
        git(world, folder, "remote", "add", "origin", origin)
    return folder


def work_in(world, folder):
    leave(world, OAUTH, cwd=folder)
    world.run("remember", RULE, cwd=folder)
