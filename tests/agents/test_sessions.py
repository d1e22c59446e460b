"""Real agents, set up as docs/agents.md says, each finish a session against a model that follows a script.

Each reply's cue is in the result of the call before it, so a session ends only if every result reaches the model.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.agents.sandbox import prompts_of, sandbox_in

pytestmark = pytest.mark.agents

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build/agents/node_modules"
TIDE_SERVER = str(Path(__file__).with_name("tide_server.py"))
TASK = "Write the next high water at Brest into the log."
ANSWER = "The log is up to date."
PATCH = "*** Begin Patch\n*** Add File: LOGBOOK.txt\n+Noon\n*** End Patch"


@pytest.fixture
def sandbox(tmp_path):
    with sandbox_in(tmp_path) as made:
        (made.work / "notes.txt").write_text("SKIPPER wants it in the log.\n")
        yield made


def documented(first_words, server):
    """Gives the block of docs/agents.md that starts with these words, for this server's address."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/agents.md").read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (each for each in blocks if " ".join(each.split()).startswith(first_words))
    return block.replace("http://127.0.0.1:8080", server.url)


def script_of(*steps):
    """Takes each call as its cue, tool and arguments. The model answers once it has read the log's name."""
    script = {}
    for number, (cue, name, arguments) in enumerate(steps):
        values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        script[cue] = [
            f"Step {number}.\n</think>\n\n",
            f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>",
        ]
    return script | {"LOGBOOK" if steps else "": ["That is all.\n</think>\n\n", ANSWER]}


def check_session(sandbox, server, output, script):
    prompts = prompts_of(server)
    print("prompt tokens, and those from the cache:", prompts)
    assert ANSWER in output and len(prompts) == len(script), output + server.log
    assert (sandbox.work / "LOGBOOK.txt").read_text().strip() == "Noon"
    assert all(cached > 0.95 * read for read, cached in prompts[1:]) and "refused" not in server.log, server.log


def run_codex(sandbox, server, *flags, status=0):
    mcp = f"[mcp_servers.sea]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps([TIDE_SERVER])}\n"
    sandbox.write(
        ".codex/config.toml", documented("model =", server) + mcp + "startup_timeout_sec = 120\nrequired = true\n"
    )
    (codex,) = PACKAGES.glob("@openai/codex-*/vendor/*/bin/codex")
    return sandbox.run(
        codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *flags, TASK, status=status
    )


def test_codex(sandbox):
    script = script_of(
        ("", "mcp__sea__tide", {"port": "Brest"}),
        ("HIGH_WATER", "exec_command", {"cmd": "cat notes.txt"}),
        ("SKIPPER", "exec_command", {"cmd": "echo Noon > LOGBOOK.txt"}),
    )
    with sandbox.server(script) as server:
        check_session(sandbox, server, run_codex(sandbox, server), script)


def test_codex_with_tool_search_and_its_patch_grammar(sandbox):
    script = script_of(
        ("", "tool_search", {"query": "tide"}),
        ("ALMANAC", "mcp__sea__tide", {"port": "Brest"}),
        ("HIGH_WATER", "exec_command", {"cmd": "cat notes.txt"}),
        ("SKIPPER", "apply_patch", {"input": PATCH}),
    )
    with sandbox.server(script) as server:
        check_session(sandbox, server, run_codex(sandbox, server, "--model", "gpt-5.5"), script)


def test_codex_knows_that_its_context_is_full(sandbox):
    with sandbox.server(script_of(), context=2048) as server:
        assert "ran out of room" in run_codex(sandbox, server, status=1)


def test_opencode(sandbox):
    script = script_of(
        ("", "sea_tide", {"port": "Brest"}),
        ("HIGH_WATER", "read", {"filePath": sandbox.work / "notes.txt"}),
        ("SKIPPER", "write", {"content": "Noon", "filePath": "LOGBOOK.txt"}),
    )
    with sandbox.server(script) as server:
        mcp = {"sea": {"type": "local", "command": [sys.executable, TIDE_SERVER], "timeout": 120_000}}
        settings = json.loads(documented('{ "model"', server)) | {"mcp": mcp}
        sandbox.write(".config/opencode/opencode.json", json.dumps(settings))
        output = sandbox.run(PACKAGES / "opencode-linux-x64/bin/opencode", "run", "--title", "Tides", TASK)
        check_session(sandbox, server, output, script)


def test_claude_code(sandbox):
    if not (claude := os.environ.get("LLMSRV_CLAUDE_CODE")):
        pytest.skip("LLMSRV_CLAUDE_CODE names no program")
    script = script_of(
        ("", "ToolSearch", {"query": "select:mcp__sea__tide", "max_results": 1}),
        ("ALMANAC", "mcp__sea__tide", {"port": "Brest"}),
        ("HIGH_WATER", "Read", {"file_path": sandbox.work / "notes.txt"}),
        ("SKIPPER", "Write", {"file_path": "LOGBOOK.txt", "content": "Noon"}),
    )
    with sandbox.server(script) as server:
        variables = dict(re.findall(r"export (\w+)=(\S+)", documented("export ANTHROPIC", server)))
        mcp = json.dumps({"mcpServers": {"sea": {"command": sys.executable, "args": [TIDE_SERVER]}}})
        flags = "--mcp-config", mcp, "--allowedTools", "mcp__sea__tide,Read,Write"
        check_session(sandbox, server, sandbox.run(claude, "-p", TASK, *flags, **variables), script)
