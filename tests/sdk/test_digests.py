import dataclasses
import stat
import threading
from collections import OrderedDict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum

import pytest

from monitor import ABSENT, RollbackContaminationError, Watch
from monitor.errors import UserError
from monitor.settings import Settings
from tests.sdk.support import KEY, Taped, run_python


@dataclasses.dataclass
class Point:
    x: object


class Colour(StrEnum):
    RED = "red"


SHARED = ["x"]
EQUAL = [
    ({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}),
    ({1: "a", "1": "b", None: 0}, {None: 0, "1": "b", 1: "a"}),
    ({"a": 1, "red": 2}, OrderedDict([(Colour.RED, 2), ("a", 1)])),
    ({8, 16, 0}, frozenset([0, 16, 8])),
    ({frozenset({1}), frozenset({2}), "x"}, {"x", frozenset({2}), frozenset({1})}),
    ([1.0, 2.5, -0.0], (1, 2.5, 0)),
    ([0.5, 1.5], [Decimal("0.50"), 1.5]),
    (Decimal("1.10"), Decimal("1.1")),
    ([SHARED, SHARED], [["x"], ["x"]]),
    (Point({"a": 1, "b": 2}), Point({"b": 2, "a": 1})),
    (b"x", bytearray(b"x")),
    (
        datetime(2030, 1, 1, 12, tzinfo=UTC),
        datetime(2030, 1, 1, 13, tzinfo=timezone(timedelta(hours=1))),
    ),
]
DISTINCT = [
    None, "", b"", [], {}, set(), 0, False, "0", 0.5, [0], [[0]], {0}, {0: 0}, {"0": 0}, ["a", "b"],
    ["b", "a"], ["ab"], ("map", [], []), 2**80, 2**80 + 1, "\udc80", float("nan"), float("inf"),
    Point(1), Point(2), Decimal("0.1"), 0.1, ABSENT,
]  # fmt: skip


@pytest.mark.parametrize(("one", "other"), EQUAL)
def test_equal_values_have_one_digest(watch, one, other):
    assert watch.digest(one) == watch.digest(other) is not None


def test_different_values_have_different_digests(watch):
    digests = {watch.digest(value) for value in DISTINCT}
    assert None not in digests
    assert len(digests) == len(DISTINCT)


def test_a_value_that_cannot_be_read_has_no_digest(watch):
    cycle = []
    cycle.append(cycle)
    assert [watch.digest(each) for each in (threading.Lock(), cycle, lambda: 1)] == [None] * 3


def test_digests_do_not_change_between_releases_or_pythons(watch):
    assert (
        watch.digest({"a": [1, 2.5, "é", None, True, b"x", {3}]})
        == "3a73369db2f4bf9a04494500568eb404"
    )


def test_the_processes_of_a_host_agree_and_other_hosts_cannot_guess(tmp_path):
    def digest_on(host, seed):
        code = "from monitor import Watch; print(Watch().digest({'a', 'b', 'c', 'd'}))"
        return run_python(
            code, env={"XDG_STATE_HOME": str(tmp_path / host), "PYTHONHASHSEED": seed}
        )

    assert digest_on("one", "1") == digest_on("one", "2") != digest_on("two", "1")
    assert stat.S_IMODE((tmp_path / "one/rollwatch/digest.key").stat().st_mode) == 0o600


def test_the_fleets_key_comes_from_the_environment(watch, monkeypatch):
    monkeypatch.setenv("ROLLWATCH_DIGEST_KEY", KEY)
    assert Watch().digest(1) == watch.digest(1) != Watch(digest_key=KEY * 2).digest(1)


def test_a_fleet_of_hosts_must_be_given_a_key():
    # Refused before any connection is tried.
    with pytest.raises(UserError, match="ROLLWATCH_DIGEST_KEY"):
        Watch(settings=Settings(kafka="127.0.0.1:9092,kafka.invalid:9092"))
    with pytest.raises(UserError, match="at least 16"):
        Watch(digest_key="short")


def test_with_nowhere_to_keep_a_key_the_guard_still_works(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert Watch().digest(1) != Watch().digest(1)
    with pytest.raises(UserError, match="ROLLWATCH_DIGEST_KEY"):
        Watch(settings=Settings(kafka="localhost:9092"))


def test_hashed_keys_hide_the_name_and_still_match_a_scan():
    watch = Taped(hash_keys=True)
    store, run = watch.namespace("n"), watch.run()
    with run.branch("writer"):
        store.write("users/alice/mail", 1)
    with run.branch("elsewhere") as elsewhere:
        store.scan("users/bob/")
    with run.branch("reader") as reader:
        store.scan("users/")
        with pytest.raises(ValueError, match="end in"):
            store.scan("users/al")
    elsewhere.commit()
    with watch.refuses(RollbackContaminationError, "contaminated_read") as caught:
        reader.commit()
    assert caught.value.alert.keys == [watch.key("users/alice/mail")]
    assert "alice" not in repr(watch.events) + str(caught.value)
