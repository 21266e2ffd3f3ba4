"""What any release has stored must open in this one.

Never change a folder of golden/. A new schema gets a new folder: its canonical form, and a record.
"""

import io
from pathlib import Path

import avro.io
import avro.schema
import msgspec
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from msgspec.structs import replace

from monitor.codec import avro as records
from monitor.codec.validate import ALL_FIELDS
from tests.codec.samples import ALERT, ALERT_V1, ALERT_V2, DEAD_LETTER, EVENTS, EVENTS_V1, EVENTS_V2

SCHEMAS = Path(__file__).parents[2] / "schemas"
GOLDEN = Path(__file__).parent / "golden"
VERSIONS = sorted(folder.name for folder in GOLDEN.iterdir())
STORED = {"v1": (EVENTS_V1, ALERT_V1), "v2": (EVENTS_V2, ALERT_V2), "v3": (EVENTS, ALERT)}
NAMES = ["events", "alert", "dead_letter"]


def schema_at(folder, name):
    return avro.schema.parse((folder / f"{name}.avsc").read_text())


def read_with_apache(record, writer, reader):
    assert record[:10] == b"\xc3\x01" + writer.fingerprint("CRC-64-AVRO")
    body = io.BytesIO(record[10:])
    datum = avro.io.DatumReader(writer, reader).read(avro.io.BinaryDecoder(body))
    assert body.read() == b""
    return datum


def is_set(value):
    return value is not None and value is not False


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_records_open(version):
    folder, (events, alert) = GOLDEN / version, STORED[version]
    assert records.decode_events((folder / "events.bin").read_bytes()) == events
    assert records.decode_alert((folder / "alert.bin").read_bytes()) == alert
    assert records.decode_dead_letter((folder / "dead_letter.bin").read_bytes()) == DEAD_LETTER


@pytest.mark.parametrize("version", VERSIONS)
def test_apache_avro_reads_stored_records_with_todays_schemas(version):
    folder = GOLDEN / version
    events, alert, letter = (
        read_with_apache(
            (folder / f"{name}.bin").read_bytes(), schema_at(folder, name), schema_at(SCHEMAS, name)
        )
        for name in NAMES
    )
    for read, event in zip(events["events"], STORED[version][0], strict=True):
        known = {"namespace": events["namespace"], "op": event.op}
        assert known | {k: v for k, v in read.items() if is_set(v)} == msgspec.to_builtins(event)
    expected = STORED[version][1]
    if version == "v1":
        expected = replace(expected, retry="unknown")  # Avro gives the default, and derives nothing
    assert msgspec.convert(alert, type(ALERT)) == expected
    assert letter == msgspec.structs.asdict(DEAD_LETTER)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", NAMES)
def test_todays_schemas_are_compatible_with_stored_ones(version, name):
    result = ReaderWriterCompatibilityChecker().get_compatibility(
        reader=schema_at(SCHEMAS, name), writer=schema_at(GOLDEN / version, name)
    )
    assert result.compatibility is SchemaCompatibilityType.compatible, result.messages


@pytest.mark.parametrize(
    ("event_class", "rule", "action", "retry"),
    [
        ("byzantine_rollback", "contaminated_read", "reexecute", "safe"),
        ("byzantine_rollback", "residue_read", "reexecute", "after_repair"),
        ("byzantine_rollback", "incomplete_undo", "repair", "after_repair"),
        ("unverified_rollback", "evidence_gap", "investigate", "unknown"),
        ("hazard", "isolation_breach", "none", "safe"),
    ],
)
def test_a_version_1_alert_gets_its_retry_advice_when_read(event_class, rule, action, retry):
    old = replace(ALERT_V1, event_class=event_class, rule=rule, action=action, retry_safe=True)
    read = records.decode_alert(records.ALERT_V1.write(msgspec.to_builtins(old)))
    assert read == replace(old, retry=retry, retry_safe=retry == "safe")


def test_what_we_write_today_has_a_golden_sample():
    stored = {path.read_bytes() for path in GOLDEN.glob("*/*.bin")}
    assert records.encode_events(EVENTS) in stored
    assert records.encode_alert(ALERT) in stored
    assert records.encode_dead_letter(DEAD_LETTER) in stored


def test_the_schema_has_each_ops_fields():
    ops = records.EVENTS.document["fields"][1]["type"]["items"]
    found = {op["name"].lower(): {field["name"] for field in op["fields"]} for op in ops}
    assert found == {op: set(own) - {"namespace", "op"} for op, own in ALL_FIELDS.items()}
