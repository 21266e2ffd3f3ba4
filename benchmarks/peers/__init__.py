"""The command that starts each consumer. What one needs is fetched once, into the user's cache."""

import subprocess
import sys
from hashlib import sha256
from pathlib import Path

from monitor.local.kafka_jars import cache_folder, maven_jars
from monitor.settings import Settings

_HERE = Path(__file__).parent
_TOP = _HERE.parents[1]
TIMED_WORKER = [sys.executable, str(_HERE / "timed_worker.py")]
_REQUIREMENTS = {
    "stock_faust": ("faust-streaming==0.15.3", "aiokafka[lz4]>=0.14,<0.15"),
    "quix": ("quixstreams==3.28.1", "fastavro==1.15.0"),
}
_STREAMS = ("org.apache.kafka:kafka-streams:4.4.0", "org.apache.avro:avro:1.12.1")


def peer_command(peer: str, settings: Settings) -> list[str]:
    if peer == "kafka_streams":
        jars = maven_jars("kafka-streams-4.4.0", *_STREAMS)
        quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
        start = ["java", quiet, "-cp", f"{jars}/*", _HERE / "KafkaStreamsCounter.java"]
    else:
        start = [_interpreter(peer), _HERE / f"{peer}.py"]
    schema = _TOP / "schemas" / "events.avsc"
    return [*map(str, start), settings.need_kafka(), settings.events_topic, str(schema)]


def _interpreter(peer: str) -> Path:
    if peer not in _REQUIREMENTS:
        return Path(sys.executable)
    version = sha256(repr((_REQUIREMENTS[peer], sys.version)).encode()).hexdigest()[:8]
    home = cache_folder() / f"{peer}-{version}"
    python = home / "bin" / "python"
    if not (home / "complete").exists():
        print(f"Installing {' '.join(_REQUIREMENTS[peer])} into {home} (once)", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        install = ["-m", "pip", "install", "-q", "--disable-pip-version-check"]
        subprocess.run([python, *install, *_REQUIREMENTS[peer]], check=True)
        (home / "complete").touch()
    return python
