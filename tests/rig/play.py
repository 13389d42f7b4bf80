"""Runs a real agent CLI against the mock model: `python play.py JOB.json`.

The CLI gets a network namespace with only loopback, a clean environment and a dummy key. The
commands in the steps really run, so `home` and `cwd` must be scratch folders. A job has
- `agent`, `home`, `cwd`, and `log`, the file for the requests to the model;
- `prompt` and `steps` (see mock_model.py);
- optionally `env`, `launcher` and `flags`, words to put before and after the CLI's command;
- or, in place of `prompt`, a `command` that starts the CLI in its own way, and a `cue` (see
  MockModel). The CLI then has no key if `logged_out`;
- for Codex, optionally `app_server`: list the hooks, or play the prompt and run the command `then`.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from mock_model import MockModel

PROGRAMS = Path(__file__).resolve().parents[2] / ".cache" / "clients" / "node_modules" / ".bin"
NODE = PROGRAMS.parents[1] / "node" / "bin"  # Qwen Code and Kimi Code need version 22
DUMMY_KEY = "dummy-key"
MODEL = "claude-sonnet-4-5"
SECONDS = 120


def claude_code(url, prompt):
    return ["claude", "-p", prompt, "--permission-mode", "acceptEdits", "--allowedTools", "Bash"], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": DUMMY_KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",  # these two bring back TodoWrite for "plan" steps
        "CLAUDE_CODE_ENABLE_TASKS": "0",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }


def codex_options(url):
    settings = [
        'model_provider="mock"',
        f'model_providers.mock={{name="mock",base_url="{url}/v1",env_key="MOCK_API_KEY",'
        "request_max_retries=0,stream_max_retries=0}",
        'sandbox_mode="danger-full-access"',
        "tools.update_plan.enabled=true",
        "analytics.enabled=false",
        "check_for_update_on_startup=false",
        "features.plugins=false",
    ]
    return [word for setting in settings for word in ("-c", setting)]


def codex(url, prompt):
    argv = ["codex", *codex_options(url), "exec", "--skip-git-repo-check", prompt]
    return argv, {"MOCK_API_KEY": DUMMY_KEY}


def gemini_cli(url, prompt):
    return ["gemini", "--yolo", "--model", "gemini-2.5-pro", "-p", prompt], {
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_API_KEY": DUMMY_KEY,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_TELEMETRY_ENABLED": "false",
    }


def open_code(url, prompt):
    provider = {"anthropic": {"options": {"baseURL": f"{url}/v1", "apiKey": DUMMY_KEY}}}
    settings = {"provider": provider, "model": f"anthropic/{MODEL}", "permission": "allow"}
    unwanted = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    return ["opencode", "run", *prompt.split()], {  # it would put quotes around a whole sentence
        "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
        "npm_config_offline": "true",  # it tries to install its plugin library as it starts
        **{f"OPENCODE_DISABLE_{name}": "1" for name in unwanted},
    }


def copilot_cli(url, prompt):
    return ["copilot", "--allow-all", "-p", prompt], {
        "COPILOT_PROVIDER_TYPE": "anthropic",
        "COPILOT_PROVIDER_BASE_URL": url,
        "COPILOT_PROVIDER_API_KEY": DUMMY_KEY,
        "COPILOT_MODEL": MODEL,
        "COPILOT_OFFLINE": "true",  # no telemetry and no updates
    }


def qwen_code(url, prompt):
    return ["qwen", "--yolo", "--auth-type", "anthropic", "-p", prompt], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": DUMMY_KEY,
        "ANTHROPIC_MODEL": MODEL,
        "QWEN_TELEMETRY_ENABLED": "false",
        "QWEN_USAGE_STATISTICS_ENABLED": "false",
        "QWEN_CODE_SKIP_UPDATE_CHECK_ONCE": "true",
    }


def kimi_code(url, prompt):
    return ["kimi", "-p", prompt], {
        "KIMI_MODEL_PROVIDER_TYPE": "anthropic",
        "KIMI_MODEL_BASE_URL": url,
        "KIMI_MODEL_API_KEY": DUMMY_KEY,
        "KIMI_MODEL_NAME": MODEL,
        "KIMI_LOOP_MAX_ATTEMPTS_PER_STEP": "1",
        "KIMI_DISABLE_TELEMETRY": "1",
        "KIMI_CODE_NO_AUTO_UPDATE": "1",
    }


CLIENTS = {"claude-code": claude_code, "codex": codex, "gemini-cli": gemini_cli}
CLIENTS |= {"open-code": open_code, "copilot-cli": copilot_cli}
CLIENTS |= {"qwen-code": qwen_code, "kimi-code": kimi_code}


@contextlib.contextmanager
def started(job, argv, variables, **streams):
    path = f"{PROGRAMS}:{NODE}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    for ripgrep in PROGRAMS.parent.glob("@openai/*/vendor/*/*/rg"):  # OpenCode would download it
        path += f":{ripgrep.parent}"
    clean = {"HOME": job["home"], "PATH": path, "SHELL": "/bin/bash", "LANG": "C.UTF-8"}
    client = subprocess.Popen(
        ["timeout", "--foreground", "-k", "5", str(SECONDS), *job.get("launcher", ()), *argv],
        cwd=job["cwd"],
        env=clean | variables | job.get("env", {}),
        start_new_session=True,
        **streams,
    )
    try:
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(client.pid, signal.SIGKILL)
        client.wait()


def play(job, server):
    """Run one headless session, and return its exit status."""
    argv, variables = CLIENTS[job["agent"]](server.url, job["prompt"])
    # These don't wait for a tool's hook, and no real model answers before that has started.
    server.pause = 0.7 if job["agent"] in ("kimi-code", "open-code") else 0
    with started(job, [*argv, *job.get("flags", ())], variables, stdin=subprocess.DEVNULL) as cli:
        while cli.poll() is None:
            if server.signal:  # to the whole process group, as a closing terminal would
                os.killpg(cli.pid, signal.Signals[server.signal])
                server.signal = None
            time.sleep(0.05)
    return cli.returncode if cli.returncode >= 0 else 128 - cli.returncode


def run_command(job, server):
    """The CLI gets no flags from here, so what only flags would say goes into its settings."""
    variables = CLIENTS[job["agent"]](server.url, "")[1]
    if job["agent"] == "codex":
        config = Path(job["home"], ".codex", "config.toml")
        own = config.read_text("utf-8").splitlines() if config.exists() else []
        settings = codex_options(server.url)[1::2]
        keys = tuple(setting.partition("=")[0] + "=" for setting in settings)
        lines = [*settings, *(line for line in own if not line.startswith(keys))]
        config.write_text("\n".join(lines), "utf-8")
    if job.get("logged_out"):
        variables = {k: v.replace(DUMMY_KEY, "") for k, v in variables.items() if v != DUMMY_KEY}
    server.cue = job.get("cue", "")
    with started(job, job["command"], variables, stdin=subprocess.DEVNULL) as cli:
        return cli.wait()


def ask_codex_server(job, server):
    """Talk to Codex as its windows do. With no prompt, print its hooks' keys, hashes and trust."""
    argv = ["codex", *codex_options(server.url), "app-server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(job, argv, {"MOCK_API_KEY": DUMMY_KEY}, **pipes) as cli:
        replies = map(json.loads, cli.stdout)

        def ask(method, **params):
            cli.stdin.write(json.dumps({"id": method, "method": method, "params": params}).encode())
            cli.stdin.write(b"\n")
            cli.stdin.flush()
            return next(reply for reply in replies if reply.get("id") == method)["result"]

        ask("initialize", clientInfo={"name": "rig", "version": "1"})
        if "prompt" not in job:
            print(json.dumps(ask("hooks/list", cwds=[job["cwd"]])["data"][0]))
            return 0
        thread = ask("thread/start", cwd=job["cwd"])["thread"]["id"]
        ask("turn/start", threadId=thread, input=[{"type": "text", "text": job["prompt"]}])
        next(reply for reply in replies if reply.get("method") == "turn/completed")
        ask("thread/unsubscribe", threadId=thread)  # the window closes, and the server stays
        return subprocess.call(job["then"], cwd=job["cwd"], env={"HOME": job["home"]})


def main(job_file, isolated=False):
    if not isolated:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "-n", *as_root, sys.executable, __file__, job_file, "yes"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to run: this network namespace has interfaces other than lo")
    ip = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    subprocess.run([ip or "ip", "link", "set", "lo", "up"], check=True)
    job = json.loads(Path(job_file).read_text(encoding="utf-8"))
    server = MockModel(job.get("steps", []), Path(job["cwd"]), Path(job["log"]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if "command" in job:
        return run_command(job, server)
    return ask_codex_server(job, server) if job.get("app_server") else play(job, server)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
