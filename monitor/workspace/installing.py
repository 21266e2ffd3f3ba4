"""Adds the hook to an agent's settings for a project or a user, and takes it out again."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from monitor.errors import UserError
from monitor.workspace.agents import AGENTS, COPILOT, Agent
from monitor.workspace.directory import HOOK_TIMEOUT
from monitor.workspace.git import Git, GitError, checkout_of
from monitor.workspace.installed import OURS, settings_file


def with_hooks(agent: Agent, settings: dict[str, Any], for_user: bool) -> dict[str, Any]:
    module = ["monitor.workspace.hook"] if for_user else ["monitor", "workspace", "hook"]
    # -P keeps a package called `monitor` in the project from being taken for this one.
    words = [Path(sys.executable).as_posix(), "-P", "-m", *module]
    # Some agents refuse the tool call if a hook ends as a shell does when a program is missing.
    command = shlex.join(words) + "; exit 0"
    handler = {"type": "command", "command": command, "timeout": HOOK_TIMEOUT * agent.ticks}
    if agent is COPILOT:
        settings.setdefault("version", 1)
    hooks = settings.setdefault("hooks", {})
    for event, moment in agent.moments.items():
        group: dict[str, Any] = {"hooks": [handler]}
        if agent is COPILOT:
            group = {"type": "command", "bash": command, "timeoutSec": HOOK_TIMEOUT}
        elif moment in ("before", "after", "refused"):
            group = {"matcher": agent.tools, **group}
        hooks[event] = [*hooks.get(event, []), group]
    return settings


def install(agent: Agent, path: Path, for_user: bool) -> None:
    settings, text = _read(path)
    if not all(isinstance(settings.get("hooks", {}).get(e, []), list) for e in agent.moments):
        raise UserError(f"{path} is left as it is, since an event in its `hooks` is not a list")
    if not path.exists() and not for_user:
        _exclude(path, True)
    _take_out(settings)
    _write(path, with_hooks(agent, settings, for_user), text)


def uninstall(path: Path) -> bool:
    """Takes the hooks out, and returns whether they were there."""
    settings, text = _read(path)
    if not _take_out(settings):
        return False
    _exclude(path, False)
    if settings.keys() - {"version"} or path.is_symlink():
        _write(path, settings, text)
    else:
        path.unlink()
        with suppress(OSError):
            path.parent.rmdir()
            if path.parent.name == "hooks":
                path.parent.parent.rmdir()
    return True


def missing_programs(root: str) -> Iterator[tuple[str, str]]:
    """Yields each agent whose hook cannot even start, with the program that it lacks."""
    for (name, agent), project in product(AGENTS.items(), (root, None)):
        with suppress(UserError, OSError, ValueError):
            handlers = _take_out(_read(Path(settings_file(agent, project)))[0])
            for program in sorted({shlex.split(_command_of(each))[0] for each in handlers}):
                if os.path.isabs(program) and not os.path.exists(program):
                    yield name + " --user" * (project is None), program


def _exclude(path: Path, is_excluded: bool) -> None:
    """Hides the file from git, so that `git clean` spares it and `git add` leaves it out."""
    if (top := checkout_of(str(path.parent))) is None:
        return
    with suppress(GitError):
        excludes = Path(top, Git(top, top).path_of("info/exclude"))
        pattern = re.sub(r"[\[*?\\]", r"\\\g<0>", path.relative_to(top).as_posix())
        lines = os.fsencode(f"\n# added by rollwatch workspace install\n/{pattern}\n")
        old = excludes.read_bytes() if excludes.exists() else b""
        if (new := old.replace(lines, b"") + lines * is_excluded) != old:
            excludes.parent.mkdir(exist_ok=True)
            excludes.write_bytes(new)


def _read(path: Path) -> tuple[dict[str, Any], str]:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        settings = json.loads(text) if text.strip() else {}
    except ValueError as error:
        raise UserError(
            f"{path} is left as it is, since it is not plain JSON in UTF-8 ({error}). If it has "
            "comments, add the hooks by hand: `install --print` shows them"
        ) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("hooks", {}), dict):
        raise UserError(f"{path} is left as it is, since it or its `hooks` is not a JSON object")
    return settings, text


def _command_of(handler: dict[str, Any]) -> str:
    return str(handler.get("command") or handler.get("bash"))


def _take_out(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the handlers that were ours."""

    def is_ours(handler: object) -> bool:
        return isinstance(handler, dict) and bool(OURS.search(_command_of(handler)))

    hooks = settings.get("hooks", {})
    found: list[dict[str, Any]] = []
    for event, groups in list(hooks.items()):
        for group in list(groups) if isinstance(groups, list) else ():
            handlers = group.get("hooks", [group]) if isinstance(group, dict) else None
            if isinstance(handlers, list) and any(map(is_ours, handlers)):
                found += filter(is_ours, handlers)
                handlers[:] = [each for each in handlers if not is_ours(each)]
                if not handlers:
                    groups.remove(group)
                if not groups:
                    del hooks[event]
    if found and not hooks:
        del settings["hooks"]
    return found


def _write(path: Path, settings: dict[str, Any], old: str) -> None:
    """Writes atomically, with the old file's indentation and line endings."""
    indent = re.search(r"^[ \t]+", old, re.MULTILINE)
    text = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False)
    text += "\n" if not old or old.endswith("\n") else ""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.touch()
    if path.exists():
        shutil.copymode(path, draft)
    draft.write_text(text, "utf-8", "backslashreplace", "\r\n" if "\r\n" in old else "\n")
    draft.replace(path)
