"""The coding agents: what their hooks are told, what they take for a reply, and their settings."""

import json
import os
import re
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from monitor.errors import UserError
from monitor.model.text import printable
from monitor.workspace.commands import tool_for
from monitor.workspace.shell import Step, inside, steps_of
from monitor.workspace.turns import Tool

Moment = Literal["prompt", "before", "after", "refused", "stop", "end"]


class Agent(NamedTuple):
    title: str
    settings: str  # the project's file
    home: str  # the folder of the user's settings, in the home directory
    home_variable: str  # a variable that can name another folder than `home`
    user_settings: str  # in that folder
    moments: dict[str, Moment]  # by the name of the hook event
    tools: str  # a pattern for the tools that can change files
    ticks: int = 1  # how many units of its time-outs make a second


_COMMON: dict[str, Moment] = {
    "UserPromptSubmit": "prompt",
    "PreToolUse": "before",
    "PostToolUse": "after",
    "Stop": "stop",
    "SubagentStop": "stop",
    "SessionEnd": "end",
}
CLAUDE = Agent(
    title="Claude Code",
    settings=".claude/settings.local.json",
    home=".claude",
    home_variable="CLAUDE_CONFIG_DIR",
    user_settings="settings.json",
    moments={
        **_COMMON,
        "PostToolUseFailure": "after",
        "PermissionDenied": "refused",
        "StopFailure": "stop",
        "Interrupt": "stop",
    },
    tools="^(Bash|PowerShell|Edit|MultiEdit|Write|NotebookEdit|mcp__.*)$",
)
CODEX = Agent(
    title="Codex",
    settings=".codex/hooks.json",
    home=".codex",
    home_variable="CODEX_HOME",
    user_settings="hooks.json",
    moments={**_COMMON, "Interrupt": "stop"},
    tools="^(Bash|apply_patch|mcp__.*)$",
)
COPILOT = Agent(
    title="Copilot",
    settings=".github/hooks/rollwatch.json",
    home=".copilot",
    home_variable="COPILOT_HOME",
    user_settings="hooks/rollwatch.json",
    moments={**_COMMON, "PostToolUseFailure": "after"},
    tools="",  # an MCP tool's name has no fixed form
)
GEMINI = Agent(
    title="Gemini CLI",
    settings=".gemini/settings.json",
    home=".gemini",
    home_variable="GEMINI_CLI_HOME",
    user_settings="settings.json",
    moments={
        "BeforeAgent": "prompt",
        "BeforeTool": "before",
        "AfterTool": "after",
        "AfterAgent": "stop",
        "SessionEnd": "end",
    },
    tools="^(run_shell_command|write_file|replace|mcp_.*)$",
    ticks=1000,
)
AGENTS = {"claude": CLAUDE, "codex": CODEX, "copilot": COPILOT, "gemini": GEMINI}

_MOMENTS = {name: each for agent in AGENTS.values() for name, each in agent.moments.items()}
_SHELLS = {"Bash", "PowerShell", "run_shell_command"}
_WRITERS = {"Write", "write_file"}
_EDITORS = {"Edit", "MultiEdit", "NotebookEdit", "replace", "apply_patch", *_WRITERS}
_BYSTANDERS = re.compile(  # These change no file. A subagent reports its own calls.
    r"Read|Glob|Grep|Agent|Task|Web\w+|TodoWrite|AskUserQuestion|read_\w+|list_\w+|glob|grep_search"
    r"|view|rg|skill|\w*sql|report_intent|write_agent|stop_bash|fetch_\w+"
)
_PATH_FIELDS = ("file_path", "notebook_path", "path")
_PATCHED = re.compile(
    r"^\*\*\* (Add File|Update File|Delete File|Move to): (.+?)\r?$", re.MULTILINE
)


class Payload:
    """One call of the hook, by any of the agents."""

    def __init__(self, text: bytes) -> None:
        try:
            fields = json.loads(text)
        except ValueError as error:
            raise UserError(f"its input is not JSON: {error}") from None
        for name in ("hook_event_name", "session_id", "cwd"):
            if not (isinstance(fields, dict) and isinstance(fields.get(name), str)):
                raise UserError(f"its input has no {name}")
        self._fields: dict[str, Any] = fields
        self.event: str = fields["hook_event_name"]
        self.cwd: str = fields["cwd"]
        self.agent = _agent_of(fields)
        # Copilot gives a subagent a session of its own.
        self.chat = printable(self._text("parent_agent_id") or fields["session_id"], 100) or "chat"
        self.subagent = printable(self._text("agent_id"), 100)
        self.run = f"{self.chat}/{self.subagent}" if self.subagent else self.chat
        self.subagent_type, self.prompt = self._text("agent_type"), self._text("prompt")
        self.tool_name = str(fields.get("tool_name"))
        self.moment = None if _BYSTANDERS.fullmatch(self.tool_name) else _MOMENTS.get(self.event)
        given = fields.get("tool_input")
        self._input: dict[str, Any] = given if isinstance(given, dict) else {"input": given}
        self.has_id = "tool_use_id" in fields
        milliseconds = fields.get("duration_ms")  # leaves out the wait for permission
        self.duration = milliseconds / 1000 if isinstance(milliseconds, int | float) else None

    def _text(self, name: str, fields: object = None) -> str:
        fields = self._fields if fields is None else fields
        value = fields.get(name) if isinstance(fields, dict) else None
        return value if isinstance(value, str) else ""

    @property
    def token(self) -> str:
        """Identifies a call in the hooks before and after it, even if the agent gives it no id."""
        call = json.dumps(self._fields.get("tool_use_id") or self._input, sort_keys=True)
        return (
            f"{printable(self.tool_name, 100)} {blake2b(call.encode(), digest_size=8).hexdigest()}"
        )

    @property
    def command(self) -> str:
        return "" if self.tool_name in _EDITORS else self._text("command", self._input)

    @property
    def folder(self) -> str:
        return os.path.join(self.cwd, self._text("dir_path", self._input))

    @cached_property
    def steps(self) -> list[Step]:
        return list(steps_of(self.command, self.folder))

    @cached_property
    def edited(self) -> dict[str, bool]:
        """The files that an edit tool names, and whether it writes each one whole."""
        if self.tool_name not in _EDITORS:
            return {}
        names = {self._text(each, self._input): self.tool_name in _WRITERS for each in _PATH_FIELDS}
        for field in ("command", "input", "patch"):
            patch = self._text(field, self._input)
            names |= {name: verb == "Add File" for verb, name in _PATCHED.findall(patch)}
        return {os.path.join(self.cwd, name): is_whole for name, is_whole in names.items() if name}

    def tool(self, root: str) -> Tool:
        if self.tool_name not in _EDITORS:
            tool = tool_for(self.command, root, self.folder)
            if self.tool_name in _SHELLS:
                return tool
            return tool._replace(label=printable(self.tool_name, 40), edits_only=False)
        edits = {
            path: is_whole
            for name, is_whole in self.edited.items()
            for each in (name, os.path.realpath(name))
            if (path := inside(root, "", each))
        }
        whole = tuple(path for path, is_whole in edits.items() if is_whole)
        return Tool(tuple(edits), edits_only=True, replaces=whole, label=self.tool_name)

    @property
    def task(self) -> str | None:
        """The agent's name for a command that goes on after its call, or "&" if it gives none."""
        given = self._input.get
        is_left = given("run_in_background") or given("is_background") or given("mode") == "async"
        name = self._text("backgroundTaskId", self._fields.get("tool_response") or {})
        return name or ("&" if is_left else None)

    @property
    def running(self) -> dict[str, str] | None:
        """The kinds of the chat's background tasks, by their names, if the agent says."""
        if not isinstance(tasks := self._fields.get("background_tasks"), list):
            return None
        going = (each for each in tasks if self._text("status", each) in ("running", "pending", ""))
        return {self._text("id", each): self._text("type", each) for each in going}

    @property
    def reaches_model(self) -> bool:
        """Whether the model can be told. At a turn's end, a message would restart the agent."""
        return self.moment == "after" or (self.moment == "before" and self.agent is not GEMINI)

    def can_ask(self) -> bool:
        """Codex ignores a hook's question, and Gemini CLI waits for ever if it has no screen."""
        return self.agent is not CODEX and (self.agent is not GEMINI or _has_a_screen())

    def reply(
        self, to_person: str, to_model: str = "", decision: str = "", reason: str = ""
    ) -> dict[str, Any]:
        reply: dict[str, Any] = {}
        details = {"additionalContext": to_model} if to_model and self.reaches_model else {}
        if decision and self.agent is GEMINI:
            reply = {"decision": decision, "reason": reason}
            # Gemini's prompt shows only this message.
            to_person = "\n".join(filter(None, [to_person, reason]))
        elif decision:
            details |= {"permissionDecision": decision, "permissionDecisionReason": reason}
        if to_person:
            reply["systemMessage"] = to_person
        if details:
            reply["hookSpecificOutput"] = {"hookEventName": self.event, **details}
        return reply | details if self.agent is COPILOT else reply


def _agent_of(fields: dict[str, Any]) -> Agent:
    """The payload decides, since Copilot also runs the hooks in Claude Code's settings."""
    if fields["hook_event_name"].startswith(("Before", "After")):
        return GEMINI
    return CODEX if "turn_id" in fields else COPILOT if "timestamp" in fields else CLAUDE


def _has_a_screen() -> bool:
    """Whether the program that runs this hook takes keys from a terminal, and was given no -p."""
    import subprocess

    try:
        import termios

        with open("/dev/tty", "rb", buffering=0) as terminal:
            if termios.tcgetattr(terminal)[3] & termios.ICANON or os.environ.get("CI") == "true":
                return False
        group = ["ps", "-ww", "-A", "-o", "pgid=,args="]
        processes = subprocess.run(group, capture_output=True, check=True).stdout.splitlines()
    except (ImportError, OSError, subprocess.SubprocessError):
        return False
    ours = [words for words in map(bytes.split, processes) if words[0] == b"%d" % os.getpgrp()]
    return not any(re.fullmatch(rb"-p|--prompt(=.*)?", word) for each in ours for word in each)
