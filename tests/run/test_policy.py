"""`[[effect]]` and `[[atomic]]`, as people write them, and the patterns that the summary offers."""

import tomllib
from fnmatch import fnmatchcase

import pytest

from monitor.errors import UserError
from monitor.sdk.instrument.patterns import call_pattern, key_pattern
from monitor.sdk.instrument.seen import UndeclaredCall, UndeclaredKey
from monitor.sdk.instrument.summary import policy_lines
from monitor.settings import load_settings


def policy(tmp_path, text):
    (path := tmp_path / "rollwatch.toml").write_text(text)
    return load_settings(environ={"ROLLWATCH_CONFIG": str(path)}).policy


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("post  https://API.example.com:443/v1/Charges/ ", "POST api.example.com/v1/Charges"),
        ("POST example.com", "POST example.com/"),
        ("POST example.com/", "POST example.com/"),
        ("* *", "* *"),
        ("P* localhost:8080/pay/?", "P* localhost:8080/pay/?"),
        ("MCP Shop/charge", "mcp Shop/charge"),
        ("tool book flight", "tool book flight"),
    ],
)
def test_a_call_as_it_is_typed(tmp_path, written, meant):
    assert policy(tmp_path, f'[[effect]]\ncall = "{written}"').effects[0].call == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[effect]]\ncall = "example.com/pay"', "must be like"),
        ('[[effect]]\ncall = "tools pay"', "must be like"),
        ('[[effect]]\ncall = "POST /pay"', "must start with a host"),
        ('[[effect]]\ncall = "POST ann:SECRET@example.com/pay"', "no user or password"),
        ('[[effect]]\ncall = "POST example.com/pay?key=SECRET"', "no query"),
        ('[[effect]]\ncall = "tool pay"\nfield = "order"', "fields"),
        ('[[effect]]\nfields = "order"', "needs a call"),
        ('[effect]\ncall = "tool pay"', "two brackets"),
        ("[[atomic]]", "needs a namespace or key"),
        ('baggage_hosts = "https://billing.internal"', "names of hosts"),
    ],
)
def test_a_table_that_could_never_match_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as refused:
        policy(tmp_path, text)
    assert "SECRET" not in str(refused.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("orders/7", "orders/*"),
        ("user:42:cart:items", "user:*:cart:*"),
        ("cart#0a1b", "cart"),
        ("order17", "order*"),
        ('a*["\\]:x', 'a[*][[]"\\]:*'),
    ],
)
def test_the_pattern_offered_for_a_key_covers_it(tmp_path, key, pattern):
    assert key_pattern(key) == pattern
    pasted = "\n".join(policy_lines(UndeclaredKey("redis/*", pattern)))
    assert policy(tmp_path, pasted).is_atomic("redis/host:6379/0", key)


@pytest.mark.parametrize(
    "call",
    ["POST h:81/v2/ann@example.com/a_b/42", "POST [::1]:81/pay", 'tool say "[é]"\\', "PUT h/"],
)
def test_the_pattern_offered_for_a_call_matches_it(tmp_path, call):
    pasted = "\n".join(policy_lines(UndeclaredCall(call_pattern(call))))
    assert fnmatchcase(call, policy(tmp_path, pasted).effects[0].call)
    assert "ann" not in tomllib.loads(pasted)["effect"][0]["call"]
