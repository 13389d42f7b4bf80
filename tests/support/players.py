"""Plays each agent: the lines that it writes and the hooks that it starts, for a user's deeds.

A player starts only the hooks that `install-hooks` wrote, so a fact may reach the store by either
route. Without hooks it only leaves its files, for `import sessions`. Cursor, VS Code and
Antigravity follow their source or others' captures. The rest follow runs of the versions in
tests/rig/clients.txt.
"""

import contextlib
import json
import re
import sqlite3
import time
import tomllib
import uuid
from pathlib import Path

from tests.support import transcript_builders as builders

QUESTION, CHOICE = "Where should the cache live?", "Memcached"
OPTIONS = [
    {"label": CHOICE, "description": "A server"},
    {"label": "SQLite", "description": "A file"},
]
QUESTIONS = [{"question": QUESTION, "header": "Cache", "options": OPTIONS}]
JOB, BRIEF, FINDING = "Write the limiter", "Never touch the docs.", "The bucket refills."
PIXELS = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"


def new_id():
    return str(uuid.uuid4())


def timed_id():
    """Codex's ids begin with the time."""
    time.sleep(0.002)
    return str(uuid.UUID(f"{time.time_ns() // 10**6:012x}7{uuid.uuid4().hex[13:]}"))


def append_line(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(record, separators=(",", ":")), file=file)


class Player(builders.Transcript):
    hook_file = ""
    names_transcript = True

    def __init__(self, world, is_hooked, cwd=None, **options):
        super().__init__(world, cwd, **options)
        self.is_hooked = is_hooked
        if is_hooked and not (world.home / self.hook_file).exists():
            world.run("install-hooks", "--agent", self.agent, "--apply")

    def another(self, cwd=None, **options):
        return type(self)(self.world, self.is_hooked, cwd or self.cwd, **options)

    def stamp(self):
        time.sleep(0.002)  # no two deeds are in one millisecond
        return super().stamp()

    def records(self):
        return [*map(json.loads, self.path.read_bytes().splitlines())]

    def file(self, name):
        return str(Path(self.cwd, name))

    def installed(self, event):
        settings = json.loads((self.world.home / self.hook_file).read_bytes())
        return (settings.get("hooks") or settings["ai-memory"]).get(event, [])

    def common(self):
        transcript = {"transcript_path": str(self.path)} if self.names_transcript else {}
        return {"session_id": self.id, "cwd": self.cwd, **transcript}

    def fire(self, event, **fields):
        tool = fields.get("tool_name") or fields.get("toolCall", {}).get("name", "")
        entries = self.installed(event) if self.is_hooked else []
        if any(re.search(entry.get("matcher", ""), tool) for entry in entries):
            self.world.hook(event, self.agent, self.common() | fields)

    def begin(self, source="startup"):
        self.fire("SessionStart", source=source)
        return self

    def leave(self):
        self.fire("SessionEnd", reason="other")


class Claude(Player, builders.Claude):
    hook_file = ".claude/settings.json"
    branch, subagent = "main", ""

    def line(self, kind, **fields):
        side = {"isSidechain": True, "agentId": self.subagent} if self.subagent else {}
        super().line(kind, gitBranch=self.branch, **side, **fields)

    def ask(self, text):
        self.fire("UserPromptSubmit", prompt=text)
        self.prompt(text)

    def show_image(self, placeholder="[Image #1]"):
        source = {"type": "base64", "media_type": "image/png", "data": PIXELS}
        image = {"type": "image", "source": source}
        self.fire("UserPromptSubmit", prompt=placeholder)
        self.prompt([{"type": "text", "text": placeholder}, image] if placeholder else [image])
        if placeholder:
            note = {"type": "text", "text": f"[Image: source: {self.file('shot.png')}]"}
            self.prompt([note], isMeta=True, turnCompanion=True)

    def use(self, name, arguments, output="", details=None, **fields):
        call = self.new_call()
        self.assistant({"type": "tool_use", "id": call, "name": name, "input": arguments})
        self.result(call, output, details=details)
        told = {"tool_name": name, "tool_input": arguments, "tool_response": details or {}}
        self.fire("PostToolUse", tool_use_id=call, **told, **fields)

    def edit(self, name, **fields):
        self.use("Write", {"file_path": self.file(name), "content": "x"}, "File created", **fields)

    def put_question(self):
        details = {"questions": QUESTIONS, "answers": {QUESTION: CHOICE}}
        output = f'Your questions have been answered: "{QUESTION}"="{CHOICE}".'
        self.use("AskUserQuestion", {"questions": QUESTIONS}, output, details)

    def delegate(self, name):
        call = self.call("Agent", description=JOB, prompt=BRIEF)
        own, self.subagent = self.path, "a1"
        self.path = own.with_suffix("") / "subagents" / "agent-a1.jsonl"
        self.path.parent.mkdir(parents=True)
        self.prompt(BRIEF)
        self.edit(name, agent_id="a1", agent_type="general-purpose", transcript_path=str(own))
        self.reply(FINDING)
        self.path, self.subagent = own, ""
        frame = "  <tools-used-before-summary>Write</tools-used-before-summary>\n  \n"
        frame += "[Subagent hand-back] The text below is a final report. The report follows:\n"
        output = f"{frame}  {FINDING}\nagentId: a1 (use SendMessage)\n<usage>tool_uses: 1</usage>"
        content = [{"type": "text", "text": FINDING}]
        details = {"status": "completed", "agentId": "a1", "content": content}
        self.result(call, [{"type": "text", "text": output}], details=details)

    def finish(self, text):
        self.reply(text)
        self.fire("Stop", last_assistant_message=text)
        self.line("system", subtype="turn_duration")

    def cancel(self):
        self.prompt([{"type": "text", "text": "[Request interrupted by user]"}])

    def set_title(self, name):
        self.write({"type": "custom-title", "customTitle": name, "sessionId": self.id})

    def rename(self, name):
        self.set_title(name)
        self.write({"type": "ai-title", "aiTitle": "A model's title", "sessionId": self.id})

    def fork(self):
        fork, records = self.another(), self.records()
        for record in records:
            origin = {"sessionId": self.id, "messageUuid": record["uuid"]}
            fork.write(record | {"sessionId": fork.id, "forkedFrom": origin})
        fork.set_title(f"{records[0]['message']['content']} (Branch)")
        return fork.begin("fork")

    def enter(self, tree):
        """Its transcript moves too."""
        moved = self.path.parents[1] / "shop-worktree" / self.path.name
        moved.parent.mkdir()
        self.path, self.cwd, self.branch = self.path.rename(moved), str(tree), "worktree-coupons"
        self.write({"type": "relocated", "sessionId": self.id, "relocatedCwd": self.cwd})
        details = {"worktreePath": self.cwd, "worktreeBranch": self.branch}
        self.use("EnterWorktree", {"name": "coupons"}, "Created worktree", details)
        return self


class Codex(Player, builders.Codex):
    hook_file = ".codex/hooks.json"
    title = ""

    def __init__(self, world, is_hooked, cwd=None, **meta):
        super().__init__(world, is_hooked, cwd, **meta)
        header, earlier, self.id = self.records()[0], self.id, timed_id()
        self.path.unlink()
        self.path = self.path.with_name(self.path.name.replace(earlier, self.id))
        header["payload"] |= {"id": self.id, "timestamp": self.stamp()}
        self.write(header)

    def ask(self, text):
        self.event("task_started", turn_id=timed_id())
        self.fire("UserPromptSubmit", prompt=text)
        self.prompt(text)
        if not self.title:
            self.rename(text)

    def show_image(self, placeholder=""):
        self.fire("UserPromptSubmit", prompt=placeholder)
        image = {"type": "local_image", "path": "shot.png"}
        self.item("UserMessage", content=[image, {"type": "text", "text": placeholder}])

    def edit(self, name, **fields):
        call, changes = self.new_call(), {self.file(name): {"type": "add", "content": "x"}}
        self.item("FileChange", id=call, changes=changes, status="completed")
        patch = {"command": f"*** Begin Patch\n*** Add File: {name}\n+x\n*** End Patch\n"}
        told = {"tool_name": "apply_patch", "tool_input": patch, "tool_response": "Exit code: 0"}
        self.fire("PostToolUse", tool_use_id=call, **told, **fields)

    def put_question(self):
        call = self.call("request_user_input", questions=[QUESTIONS[0] | {"id": "cache"}])
        self.result(call, json.dumps({"answers": {"cache": {"answers": [CHOICE]}}}))

    def delegate(self, name, inherits=False):
        call = self.call("spawn_agent", message=BRIEF, task_name="limiter")
        source = {"subagent": {"thread_spawn": {"parent_thread_id": self.id, "depth": 1}}}
        child = self.replayed(source=source) if inherits else self.another(source=source)
        self.result(call, json.dumps({"task_name": "/root/limiter"}))
        marks = {"session_id": self.id, "agent_id": child.id, "agent_type": "default"}
        child.fire("SubagentStart", **marks)
        child.event("task_started", turn_id=timed_id())
        child.prompt(BRIEF)
        child.edit(name, **marks)
        child.reply(FINDING)
        child.event("task_complete")
        self.fire("SubagentStop", agent_transcript_path=str(child.path), **marks)

    def replayed(self, **meta):
        """A fork of version 0.118, which copies its parent's lines with new times."""
        fork = self.another(forked_from_id=self.id, **meta)
        for record in self.records():
            fork.line(record["type"], **record["payload"])
        return fork

    def finish(self, text):
        self.reply(text, phase="final_answer")
        self.fire("Stop", last_assistant_message=text)
        self.event("task_complete")

    def cancel(self):
        self.event("turn_aborted", reason="interrupted")
        self.fire("Interrupt")

    def rename(self, name):
        self.title = name
        entry = {"id": self.id, "thread_name": name, "updated_at": self.stamp()}
        append_line(self.world.home / ".codex" / "session_index.jsonl", entry)

    def fork(self, cwd=None):
        base = {"thread_id": self.id, "end_ordinal_exclusive": self.ordinal}
        fork = self.another(cwd, forked_from_id=self.id, history_base=base)
        fork.rename(self.title)
        return fork.begin("fork")

    def enter(self, tree):
        return self.fork(tree)


class Gemini(Player, builders.Gemini):
    hook_file = ".gemini/settings.json"

    def __init__(self, world, is_hooked, cwd=None):
        builders.Gemini.__init__(self, world, cwd=cwd)
        self.is_hooked = is_hooked
        if is_hooked:
            world.run("install-hooks", "--agent", self.agent, "--apply")

    def ask(self, text):
        self.fire("BeforeAgent", prompt=text)
        self.prompt(text)

    def use(self, name, arguments, output, **fields):
        result = [{"functionResponse": {"name": name, "response": {"output": output}}}]
        call = {"id": self.new_call(), "name": name, "args": arguments, "status": "success"}
        call |= {"result": result, "timestamp": self.stamp(), **fields}
        self.message("gemini", "", toolCalls=[call])

    def edit(self, name):
        self.use("write_file", {"file_path": name, "content": "x"}, "Successfully created")

    def put_question(self):
        self.use("ask_user", {"questions": QUESTIONS}, json.dumps({"answers": {"0": CHOICE}}))

    def delegate(self, name):
        own, child = self.path, new_id()
        self.path = own.parent / self.id / f"{child}.jsonl"
        append_line(self.path, self.header | {"sessionId": child, "kind": "subagent"})
        self.prompt(BRIEF)
        self.edit(name)
        self.path = own
        output = f"Subagent 'generalist' finished.\nTermination Reason: GOAL\nResult:\n{FINDING}"
        self.use(
            "invoke_agent", {"agent_name": "generalist", "prompt": BRIEF}, output, agentId=child
        )

    def finish(self, text):
        self.reply(text)
        self.fire("AfterAgent", prompt_response=text)

    def cancel(self):
        """The call is written once more after the notice."""
        call = {"id": self.new_call(), "name": "run_shell_command", "args": {"command": "make db"}}
        error = {"error": "[Operation Cancelled] Reason: User cancelled operation"}
        call |= {"status": "cancelled", "result": [{"functionResponse": {"response": error}}]}
        message = self.message("gemini", "", toolCalls=[call])
        self.message("info", "Request cancelled.")
        self.message("gemini", "", id=message, toolCalls=[call])


class OpenCode(Player):
    """Its hooks are what our plugin sends."""

    agent, place = "open-code", ".local/share/opencode/opencode.db"
    hook_file, names_transcript = ".config/opencode/plugins/ai-memory.ts", False
    TABLES = """
    CREATE TABLE IF NOT EXISTS session
        (id, parent_id, directory, title, time_created, time_updated);
    CREATE TABLE IF NOT EXISTS message (id, session_id, time_created, data);
    CREATE TABLE IF NOT EXISTS part (id, message_id, data);
    """

    def __init__(self, world, is_hooked, cwd=None, parent=None):
        super().__init__(world, is_hooked, cwd)
        (world.home / ".config" / "opencode").mkdir(parents=True, exist_ok=True)
        self.parent, self.title, self.messages = parent, f"New session - {self.stamp()}", []
        now = self.now()
        self.insert("session", self.id, parent, self.cwd, self.title, now, now)

    def now(self):
        time.sleep(0.002)
        return time.time_ns() // 10**6

    def execute(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            db.executescript(f"PRAGMA synchronous = OFF; {self.TABLES}")
            db.execute(statement, values)

    def insert(self, table, *values):
        self.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", *values)

    def add(self, data, *parts, at=None):
        at, message = at or self.now(), new_id()
        self.messages.append((data, parts, at))
        self.insert("message", message, self.id, at, json.dumps(data | {"time": {"created": at}}))
        for number, part in enumerate(parts):
            self.insert("part", f"{message}-{number}", message, json.dumps(part))
        self.execute("UPDATE session SET time_updated = ? WHERE id = ?", self.now(), self.id)

    def installed(self, event):
        return [{}]

    def common(self):
        own = {"session_id": self.parent, "agent_id": self.id} if self.parent else {}
        return super().common() | (own or {"session_title": self.title})

    def ask(self, text, *files):
        self.add({"role": "user"}, part := {"type": "text", "text": text}, *files)
        self.fire("UserPromptSubmit", prompt=[part])

    def show_image(self):
        url = f"data:image/png;base64,{PIXELS}"
        self.ask("[Image 1] ", {"type": "file", "mime": "image/png", "url": url})

    def use(self, name, arguments, output, **metadata):
        state = {"status": "completed", "input": arguments, "output": output, "metadata": metadata}
        self.add({"role": "assistant"}, {"type": "tool", "tool": name, "state": state})
        told = {"tool_name": name, "tool_input": arguments, "tool_response": {"output": output}}
        self.fire("PostToolUse", **told)

    def edit(self, name):
        self.use("write", {"filePath": self.file(name), "content": "x"}, "Wrote file successfully.")

    def put_question(self):
        output = f'User has answered your questions: "{QUESTION}"="{CHOICE}". You can now continue.'
        self.use("question", {"questions": QUESTIONS}, output, answers=[[CHOICE]])

    def delegate(self, name):
        child = self.another(parent=self.id)
        child.ask(BRIEF)
        child.edit(name)
        child.finish(FINDING)
        output = f'<task id="{child.id}">\n<task_result>\n{FINDING}\n</task_result>\n</task>'
        self.use("task", {"description": JOB, "prompt": BRIEF, "subagent_type": "general"}, output)

    def finish(self, text):
        self.add({"role": "assistant", "finish": "stop"}, {"type": "text", "text": text})
        self.fire("Reply", text=text)
        self.fire("Stop")

    def cancel(self):
        error = {"name": "MessageAbortedError", "data": {"message": "Aborted"}}
        self.add({"role": "assistant", "error": error})
        self.fire("Interrupt")

    def rename(self, name):
        self.title = name
        self.execute("UPDATE session SET title = ? WHERE id = ?", name, self.id)

    def fork(self):
        """Nothing names the parent. The copies have new ids, and the times of their originals."""
        fork = self.another()
        fork.rename(f"{self.title} (fork #1)")
        for data, parts, at in self.messages:
            fork.add(data, *parts, at=at)
        return fork.begin()


class Copilot(Player):
    """Only its Stop hook names its log."""

    agent, place = "copilot-cli", ".copilot/session-state/{id}/events.jsonl"
    hook_file, names_transcript = ".copilot/settings.json", False

    def log(self, kind, **data):
        self.write({"type": kind, "data": data, "id": new_id(), "timestamp": self.stamp()})

    def begin(self, source="new"):
        self.log("session.start", sessionId=self.id, startTime=self.stamp())
        return super().begin(source)

    def ask(self, text):
        self.fire("UserPromptSubmit", prompt=text)
        self.log("user.message", content=text, delivery="idle")

    def show_image(self):
        self.ask("[image: shot.png]")

    def use(self, name, arguments, output, **fields):
        result = {"result_type": "success", "text_result_for_llm": output}
        self.fire("PostToolUse", tool_name=name, tool_input=arguments, tool_result=result, **fields)

    def edit(self, name, **fields):
        self.use("Write", {"path": self.file(name), "file_text": "x"}, "Created file", **fields)

    def put_question(self):
        schema = {"properties": {"place": {"type": "string", "enum": [CHOICE, "SQLite"]}}}
        arguments = {"message": QUESTION, "requestedSchema": schema}
        self.use("AskUserQuestion", arguments, f"User responded: {CHOICE}")

    def delegate(self, name):
        marks = dict.fromkeys(("session_id", "agent_id"), new_id()) | {"parent_agent_id": self.id}
        self.fire("UserPromptSubmit", prompt=BRIEF, **marks)
        self.edit(name, **marks)
        self.fire("Stop", transcript_path=str(self.path), **marks)
        self.use("Agent", {"description": JOB, "prompt": BRIEF}, FINDING)

    def finish(self, text):
        self.log("assistant.message", content=text)
        self.fire("Stop", transcript_path=str(self.path))

    def cancel(self):
        self.log("abort", reason="user_initiated")

    def rename(self, name):
        text = f"id: {self.id}\ncwd: {self.cwd}\nname: {name}\nuser_named: true\nfork_count: 0\n"
        self.path.with_name("workspace.yaml").write_text(text, "utf-8")

    def fork(self):
        fork = self.another()
        fork.log("session.start", sessionId=fork.id, startTime=fork.stamp())
        for record in self.records()[1:]:
            fork.write(record)
        fork.log("session.info", infoType="fork", message=f"Forked from {self.id} as {fork.id}.")
        fork.fire("SessionStart", source="resume")
        return fork


class Qwen(Player):
    agent, place = "qwen-code", ".qwen/projects/shop/chats/{id}.jsonl"
    hook_file = ".qwen/settings.json"
    last, tree = None, ""

    def line(self, kind, **fields):
        own = {"uuid": new_id(), "parentUuid": self.last, "sessionId": self.id}
        self.write({**own, "timestamp": self.stamp(), "type": kind, "cwd": self.cwd, **fields})
        self.last = own["uuid"]

    def ask(self, text):
        self.fire("UserPromptSubmit", prompt=text, submitted_prompt=text)
        self.line("user", message={"role": "user", "parts": [{"text": text}]})

    def use(self, name, arguments, output, **fields):
        """An empty prompt follows each of the main agent's calls."""
        told = {"tool_name": name, "tool_input": arguments, "tool_response": {"llmContent": output}}
        self.fire("PostToolUse", **told, **fields)
        if not fields:
            self.fire("UserPromptSubmit", prompt="")

    def edit(self, name, **fields):
        path = str(Path(self.tree or self.cwd, name))
        self.use("write_file", {"file_path": path, "content": "x"}, "Created", **fields)

    def put_question(self):
        output = f"User has provided the following answers:\n\n**Cache**: {CHOICE}"
        self.use("ask_user_question", {"questions": QUESTIONS}, output)

    def delegate(self, name):
        self.edit(name, agent_id="general-purpose-1")
        self.use("agent", {"description": JOB, "prompt": BRIEF}, [{"text": FINDING}])

    def finish(self, text):
        self.fire("Stop", last_assistant_message=text)

    def cancel(self):
        """During a tool. While the model is speaking, it leaves no trace."""
        call = {"tool_name": "run_shell_command", "tool_input": {"command": "make db"}}
        self.fire("PostToolUseFailure", error="User cancelled.", is_interrupt=True, **call)

    def rename(self, name):
        title = {"customTitle": name, "titleSource": "manual"}
        self.line("system", subtype="custom_title", systemPayload=title)

    def fork(self):
        fork = self.another()
        for record in self.records():
            origin = {"sessionId": self.id, "messageUuid": record["uuid"]}
            fork.write(record | {"sessionId": fork.id, "forkedFrom": origin})
        fork.last = self.last
        return fork.begin("branch")

    def enter(self, tree):
        """Its folder stays, and only the paths in its calls change."""
        self.tree = str(tree)
        place = {"worktreePath": self.tree, "worktreeBranch": "worktree-coupons"}
        self.use("enter_worktree", {"name": "coupons"}, json.dumps(place))
        return self


class Kimi(Player):
    agent, place = "kimi-code", ".kimi-code/sessions/wd_shop/{id}/agents/main/wire.jsonl"
    hook_file, names_transcript = ".kimi-code/config.toml", False
    title = ""

    def installed(self, event):
        settings = tomllib.loads((self.world.home / self.hook_file).read_text("utf-8"))
        return [hook for hook in settings["hooks"] if hook["event"] == event]

    def common(self):
        return super().common() | ({"session_title": self.title} if self.title else {})

    def log(self, kind, **fields):
        time.sleep(0.002)
        self.write({"type": kind, "agentId": "main", **fields, "time": time.time_ns() // 10**6})

    def ask(self, text):
        if not self.title:
            self.rename(text, is_custom=False)
        self.fire("UserPromptSubmit", prompt=[{"type": "text", "text": text}])

    def show_image(self):
        image = {"type": "image_url", "imageUrl": {"url": f"data:image/png;base64,{PIXELS}"}}
        self.fire("UserPromptSubmit", prompt=[image])

    def use(self, name, arguments, output):
        self.fire("PostToolUse", tool_name=name, tool_input=arguments, tool_output=output)

    def edit(self, name):
        self.use("Write", {"path": self.file(name), "content": "x"}, "Wrote 1 byte")

    def put_question(self):
        output = json.dumps({"answers": {QUESTION: CHOICE}})
        self.use("AskUserQuestion", {"questions": QUESTIONS}, output)

    def delegate(self, name):
        """Nothing marks the subagent's call, or its Stop."""
        self.fire("SubagentStart", agent_name="coder", prompt=BRIEF)
        self.edit(name)
        self.fire("Stop")
        self.fire("SubagentStop", agent_name="coder", response=FINDING)
        output = f"agent_id: agent-0\nstatus: completed\n\n[summary]\n{FINDING}"
        self.use("Agent", {"description": JOB, "prompt": BRIEF}, output)

    def finish(self, text):
        part = {"type": "content.part", "part": {"type": "text", "text": text}}
        self.log("context.append_loop_event", event=part)
        self.fire("Stop")

    def cancel(self):
        self.fire("Interrupt", reason="cancelled")

    def rename(self, name, is_custom=True):
        self.title = name
        state = {"id": self.id, "title": name, "isCustomTitle": is_custom}
        (self.path.parents[2] / "state.json").write_text(json.dumps(state), "utf-8")

    def fork(self):
        fork = self.another()
        fork.append(self.path.read_bytes())
        fork.log("forked")
        fork.rename(f"Fork: {self.title}")
        return fork.begin("resume")


class Cursor(Player):
    agent, place = "cursor", ".cursor/projects/shop/agent-transcripts/{id}/{id}.jsonl"
    hook_file = ".cursor/hooks.json"

    def common(self):
        ids = dict.fromkeys(("conversation_id", "session_id"), self.id)
        return {**ids, "cursor_version": "3.18.25", "workspace_roots": [self.cwd]}

    def begin(self):
        self.fire("sessionStart")
        return self

    def ask(self, text):
        self.fire("beforeSubmitPrompt", prompt=text, attachments=[])

    def edit(self, name):
        call = {"tool_name": "Write", "tool_input": {"file_path": self.file(name)}}
        self.fire("postToolUse", tool_output="{}", **call)

    def delegate(self, name):
        """The child has an id of its own, which no event of the parent names."""
        marks = {"subagent_id": "call-1", "parent_conversation_id": self.id, "task": BRIEF}
        self.fire("subagentStart", subagent_type="general-purpose", **marks)
        self.another().edit(name)
        self.fire("subagentStop", status="completed", **marks)

    def finish(self, text):
        self.fire("afterAgentResponse", text=text)
        self.fire("stop", status="completed")

    def cancel(self):
        self.fire("stop", status="aborted")

    def leave(self):
        self.fire("sessionEnd", reason="user_close")


class VsCode(Copilot):
    agent, place = "vscode", "workspaceStorage/transcripts/{id}.jsonl"
    hook_file, names_transcript = ".copilot/hooks/ai-memory.json", True

    def use(self, name, arguments, output=""):
        self.fire("PostToolUse", tool_name=name, tool_input=arguments, tool_response=output)

    def edit(self, name):
        self.use("create_file", {"filePath": self.file(name), "content": "x"})

    def put_question(self):
        answer = {"selected": [CHOICE], "freeText": None, "skipped": False}
        output = json.dumps({"answers": {"Cache": answer}})
        self.use("vscode_askQuestions", {"questions": QUESTIONS}, output)

    def delegate(self, name):
        self.fire("SubagentStart", agent_id="a1", agent_type="default")
        self.fire("UserPromptSubmit", prompt=BRIEF)
        self.edit(name)
        self.fire("SubagentStop", agent_id="a1", agent_type="default")
        self.use("runSubagent", {"description": JOB, "prompt": BRIEF}, FINDING)


class Antigravity(Player):
    agent = "antigravity-cli"
    place = ".gemini/antigravity-cli/brain/{id}/.system_generated/logs/transcript.jsonl"
    hook_file = ".gemini/config/hooks.json"
    last_input = ""

    def common(self):
        places = {"workspacePaths": [self.cwd], "transcriptPath": str(self.path)}
        return {"conversationId": self.id, "lastUserInput": self.last_input, **places}

    def step(self, source, kind, content):
        step = {"source": source, "type": kind, "status": "DONE", "created_at": self.stamp()}
        self.write(step | {"content": content})

    def ask(self, text):
        self.last_input = text
        self.step("USER_EXPLICIT", "USER_INPUT", f"<USER_REQUEST>\n{text}\n</USER_REQUEST>")
        self.wake()

    def wake(self):
        self.fire("PreInvocation", invocationNum=0)

    def edit(self, name):
        call = {"name": "write_to_file", "args": {"TargetFile": self.file(name)}}
        self.fire("PostToolUse", toolCall=call, error="")

    def delegate(self, name):
        """The parent stops while its child works, and is woken by the result."""
        child = self.another()
        append_line(self.path.parents[1] / "subagents" / f"{child.id}.json", {})
        self.finish("A subagent is at work.", is_idle=False)
        child.begin().wake()
        child.edit(name)
        child.finish(FINDING)
        self.wake()

    def finish(self, text, is_idle=True):
        self.step("MODEL", "PLANNER_RESPONSE", text)
        self.fire("Stop", terminationReason="NO_TOOL_CALL", fullyIdle=is_idle)


IMPORTED = (Claude, Codex, Gemini, OpenCode)
PLAYERS = (*IMPORTED, Copilot, Qwen, Kimi, Cursor, VsCode, Antigravity)


def settle(player):
    """End a session, and bring it into the store by its route."""
    player.leave()
    if not player.is_hooked:
        player.world.run("import", "sessions")


def newest_handoff(world, **options):
    newest = world.json("sessions", **options)[0]
    return world.run("handoff", newest["id"], **options).stdout


def reasons_for(world, name, **options):
    """The request of each turn that changed a file."""
    return [entry["asked"] for entry in world.json("why", name, check=False, **options)]
