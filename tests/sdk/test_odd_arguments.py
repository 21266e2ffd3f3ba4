"""Arguments that Python takes for their plain types, and that msgspec or mypyc would not."""

import pytest

from monitor import Watch


class Name(str):
    pass


@pytest.mark.parametrize(("name", "memory"), [(Name("seats"), 2**26), ("seats", 1e8)])
def test_a_leftover_is_found_all_the_same(name, memory):
    watch = Watch(stream=False, memory=memory, on_alert=lambda alert: None)
    seats = watch.mapping(name, {})
    with watch.run() as run, run.branch() as booking:
        seats["12A"] = "held"
        booking.abort()
    watch.close()
    assert [(each.rule, each.namespace) for each in watch.alerts] == [("incomplete_undo", "seats")]
