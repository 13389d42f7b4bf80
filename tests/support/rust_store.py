"""A data directory of the Rust ai-memory, to import from."""

import sqlite3
import time
import uuid

# The columns that its own statements write, in its types: UUIDs as blobs, times in microseconds.
SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE workspaces (id BLOB PRIMARY KEY, name, created_at);
CREATE TABLE projects (id BLOB PRIMARY KEY, workspace_id, name, repo_path, created_at);
CREATE TABLE sessions (id BLOB PRIMARY KEY, workspace_id, project_id, agent_kind, cwd, started_at,
    ended_at);
CREATE TABLE observations (id BLOB PRIMARY KEY, session_id, workspace_id, project_id, kind, title,
    body, importance, created_at);
CREATE TABLE handoffs (id BLOB PRIMARY KEY, workspace_id, project_id, from_session_id, from_agent,
    to_agent, cwd, summary, open_questions, next_steps, files_touched, state, created_at);
"""


class Rust:
    """Its data directory, with the database held open as its server would hold it."""

    def __init__(self, folder):
        self.folder, self.clock = folder, int((time.time() - 40 * 86400) * 1e6)
        (folder / "db").mkdir(parents=True)
        self.db = sqlite3.connect(folder / "db" / "memory.sqlite", isolation_level=None)
        self.db.executescript(SCHEMA)

    def insert(self, table, time_column="created_at", **row):
        self.clock += 1_000_000
        row = {"id": uuid.uuid4().bytes, time_column: self.clock, **row}
        marks = ", ".join("?" * len(row))
        self.db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()])
        return row["id"]

    def project(self, name, repo_path=None, workspace="default"):
        """Make a project, to which all that follows is added."""
        space = self.insert("workspaces", name=workspace)
        path = repo_path and repo_path.as_posix()
        project = self.insert("projects", workspace_id=space, name=name, repo_path=path)
        self.scope = {"workspace_id": space, "project_id": project}
        self.wiki = (
            self.folder / "wiki" / str(uuid.UUID(bytes=space)) / str(uuid.UUID(bytes=project))
        )
        self.page(
            "_meta.md", f"---\nproject: {name}\n" + f"repo_path: {path}\n" * bool(path) + "---\n"
        )
        self.page("../_meta.md", f"---\nworkspace: {workspace}\n---\n")

    def page(self, name, text):
        (self.wiki / name).parent.mkdir(parents=True, exist_ok=True)
        (self.wiki / name).write_bytes(text.encode())

    def session(self, *prompts, cwd=None, **row):
        row |= {"agent_kind": "claude-code", "cwd": cwd and str(cwd), **self.scope}
        session = self.insert("sessions", "started_at", **row)
        self.observe(session, "session-start")
        for prompt in prompts:
            self.observe(session, "user-prompt", prompt)
            self.observe(session, "post-tool-use", "tool_family: file\n---\nfile contents")
            self.observe(session, "stop", "I went with a lookup table.")
        return session

    def observe(self, session, kind, body=""):
        self.insert(
            "observations", session_id=session, kind=kind, title=kind, body=body, **self.scope
        )

    def handoff(self, summary, state="open", source=None):
        lists = {"open_questions": '["Round half up?"]', "next_steps": '["Migrate the orders"]'}
        row = {"from_session_id": source, "from_agent": "codex" if source else "other", **lists}
        self.insert(
            "handoffs", summary=summary, state=state, files_touched="[]", **row, **self.scope
        )
