"""Models that answer from a script: a local server for the makers' APIs, and an agent's CLI."""

import http.server
import json
import os
import re
import sys
import threading
from typing import NamedTuple

KEY = "plain-words-that-no-pattern-knows"
REPLY = '{"memories": [], "remark": "Rounding is in the total."}'  # `reflect` can take it too
# Each group of words is one dimension, so that synonyms are near and all else is far.
TOPICS = ("car automobile vehicle", "bread loaf bakery", "rain storm weather")


class Call(NamedTuple):
    path: str
    headers: object
    body: dict

    @property
    def texts(self):
        requests = self.body.get("requests", ())
        return self.body.get("input") or [r["content"]["parts"][0]["text"] for r in requests]


def vector(text):
    words = set(re.findall(r"\w+", text.lower()))
    values = [float(len(words & set(topic.split()))) for topic in TOPICS]
    return [*values, 0.0 if any(values) else 1.0]


def chat(provider, text, ending=None):
    if provider == "anthropic":
        blocks = [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": text}]
        return {"type": "message", "content": blocks, "stop_reason": ending or "end_turn"}
    if provider == "gemini":
        content = {"role": "model", "parts": [{"text": "Hmm.", "thought": True}, {"text": text}]}
        return {"candidates": [{"content": content, "finishReason": ending or "STOP"}]}
    message = {"role": "assistant", "content": text, "refusal": None}
    return {"choices": [{"index": 0, "message": message, "finish_reason": ending or "stop"}]}


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(call := Call(self.path, self.headers, body))
        reply = self.server.script.pop(0) if self.server.script else self.server.always
        reply = (reply(call) if callable(reply) else reply) or self.server.usual(call)
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class MockProvider(http.server.ThreadingHTTPServer):
    """Replies come from `script`, then `always`: a body, (status, body, headers) or a function."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls, self.script, self.always, self.answer = [], [], None, REPLY
        self.released = threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up has closed its end."""

    def hang(self, call):
        self.released.wait(120)

    def usual(self, call):
        if call.path.endswith(":batchEmbedContents"):
            return {"embeddings": [{"values": vector(text)} for text in call.texts]}
        if call.path.endswith("/embeddings"):
            data = [{"index": n, "embedding": vector(text)} for n, text in enumerate(call.texts)]
            return {"data": data[::-1]}  # the index gives the order
        dialects = {"messages": "anthropic", "generateContent": "gemini"}
        return chat(dialects.get(re.split("[/:]", call.path)[-1]), self.answer)

    def env(self, role="LLM", provider="openai-compat", **more):
        settings = {"provider": provider, "base_url": self.url, **more}
        if provider == "openai-compat":
            settings.setdefault("model", "small")
        keys = dict.fromkeys(("ANTHROPIC", "OPENAI", "GEMINI", "LLM"), KEY)
        variables = {f"AI_MEMORY_{role}_{k.upper()}": str(v) for k, v in settings.items()}
        return variables | {f"{name}_API_KEY": key for name, key in keys.items()}


AGENT_PROGRAM = """
import json, os, sys, time
folder = os.path.dirname(os.path.abspath(__file__))
number = sum(name.startswith("call-") for name in os.listdir(folder))
call = {"words": sys.argv[1:], "digest": sys.stdin.buffer.read().decode(), "cwd": os.getcwd()}
with open(os.path.join(folder, "new"), "w") as file:
    json.dump(call | {"env": dict(os.environ), "pid": os.getpid()}, file)
os.rename(os.path.join(folder, "new"), os.path.join(folder, f"call-{number:03}"))
with open(os.path.join(folder, "script")) as file:
    step = [*json.load(file)[number:], {"out": '{"memories": []}'}][0]
deadline = time.monotonic() + 60 * step.get("hangs", 0)
while time.monotonic() < deadline and not os.path.exists(os.path.join(folder, "released")):
    time.sleep(0.02)
sys.stdout.buffer.write(step.get("out", "").encode())
sys.stderr.buffer.write(step.get("err", "").encode())
sys.exit(step.get("status", 0))
"""


class FakeAgent:
    """A program on a world's PATH. Its steps have `out`, `err`, `status` and `hangs`.

    After the last step it finds nothing to remember.
    """

    def __init__(self, world, name="claude"):
        self.folder = world.folder / f"bin-{name}"
        self.folder.mkdir()
        self.program, self.steps = self.folder / name, []
        self.program.write_text(f"#!{sys.executable} -IS{AGENT_PROGRAM}", encoding="utf-8")
        self.program.chmod(0o755)
        if sys.platform == "win32":
            line = f'@"{sys.executable}" -IS "{self.program}" %*\n'
            self.program.with_suffix(".cmd").write_text(line, encoding="utf-8")
        world.env["PATH"] = f"{self.folder}{os.pathsep}{world.env['PATH']}"
        self.will()

    def will(self, *steps):
        self.steps += steps
        (self.folder / "script").write_text(json.dumps(self.steps), encoding="utf-8")

    def release(self):
        (self.folder / "released").touch()

    @property
    def calls(self):
        return [json.loads(file.read_bytes()) for file in sorted(self.folder.glob("call-*"))]

    @property
    def sent(self):
        return "\n".join(call["digest"] for call in self.calls)
