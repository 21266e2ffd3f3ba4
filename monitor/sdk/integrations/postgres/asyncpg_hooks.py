"""asyncpg. Every statement passes through its protocol, whichever method or pool sent it."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asyncpg import Connection, PostgresError
from asyncpg.protocol import Protocol

from monitor.sdk.integrations.base import shielded
from monitor.sdk.integrations.postgres import SQLSTATE
from monitor.sdk.integrations.postgres.tracebacks import hide_our_frames

if TYPE_CHECKING:
    from monitor.sdk.integrations.postgres.session import Outcome, Session

Method = Callable[..., Awaitable[Any]]

_UNCOMMENTED = "it ran a statement that was prepared before the triggers were installed"
_query: Method = Protocol.query


@shielded
def _adopt(connection: Any) -> None:
    from monitor.sdk.integrations.postgres.session import Session

    given = connection._params
    connection._protocol._rollwatch = Session((connection._addr, given.user), given.database)


def _session(protocol: Any) -> "Session | None":
    """None for a call that will be refused, since another is under way."""
    session: Session | None = getattr(protocol, "_rollwatch", None)
    return None if session is None or session.is_busy else session


async def _describe(protocol: Any, session: "Session", timeout: object) -> None:
    from monitor.sdk.integrations.postgres.catalog import DESCRIBE

    if protocol.is_in_transaction():
        return
    session.describing()
    try:
        await _query(protocol, DESCRIBE, timeout)
    except PostgresError:
        if not protocol.is_connected():  # the application's statement would have met the same
            raise
        session.described(False)
    else:
        session.described(True)


def _failed(protocol: Any, session: "Session", error: BaseException) -> None:
    if (outcome := _outcome(protocol, error)) is None:
        session.unsend()
    else:
        session.settle(outcome, protocol.is_connected() and protocol.is_in_transaction())


def _outcome(protocol: Any, error: BaseException) -> "Outcome | None":
    """None if nothing was sent, as for an argument that cannot be encoded."""
    if protocol._is_cancelling() or not protocol.is_connected():
        return "unknown"
    if isinstance(error, PostgresError) and error.severity is not None:
        return "conflict" if error.sqlstate in ("23505", "23P01") else "failed"
    return None


def _sending_text(original: Method) -> Method:
    @wraps(original)
    async def call(self: Any, text: str, *args: Any, **kwargs: Any) -> Any:
        session, sent = _session(self), None
        try:
            if session is not None and session.is_due:
                await _describe(self, session, kwargs.get("timeout", args[-1] if args else None))
            if session is not None and isinstance(text, str) and (sent := session.send(text)):
                text += sent.statement.comment
            result = await original(self, text, *args, **kwargs)
        except BaseException as error:
            if session and sent:
                _failed(self, session, error)
            hide_our_frames(error)
            raise
        if session and sent:
            session.settle("done", self.is_in_transaction())
        return result

    return call


def _preparing(original: Method) -> Method:
    @wraps(original)
    async def call(self: Any, name: str, text: str, timeout: object, **kwargs: Any) -> Any:
        session, comment = _session(self), None
        try:
            if session is not None and session.is_due and kwargs.get("state") is None:
                await _describe(self, session, timeout)
            if (
                session is not None
                and isinstance(text, str)
                and (comment := session.comment_for(text))
            ):
                text = text if text.endswith(comment) else text + comment
                session.send("SELECT")  # it does nothing, but its failure aborts the transaction
            state = await original(self, name, text, timeout, **kwargs)
        except BaseException as error:
            if session and comment:
                _failed(self, session, error)
            hide_our_frames(error)
            raise
        if session and comment:
            session.unsend()
            self._rollwatch_has_prepared = True
        return state

    return call


def _executing(original: Method, has_arguments: bool, has_rows: bool) -> Method:
    @wraps(original)
    async def call(self: Any, state: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        session, sent = _session(self), None
        # A query now would destroy an unnamed statement, or let a pooler change the server.
        may_interpose = not self.__dict__.pop("_rollwatch_has_prepared", False)
        try:
            if session is not None:
                if may_interpose and session.is_due and state.name:
                    timeout = kwargs.get("timeout", rest[-1] if rest else None)
                    await _describe(self, session, timeout)
                sent = session.send(state.query, args if has_arguments else None)
            result = await original(self, state, args, *rest, **kwargs)
        except BaseException as error:
            if session and sent:
                _failed(self, session, error)
            hide_our_frames(error)
            raise
        if session and sent:
            if sent.statement.may_write and not state.query.endswith(sent.statement.comment):
                session.doubt(sent, _UNCOMMENTED)
            is_cursor = rest[0] if rest else kwargs.get("portal_name")
            if has_rows and sent.statement.width and not is_cursor:
                sent.rows = partial(_rows, result)
            session.settle("done", self.is_in_transaction())
        return result

    return call


def _rows(result: Any, most: int) -> Any:
    rows = result[0] if isinstance(result, tuple) else result  # the others are its status
    return rows if rows is not None and len(rows) <= most else None


def attach(module: ModuleType) -> None:
    made, pass_on = Connection.__init__, Connection._process_log_message

    @wraps(made)
    def making(self: Any, *args: Any, **kwargs: Any) -> None:
        made(self, *args, **kwargs)
        _adopt(self)

    @wraps(pass_on)
    def hearing(self: Any, fields: dict[str, str], last_query: str) -> None:
        session = getattr(self._protocol, "_rollwatch", None)
        if session is None or fields.get("C") != SQLSTATE:
            pass_on(self, fields, last_query)
        elif not self._protocol._is_cancelling():  # that statement has been given up
            session.hear(fields["M"])

    Connection.__init__, Connection._process_log_message = making, hearing
    for name in ("query", "copy_in", "copy_out"):
        setattr(Protocol, name, _sending_text(getattr(Protocol, name)))
    Protocol.prepare = _preparing(Protocol.prepare)
    Protocol.bind_execute = _executing(Protocol.bind_execute, True, True)
    Protocol.bind_execute_many = _executing(Protocol.bind_execute_many, False, False)
    Protocol.bind = _executing(Protocol.bind, True, False)
    Protocol.execute = _executing(Protocol.execute, False, False)
