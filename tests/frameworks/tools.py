"""The frameworks' own venv and Temporal's server, each installed under .venv at first need."""

import fcntl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from shutil import which

HERE = Path(__file__).parent
HOME = HERE.parents[1] / ".venv"

# No framework may upload a trace or look for a newer version of itself.
QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@contextmanager
def _alone():
    HOME.mkdir(exist_ok=True)
    with open(HOME / "frameworks.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def frameworks_python():
    venv, wanted = HOME / "frameworks", HERE / "requirements.txt"
    python, installed = venv / "bin" / "python", venv / "requirements.txt"
    with _alone():
        if not installed.exists() or installed.read_text() != wanted.read_text():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "-r", wanted]
            subprocess.run(pip, check=True)
            installed.write_text(wanted.read_text())
    return python


def temporal_program():
    prefix = HOME / "temporal"
    with _alone():
        if found := which("temporal") or which("temporal", path=prefix / "bin"):
            return found
        assert which("micromamba"), "needs Temporal's `temporal` command, or micromamba to get it"
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, "temporalio-cli"], check=True)
    return prefix / "bin" / "temporal"
