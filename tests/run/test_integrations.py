"""An integration is one file, which is found by its name and declares itself."""

import subprocess
import sys
from shutil import copytree, ignore_patterns

from tests.run.both_ways import ROOT, both_ways

TRIAL = """
from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import around
from monitor.sdk.integrations.frameworks.scopes import ToolScope, TurnScope, begin_turn

def attach(module):
    @around(module.Agent, "run")
    def run(agent):
        with TurnScope("trial", begin_turn("trial", None)), ToolScope("pay", dict):
            yield

INTEGRATION = Integration("trial", ("1", "2"), "Runs", {"trial.agents": attach})
"""


def test_a_new_framework_takes_one_file(tmp_path):
    ours, library = tmp_path / "installed", tmp_path / "trial"
    copytree(ROOT / "monitor", ours / "monitor", ignore=ignore_patterns("static"))
    (ours / "monitor/sdk/integrations/trial.py").write_text(TRIAL)
    library.mkdir()  # a namespace package
    (library / "agents.py").write_text("__version__ = '1.2'\nclass Agent:\n    run = id")
    app = "from trial.agents import Agent; Agent.run(Agent())"
    said = both_ways(tmp_path, app, env={"PYTHONPATH": str(ours)}).said
    assert "Attached: trial 1.2.\nRuns: 1 of trial." in said


def test_each_is_named_after_its_library_and_is_listed_without_importing_it():
    check = """
import sys
from monitor.sdk.integrations import all_integrations, file_names, load
for file in file_names():
    for module in (load(file).on_import if load(file) else ()):
        assert f"{module.replace('.', '_')}_".startswith(f"{file}_"), (file, module)
        assert module not in sys.modules, module
assert "monitor.sdk.core" not in sys.modules
print(*(each.name for each in all_integrations()))
"""
    listed = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert {"celery", "google-adk", "psycopg", "redis", "smtplib"} <= set(listed)


def test_an_applications_module_with_a_librarys_name_fails_as_it_would_unwatched(tmp_path):
    (tmp_path / "agents.py").write_text("1 / 0")
    assert "ZeroDivisionError" in both_ways(tmp_path, "import agents", code=1).stderr
