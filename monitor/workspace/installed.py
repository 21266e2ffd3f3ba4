"""Where the hooks are installed, so that it is noticed when they have gone."""

import os
import re

from monitor.workspace.agents import AGENTS, GEMINI, Agent
from monitor.workspace.journal import Journal

OURS = re.compile(r"(rollwatch\S*|-m monitor)[ .]workspace[ .]hook\b")


def settings_file(agent: Agent, project: str | None) -> str:
    """The project's settings file, or the user's if there is no project."""
    if project is not None:
        return os.path.join(project, agent.settings)
    given, home = os.environ.get(agent.home_variable), os.path.expanduser("~")
    is_the_folder = given and agent is not GEMINI  # Gemini's variable names a home directory.
    folder = given if given and is_the_folder else os.path.join(given or home, agent.home)
    return os.path.join(folder, agent.user_settings)


def has_hooks(path: str) -> bool:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return bool(OURS.search(file.read()))
    except OSError:
        return False


def missing_hooks(journal: Journal) -> dict[str, str]:
    """Each agent that has had hooks for this directory and has none now, with their file."""
    known: dict[str, list[str]] = journal.state.setdefault("hooks", {})
    missing = {}
    for name, agent in AGENTS.items():
        usual = (settings_file(agent, journal.root), settings_file(agent, None))
        if found := sorted(filter(has_hooks, {*known.get(name, ()), *usual})):
            known[name] = found
        elif known.get(name):
            missing[name] = known[name][0]
    return missing
