"""A server that a test starts on a free port, and a small client for it."""

import http.client
import json
import socket
import subprocess
import time
import uuid
from urllib.parse import parse_qs, urlencode, urlsplit

from tests.support.harness import AgentSession


class Server:
    """`serve`, run by the unpacked program unless another is given: that is one process to end."""

    def __init__(self, world, *flags, env=None, program=None):
        self.world, self.errors = world, world.folder / f"serve-{uuid.uuid4().hex}.log"
        with self.errors.open("wb") as errors:
            self.process = subprocess.Popen(
                [program or world.program, "serve", "--bind", "127.0.0.1:0", *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=world.project,
                env=world.env | (env or {}),
                encoding="utf-8",
                start_new_session=True,
            )
        self.banner = ""
        while not (line := self.process.stdout.readline()).startswith("Open "):
            assert line, self.banner + self.errors.read_text("utf-8")
            self.banner += line
        self.link = line.split()[1]
        parts = urlsplit(self.link)
        self.url, self.port = f"http://{parts.netloc}", parts.port
        self.token = parse_qs(parts.query).get("token", [""])[0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.communicate(timeout=60)
        complaints = self.errors.read_text("utf-8")
        assert not complaints, complaints

    def request(self, method, path, body=None, headers=None, **query):
        """The response, with its `text`. A header set to None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(
                method,
                f"{path}?{urlencode(query)}" if query else path,
                json.dumps(body).encode() if isinstance(body, dict | list) else body,
                {name: value for name, value in headers.items() if value is not None},
            )
            response = connection.getresponse()
            response.text = response.read().decode("utf-8")
        finally:
            connection.close()
        return response

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=b"", **options):
        return self.request("POST", path, body, **options)

    def api(self, path, **query):
        response = self.get(f"/api/v1/{path}", **query)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def connect(self, opening):
        """A connection on which these characters have been sent, and nothing else."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(opening.encode())
        return connection

    def hook(self, event, agent, payload, env=None):
        """As `World.hook`, over HTTP."""
        if event == "session-start":
            fields = {key: payload[key] for key in ("cwd", "session_id")}
            response = self.get("/handoff", agent=agent, **fields)
            assert response.status == 200, response.text
            return response.text
        response = self.post("/hook", payload, event=event, agent=agent)
        assert response.status == 202, response.text
        return ""

    def session(self, cwd, agent="claude-code"):
        return AgentSession(self, agent, cwd, None, {})

    def work(self, cwd, prompt, reply="Done.", agent="claude-code"):
        """A whole session of one turn."""
        session = self.session(cwd, agent)
        session.start()
        session.prompt(prompt)
        session.reply(reply)
        session.end()
        return session

    def write_page(self, path, body, **arguments):
        """Returns the page's file."""
        arguments = {key: str(value) for key, value in arguments.items()}
        call = {"name": "memory_write_page", "arguments": {"path": path, "body": body, **arguments}}
        result = json.loads(self.post("/mcp", rpc("tools/call", **call)).text)["result"]
        assert not result["isError"], result
        project = json.loads(result["content"][0]["text"])["project_id"]
        return self.world.data / "pages" / project / path


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result
