from monitor.model.event import Event

def read_records(
    plan: tuple[object, ...], records: list[bytes | None], /
) -> list[Event] | None: ...
