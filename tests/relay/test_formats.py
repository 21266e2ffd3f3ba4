import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from msgspec.structs import asdict
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from monitor.engine.verdicts.catalog import RULES
from monitor.present.formats import FORMATTERS
from monitor.present.formats.cef import cef_line
from monitor.present.formats.common import FindingChange, fit, json_line
from monitor.present.formats.ecs import document
from monitor.present.formats.ocsf import finding, finding_within
from tests.relay.alerts import FORGERY, alert_of, hard_alerts, make_alert, make_change, parse_cef

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture(scope="module")
def ocsf_schema():
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    return Draft202012Validator(schema.get_class_schema("detection_finding", profiles=[]))


@pytest.mark.parametrize("name", FORMATTERS)
def test_every_format_is_one_line_with_the_five_names(name):
    for alert in [*map(make_alert, RULES), *hard_alerts()]:
        line = FORMATTERS[name](alert)
        assert line.isprintable()
        for value in (alert.event_class, alert.rule, alert.action, alert.id, alert.incident):
            assert value in line


def test_ocsf_validates_against_the_published_schema(ocsf_schema):
    nobody = make_alert("evidence_gap", culprit=None, victim=None, keys=[], evidence=[], labels={})
    for alert in [*map(make_alert, RULES), nobody, *hard_alerts()]:
        ocsf_schema.validate(json.loads(FORMATTERS["ocsf"](alert)))
    assert not ocsf_schema.is_valid(finding(nobody) | {"rule": "not an OCSF attribute"})


def test_ocsf_is_right_where_the_schema_does_not_look():
    result = finding(make_alert(detected_at=1767225600.25))
    assert result["time"] == 1767225600250
    assert result["type_uid"] == result["class_uid"] * 100 + result["activity_id"]
    assert (result["severity_id"], result["is_alert"]) == (5, True)
    assert finding(make_alert("isolation_breach"))["is_alert"] is False


def test_a_finding_that_was_cut_to_fit_is_valid_and_says_so(ocsf_schema):
    for alert in hard_alerts()[2:]:
        result = finding_within(alert, 8000)
        ocsf_schema.validate(result)
        assert len(json_line(result)) <= 8000
        assert result["metadata"]["is_truncated"]
        assert result["unmapped"]["key_count"] == 20
    assert finding_within(small := make_alert(), 8000) == finding(small)


@pytest.mark.parametrize(
    ("state", "activity", "status"), [("open", 2, 1), ("acknowledged", 2, 2), ("resolved", 3, 4)]
)
def test_a_change_of_state_in_every_format(state, activity, status, ocsf_schema):
    alerts = [make_alert(incident="i") for _ in range(300)]
    words = {"by": "😀" * 100, "note": (FORGERY + "😀" * 2000)[:2000]}
    change = make_change(state, *alerts, **words, accepted=[("😀" * 256, "😀" * 1024)] * 99)
    about = {"event_class": "byzantine_rollback", "rule": "residue_read", "severity": "critical"}
    one = FindingChange(**asdict(change), alert_id=alerts[0].id, **about)
    for result in (finding(one), cut := finding_within(one, 8000)):
        assert result["finding_info"]["uid"] == finding(alerts[0])["finding_info"]["uid"]
        ocsf_schema.validate(result)
        assert (result["type_uid"], result["status_id"]) == (200400 + activity, status)
        assert (result["metadata"]["correlation_uid"], result["is_alert"]) == ("i", False)
    assert len(json_line(cut)) <= 8000
    ecs = json.loads(FORMATTERS["ecs"](change))
    assert (ecs["event"]["kind"], ecs["rollwatch"]["state"]) == ("event", state)
    line = cef_line(change, 1500)
    assert len(line.encode()) <= 1500
    assert (parse_cef(line)[1]["act"], parse_cef(line)[1]["incident"]) == (state, "i")


def test_ecs_has_the_required_fields_and_no_name_that_a_user_chose():
    def names(value):
        if isinstance(value, dict):
            return {*value, *names(list(value.values()))}
        return set().union(*map(names, value)) if isinstance(value, list) else set()

    result = document(make_alert(detected_at=1767225600.25))
    assert result["@timestamp"] == "2026-01-01T00:00:00.250Z"
    assert result["ecs"]["version"]
    assert (result["event"]["kind"], result["event"]["action"]) == ("alert", "byzantine_rollback")
    assert result["rollwatch"]["labels"] == ["team=search"]
    assert names(document(alert_of("mine"))) == names(result)


def test_cef_reads_back():
    alert = make_alert("orphaned_effect", namespace="a=b \\ c|d\ne")
    header, fields = parse_cef(cef_line(alert))
    assert (header[0], header[4], header[6]) == ("CEF:0", "orphaned_effect", "10")
    assert fields["namespace"] == alert.namespace
    assert (fields["externalId"], fields["incident"]) == (alert.id, alert.incident)
    assert (fields["act"], fields["retry_safe"]) == ("invalidate_subtree", "0")
    assert (fields["msg"], json.loads(fields["keys"])) == (alert.summary, ["plan"])


@seeded
@given(st.text(FORGERY, min_size=1), st.booleans(), st.sampled_from([1500, 7700]))
def test_no_name_forges_a_cef_field_or_outgrows_the_record(text, largest, max_bytes):
    alert = alert_of(text, largest)
    line = cef_line(alert, max_bytes)
    _, fields = parse_cef(line)
    assert len(line.encode()) <= max_bytes
    assert fields.keys() == parse_cef(cef_line(make_alert()))[1].keys()
    assert (fields["act"], fields["incident"]) == (alert.action, alert.incident)


def test_a_cut_keeps_all_that_fits_and_no_half_escape():
    def escape(text):
        return text.replace("&", "&amp;")

    assert fit("a&b", 7, escape) == "a&amp;b"
    assert fit("a&&&", 10, escape) == "a&amp;…"
    assert fit("😀😀😀", 11) == "😀😀…"
    assert fit("abcd", 2) == ""
