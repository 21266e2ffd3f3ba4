"""`rollwatch doctor`: check Kafka and Redis, and say what to change."""

import argparse
from collections import Counter
from itertools import chain

from monitor.doctor.kafka import examine_kafka
from monitor.doctor.redis import examine_redis
from monitor.model.text import printable
from monitor.present.terminal import counted
from monitor.settings import add_options, load_settings

_REDIS = ("redis", "redis_password", "redis_prefix")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit code: 0 if nothing failed, 1 if something did, 2 for bad settings."
    add_options(parser, "kafka", "topics", "group", "connect_timeout", *_REDIS)


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    levels: Counter[str] = Counter()
    for diagnosis in chain(examine_kafka(settings), examine_redis(settings)):
        levels[diagnosis.level] += 1
        label = "FAIL" if diagnosis.level == "fail" else diagnosis.level
        print(f"{label:<5} {printable(diagnosis.text)}", flush=True)
        if diagnosis.remedy:
            print(f"      fix: {printable(diagnosis.remedy)}", flush=True)
    print(f"\n{counted(levels['fail'], 'failure')}, {counted(levels['warn'], 'warning')}.")
    return 1 if levels["fail"] else 0
