"""Writes small transcripts in each agent's own format, a line at a time."""

import hashlib
import json
import uuid
from datetime import UTC, datetime, timedelta


class Transcript:
    """A session with a transcript. Lines are stamped with the present, less `self.ago`."""

    def __init__(self, world, cwd=None, ago=timedelta(0)):
        self.world, self.cwd, self.ago = world, str(cwd or world.project), ago
        self.id, self.calls = str(uuid.uuid4()), 0
        self.path = world.home / self.place.format(id=self.id)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.hooks = world.session(
            self.agent, self.cwd, session_id=self.id, transcript_path=str(self.path)
        )

    def stamp(self):
        moment = datetime.now(UTC) - self.ago
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def write(self, record):
        self.append(json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n")

    def new_call(self):
        self.calls += 1
        return f"call_{self.id[:4]}_{self.calls}"

    def read(self):
        """Have a hook read what is new, without adding words of its own."""
        self.hooks.send("pre-compact")


class Claude(Transcript):
    agent, place = "claude-code", ".claude/projects/shop/{id}.jsonl"
    version = "2.1.200"

    def line(self, kind, **fields):
        common = {"sessionId": self.id, "cwd": self.cwd, "version": self.version}
        own = {"uuid": str(uuid.uuid4()), "timestamp": self.stamp()}
        self.write({"type": kind, **common, **own, **fields})

    def prompt(self, content, **fields):
        self.line("user", message={"role": "user", "content": content}, **fields)

    def assistant(self, block, model="a-model", **fields):
        message = {"id": "msg_1", "role": "assistant", "model": model, "content": [block]}
        self.line("assistant", message=message, **fields)

    def reply(self, text, **fields):
        self.assistant({"type": "text", "text": text}, **fields)

    def call(self, name, **arguments):
        call = self.new_call()
        self.assistant({"type": "tool_use", "id": call, "name": name, "input": arguments})
        return call

    def result(self, call, content="", is_error=False, details=None):
        block = {"type": "tool_result", "tool_use_id": call, "content": content}
        self.prompt([block | {"is_error": is_error}], toolUseResult=details)
        return call

    def shell(self, command, output="", status=0):
        output = f"Exit code {status}\n{output}" if status else output
        return self.result(self.call("Bash", command=command), output, bool(status))

    def queue(self, operation, content=None):
        self.line("queue-operation", operation=operation, content=content)


class Codex(Transcript):
    agent, place = "codex", ".codex/sessions/2026/01/02/rollout-2026-01-02T03-04-05-{id}.jsonl"

    def __init__(self, world, cwd=None, ago=timedelta(0), source="cli", **meta):
        super().__init__(world, cwd, ago)
        self.ordinal = 0
        self.line("session_meta", id=self.id, cwd=self.cwd, source=source, **meta)

    def line(self, kind, **payload):
        place = {"timestamp": self.stamp(), "ordinal": self.ordinal}
        self.write({**place, "type": kind, "payload": payload})
        self.ordinal += 1

    def event(self, kind, **fields):
        self.line("event_msg", type=kind, **fields)

    def item(self, kind, **fields):
        self.event("item_completed", item={"type": kind, "id": str(uuid.uuid4()), **fields})

    def model_message(self, role, text):
        content = [{"type": "input_text", "text": text}]
        self.line("response_item", type="message", role=role, content=content)

    def prompt(self, text):
        self.model_message("user", text)
        self.item("UserMessage", content=[{"type": "text", "text": text}])

    def reply(self, text, **fields):
        self.item("AgentMessage", content=[{"type": "Text", "text": text}], **fields)
        self.model_message("assistant", text)

    def shell(self, command, output="", status=0):
        call, argv = self.new_call(), ["/bin/bash", "-lc", command]
        outcome = {"exit_code": status, "aggregated_output": output}
        self.item("CommandExecution", id=call, command=argv, **outcome)
        return call

    def call(self, name, **arguments):
        call = self.new_call()
        fields = {"name": name, "arguments": json.dumps(arguments), "call_id": call}
        self.line("response_item", type="function_call", **fields)
        return call

    def result(self, call, output):
        self.line("response_item", type="function_call_output", call_id=call, output=output)


class Gemini(Transcript):
    agent, place = "gemini-cli", ".gemini/tmp/shop/chats/session-2026-01-02T03-04-{id}.jsonl"

    def __init__(self, world, **options):
        super().__init__(world, **options)
        (self.path.parent.parent / ".project_root").write_text(self.cwd, encoding="utf-8")
        folder = hashlib.sha256(self.cwd.encode()).hexdigest()
        self.header, self.messages = {"sessionId": self.id, "projectHash": folder}, {}
        self.write(self.header)

    def message(self, kind, content, **fields):
        message = {"id": str(uuid.uuid4()), "timestamp": self.stamp(), "type": kind}
        message |= {"content": content, **fields}
        self.messages[message["id"]] = message
        self.write(message)
        self.write({"$set": {"lastUpdated": self.stamp()}})
        return message["id"]

    def prompt(self, text):
        self.message("user", [{"text": text}])

    def reply(self, text):
        self.message("gemini", text)

    def shell(self, command, output="", status=0):
        call = {"id": self.new_call(), "name": "run_shell_command", "args": {"command": command}}
        message = self.message("gemini", "", toolCalls=[call | {"status": "scheduled"}])
        code = f"\nExit Code: {status}" if status else ""
        response = {"output": f"Output: {output}{code}\nProcess Group PGID: 7"}
        call |= {"status": "success", "result": [{"functionResponse": {"response": response}}]}
        self.message("gemini", "", id=message, toolCalls=[call])

    def save_as_document(self):
        """The older format: one indented document, written anew each time."""
        document = self.header | {"messages": [*self.messages.values()]}
        self.path.write_text(json.dumps(document, indent=2), encoding="utf-8")


BUILDERS = (Claude, Codex, Gemini)
