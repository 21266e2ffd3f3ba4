import argparse
import re
from datetime import UTC, datetime

import pytest

from monitor.errors import UserError
from monitor.settings import OPTIONS, Address, add_options, load_settings


@pytest.fixture
def load(tmp_path):
    def load(toml=None, *flags, **variables):
        environ = {f"ROLLWATCH_{name}": str(value) for name, value in variables.items()}
        if toml is not None:
            (tmp_path / "rollwatch.toml").write_text(toml, encoding="utf-8")
            environ["ROLLWATCH_CONFIG"] = str(tmp_path / "rollwatch.toml")
        parser = argparse.ArgumentParser()
        add_options(parser, *OPTIONS)
        return load_settings(parser.parse_args(flags), environ)

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    toml = 'group = "file"\npartitions = 1\nretention = "1h"\npublish_hazards = true'
    settings = load(toml, "--group", "flag", "--no-publish-hazards", GROUP="env", PARTITIONS=2)
    assert (settings.group, settings.partitions, settings.timing.retention) == ("flag", 2, 3600)
    assert settings.publish_hazards is False


def test_defaults_name_no_service_and_listen_on_loopback(load):
    settings = load(KAFKA="", REDIS="")
    assert settings.serve_listen.is_loopback
    assert settings.relay_listen.is_loopback
    with pytest.raises(UserError, match="--kafka or ROLLWATCH_KAFKA"):
        settings.need_kafka()
    with pytest.raises(UserError, match="--redis or ROLLWATCH_REDIS"):
        settings.need_redis()


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("90", 90), (".5", 0.5), ("250ms", 0.25), ("15 m", 900), ("1h30m", 5400), ("7d", 604800)],
)
def test_durations(load, written, seconds):
    assert load(RETENTION=written).timing.retention == seconds


def test_sizes_and_addresses(load):
    settings = load(MEMORY_BUDGET="1.5GiB", MAX_BODY=4096, SERVE_LISTEN=80, RELAY_LISTEN="[::1]:9")
    assert (settings.memory_budget, settings.max_body) == (3 * 2**29, 4096)
    assert settings.serve_listen == Address("127.0.0.1", 80)
    assert settings.relay_listen == Address("::1", 9)
    assert not load(SERVE_LISTEN="0.0.0.0:80").serve_listen.is_loopback


def test_a_file_saved_on_windows(load):
    assert load('\ufeffkafka = ["a:1", "b:2"]\r\n').kafka == "a:1,b:2"


def test_kafka_options_are_merged_from_all_three(load):
    toml = '[kafka_options]\n"linger.ms" = 1\nsasl.username = "u"\ncheck.crcs = false'
    variables = {"KAFKA_OPTION_LINGER_MS": 2, "KAFKA_OPTION_LOG__LEVEL": 3}
    assert load(toml, "-X", "client.rack=a=b", **variables).kafka_options == {
        "linger.ms": "2",
        "sasl.username": "u",
        "check.crcs": "false",
        "log_level": "3",
        "client.rack": "a=b",
    }


def test_secrets_come_from_files_and_are_never_shown(load, tmp_path):
    for name in ("token", "sasl", "key"):
        (tmp_path / name).write_text(f"hunter-{name}\n")
    settings = load(
        'token_file = "token"\n[kafka_options]\n"sasl.password.file" = "sasl"',
        *("--redis", "redis://user:hunter%2Furl@host/0?password=hunter-query"),
        DIGEST_KEY_FILE=tmp_path / "key",
        REDIS_PASSWORD="hunter-redis",
    )
    secrets = [settings.token, settings.kafka_options["sasl.password"], settings.digest_key]
    assert secrets == ["hunter-token", "hunter-sasl", "hunter-key"]
    assert "hunter" not in repr(settings)
    assert "hunter" not in settings.redact([*secrets, settings.redis, "hunter/url hunter-redis"])


def test_policy(load):
    policy = load("""
        [[mute]]
        namespace = "cache/*"
        key = "tmp:*"
        rules = ["contaminated_read"]
        reason = "scratch space"
        until = 2030-01-02

        [[evictable]]
        namespace = "lru"
    """).policy
    expiry = datetime(2030, 1, 2, tzinfo=UTC).timestamp()
    assert policy.is_muted("contaminated_read", "cache/a", "tmp:1", expiry - 1)
    assert not policy.is_muted("contaminated_read", "cache/a", "tmp:1", expiry)
    assert not policy.is_muted("contaminated_read", "cache/a", "price", 0)
    assert not policy.is_muted("residue_read", "cache/a", "tmp:1", 0)
    assert policy.is_evictable("lru", "k")
    assert not policy.is_evictable("cache/a", "k")


MUTE = '[[mute]]\nnamespace = "n"\n'


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("reorder_wiat = 1", 'unknown setting "reorder_wiat" (did you mean "reorder_wait"?)'),
        ("retention = 15m", "is not valid TOML"),
        ('retention = "soon"', "retention must be seconds, or a duration"),
        ("retention = -1", "retention must be seconds"),
        ("retention = nan", "retention must be seconds"),
        ("retention = 0", "retention must be longer than zero"),
        ("partitions = 0", "partitions must be a whole number"),
        ("memory_budget = 256", "memory_budget needs a unit"),
        ('serve_listen = "localhost"', "serve_listen must be HOST:PORT"),
        ('alerts_topic = "rollwatch-events"', "three different ones"),
        ('group = "a}b"', "group must be up to 200 letters"),
        ('console_url = "javascript:alert(1)"', "console_url must be a https://"),
        ('redis = "redis://u:hunter/2@host"', "password percent-encoded"),
        ('redis = "redis://u:12#hunter@host"', "password percent-encoded"),
        ('redis = "redis://u:12?hunter@host"', "password percent-encoded"),
        ('redis = "redis+cluster://u:hunter/2@a:1,b:2"', "password percent-encoded"),
        ('kafka = "u:hunter@host:1"', "with no password"),
        ('token_file = "hunter"', "token_file names a file that cannot be read"),
        ('token = "hunter"\ntoken_file = "f"', "are both set"),
        ('[mute]\nnamespace = "n"', "with two brackets"),
        (MUTE + 'rules = ["zombie_writes"]\nreason = "r"', 'did you mean "zombie_write"'),
        (MUTE + 'rules = ["zombie_write"]', "[[mute]] number 1: needs a reason"),
        (MUTE + 'reason = "r"', "needs the rules to mute"),
        (MUTE + 'keys = "k"', 'unknown key "keys" (did you mean "key"?)'),
        (MUTE + 'rules = "undo_order"\nreason = "r"\nuntil = "May"', "until must be a date"),
        ("[[evictable]]", "needs a namespace or key pattern"),
    ],
)
def test_mistakes_are_named(load, toml, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        load(toml)
    assert "hunter" not in str(caught.value).partition("rollwatch.toml")[2]


def test_a_mistake_names_where_it_was_made(load):
    with pytest.raises(UserError, match=r"^ROLLWATCH_PARTITIONS must"):
        load(PARTITIONS="many")
    with pytest.raises(UserError, match=r"^--partitions must"):
        load(None, "--partitions", "many")
    with pytest.raises(UserError, match=r"cannot read the settings file absent\.toml"):
        load(None, "--config", "absent.toml")


def test_a_secret_that_kubernetes_made_from_a_file_loses_its_newline(load):
    settings = load(KAFKA_OPTION_SASL_PASSWORD=" pass word \r\n", REDIS_PASSWORD="redis\n")
    assert settings.kafka_options == {"sasl.password": " pass word "}
    assert settings.redis_password == "redis"


@pytest.mark.parametrize(
    ("url", "layout"),
    [
        ("redis://:hunter+2@host", ""),
        ("rediss+sentinel://user:hunter%2F@a:26379,b/mymaster/1", "sentinel"),
        ("redis+cluster://:hunter@a:7000,b:7001?socket_keepalive=1", "cluster"),
    ],
)
def test_redis_layouts(load, url, layout):
    settings = load(REDIS=url)
    assert settings.redis_layout == layout
    assert "hunter" not in settings.redact(url)
