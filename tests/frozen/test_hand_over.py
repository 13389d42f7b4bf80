"""The downloaded file passes a command on to the store's runtime, and nothing is changed by it."""

import os

from tests.support.harness import BINARY

AWKWARD = ['say "a b"', "two  spaces", "C:\\dir\\", 'a\\"b\\\\"', "", "表ソ não 🙂", "%PATH% & *"]


def test_arguments_input_and_status_pass_through_the_single_file(world):
    world.run("init")
    for number, text in enumerate(AWKWARD):
        world.run("memory", "store", f"key{number}", text, program=BINARY)
        assert world.json("memory", "get", f"key{number}")["value"] == text
    world.run(
        "write-page", "--path", "a", "--body", "-", stdin="não\x1a 表".encode(), program=BINARY
    )
    assert world.run("read-page", "a", program=BINARY).stdout == world.run("read-page", "a").stdout
    assert "表" in world.run("read-page", "a").stdout
    assert world.run("read-page", "missing", program=BINARY, check=False).returncode == 1
    assert world.run("log", "--nonsense", program=BINARY, check=False).returncode == 2

    # A handoff names the program that wrote it.
    world.session().prompt("Round the cart total to whole cents")
    system = os.listdir(world.data / "runtime")[0]
    assert f"runtime/{system}/" in world.run("handoff", program=BINARY).stdout.replace("\\", "/")
