"""Settings for a pipeline that shares its servers, and nothing else, with other tests."""

import os
import uuid
from typing import NamedTuple
from unittest import mock


class Services(NamedTuple):
    kafka: str
    redis: str


def fresh_pipeline_env(services):
    name = f"test-{uuid.uuid4().hex[:12]}"
    return {
        "ROLLWATCH_KAFKA": services.kafka,
        "ROLLWATCH_REDIS": services.redis,
        "ROLLWATCH_GROUP": name,
        "ROLLWATCH_EVENTS_TOPIC": f"{name}.events",
        "ROLLWATCH_ALERTS_TOPIC": f"{name}.alerts",
        "ROLLWATCH_DEAD_LETTER_TOPIC": f"{name}.dead-letters",
        "ROLLWATCH_PARTITIONS": "2",
        "ROLLWATCH_REORDER_WAIT": "0.3",
        "ROLLWATCH_ANCESTOR_WAIT": "2",
        "ROLLWATCH_EFFECT_WAIT": "1",
    }


def settings_from(env):
    """The Settings that a command would get from these variables."""
    from monitor.settings import load_settings

    with mock.patch.dict(os.environ, env):
        return load_settings()
