"""Other consumers of the same topic, each a script that prints the CPU seconds that it used."""

import os
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

from monitor.settings import Settings

REQUIREMENTS = {
    "stock_faust": ("faust-streaming==0.15.3", "aiokafka[lz4]>=0.14,<0.15"),
    "quix": ("quixstreams==3.28.1", "fastavro==1.15.0"),
}
_HERE = Path(__file__).parent
_SCHEMA = _HERE.parents[1] / "schemas" / "events.avsc"


def interpreter(peer: str) -> Path:
    """The peer's own environment, made once in the user's cache. The floors use ours."""
    if peer not in REQUIREMENTS:
        return Path(sys.executable)
    version = sha256(repr((REQUIREMENTS[peer], sys.version)).encode()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollwatch"
    home = cache / f"{peer}-{version}"
    python = home / "bin" / "python"
    if not (home / "complete").exists():
        print(f"Installing {' '.join(REQUIREMENTS[peer])} into {home} (once)", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        install = ["-m", "pip", "install", "-q", "--disable-pip-version-check"]
        subprocess.run([python, *install, *REQUIREMENTS[peer]], check=True)
        (home / "complete").touch()
    return python


def peer_cpu(peer: str, settings: Settings, events: int, *options: str) -> float:
    """From its first event to its last, so that starting up is left out."""
    arguments = [settings.need_kafka(), settings.events_topic, str(events), str(_SCHEMA), *options]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [interpreter(peer), _HERE / f"{peer}.py", *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=900,
        )
    if result.returncode:
        raise RuntimeError(f"{peer} failed:\n{result.stderr[-3000:]}")
    return float(result.stdout.split()[-1])
