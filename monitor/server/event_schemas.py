"""The JSON Schema of an event, made from the validator's own tables of fields and limits."""

from typing import Any

from monitor.codec.validate import (
    ALL_FIELDS,
    FLAG_FIELDS,
    INTEGER_FIELDS,
    MAX_LABELS,
    STATUSES,
    TEXT_LIMITS,
)

Schema = dict[str, Any]

_MEANINGS = {
    "namespace": "One piece of shared state, with one history.",
    "op": "What happened.",
    "run": "The fan-out, task or chat. An outsider has neither a run nor a branch.",
    "branch": "The unit of work that will commit or be rolled back.",
    "seq": "Grows with real order in the namespace. With it, sending an event twice is harmless.",
    "source": "The process that reports. Unless exact is set, seq is microseconds on its clock.",
    "exact": "A store gave seq, so it is no clock. An event with no source is exact too.",
    "acked": "The source's clock, in microseconds, when its previous presence was acknowledged.",
    "run_id": "Tells apart runs that share a name.",
    "partial": "The undo took out only its own part of the value, or the write kept the rest.",
    "since": "The seq at which an act on a database's row began.",
    "unordered": "Nothing proves its place among its key's events. Set in alerts' evidence.",
    "gap": "Why the reporter may have missed some of what the branch did.",
    "status": "How far an effect has got. On presence: whether the process still reports here.",
    "idempotency_key": "The receiver does the effect once for each such key.",
    "discovered": "An integration inferred this; the application did not declare it.",
    "ts": "Wall time, for people: RFC 3339 or epoch seconds.",
    "labels": "Passed on to alerts.",
    "parent": "The branch that this one is nested in.",
    "retry_of": "The branch that this one runs again.",
    "generation": "The namespace's counter.",
    "key": "The key concerned.",
    "prefix": "Every key that starts with this text.",
    "digest": "An opaque hash of the value. Empty means absent.",
    "before": "The digest that the write or undo replaced.",
    "journal_key": "The key that the undo record was filed under.",
    "position": "The slot taken in a shared log or counter.",
    "expected": "The digest that the replay should end in.",
    "count": "How many events the branch sent to this namespace before this one.",
    "snapshot": "Reads the branch's checkpoint and its own writes.",
    "inspect": "A judge or an audit looks on purpose, and depends on nothing.",
    "irreversible": "The effect cannot be undone. On a commit: the branch had one anywhere.",
}
_REQUIRED = {"write": ["key"], "advance": ["key", "position"], "replay": ["expected"]}
_OUTSIDER_OPS = ("read", "write", "advance")


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def event_schemas() -> Schema:
    """`Event`, and one schema for each op."""
    schemas = {op.title(): _event(op) for op in ALL_FIELDS}
    schemas["Event"] = {
        "oneOf": [reference(op.title()) for op in ALL_FIELDS],
        "discriminator": {
            "propertyName": "op",
            "mapping": {op: reference(op.title())["$ref"] for op in ALL_FIELDS},
        },
    }
    return schemas


def _field(name: str, op: str) -> Schema:
    schema: Schema
    if name in TEXT_LIMITS:
        schema = {"type": "string", "maxLength": TEXT_LIMITS[name]}
        schema |= {"minLength": 1} if name in ("namespace", "run", "branch") else {}
        schema |= {"enum": list(STATUSES[op])} if name == "status" else {}
    elif name in INTEGER_FIELDS:
        schema = {"type": "integer", "format": "int64"}
        schema |= {"minimum": 0} if name == "count" else {}
    elif name in FLAG_FIELDS:
        schema = {"type": "boolean"}
    elif name == "labels":
        values = {"type": "string"}
        schema = {"type": "object", "additionalProperties": values, "maxProperties": MAX_LABELS}
    elif name == "ts":
        schema = {"type": ["string", "number"], "format": "date-time"}
    else:
        schema = {"type": "string", "const": op}
    return schema | {"description": _MEANINGS[name]}


def _event(op: str) -> Schema:
    required = ["namespace", "op", *_REQUIRED.get(op, ())]
    properties = {name: _field(name, op) for name in ALL_FIELDS[op]}
    schema: Schema = {"type": "object", "required": required, "properties": properties}
    if op in _OUTSIDER_OPS:
        schema["dependentRequired"] = {"run": ["branch"], "branch": ["run"]}
    elif op == "presence":
        required += ["source", "status"]
    else:
        required += ["run", "branch"]
    if op in ("read", "undo"):
        schema["oneOf"] = [{"required": ["key"]}, {"required": ["prefix"]}]
    if op == "undo":
        with_prefix = {"properties": {"digest": {"const": ""}}, "not": {"required": ["before"]}}
        schema["dependentSchemas"] = {"prefix": with_prefix}
    if op == "write":
        effect = {"required": ["irreversible"], "properties": {"irreversible": {"const": True}}}
        schema["dependentSchemas"] = dict.fromkeys(("status", "idempotency_key"), effect)
    if op == "restore":
        schema["not"] = {"required": ["key", "prefix"]}
    return schema
