"""Every password holds MARK, so that one search finds any of them, or a part, in the output."""

MARK = "hunter2"
KAFKA_PASSWORD = f"kafka-{MARK}"
KEY_PASSWORD = f"key-{MARK}"
REDIS_PASSWORD = f"redis/{MARK}@#"
