"""psycopg 3, sync and async. Both run the same generators, so most hooks serve the two.

Its public hooks give notices, but neither statements nor the end of a transaction.
"""

from collections.abc import Callable, Generator
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from psycopg import AsyncConnection, Connection, Error, adapt, pq, sql
from psycopg._connection_base import BaseConnection
from psycopg._cursor_base import BaseCursor
from psycopg._pipeline import BasePipeline  # type: ignore[attr-defined]

from monitor.sdk.integrations.base import shielded
from monitor.sdk.integrations.postgres import SQLSTATE
from monitor.sdk.integrations.postgres.tracebacks import hide_our_frames

if TYPE_CHECKING:
    from monitor.sdk.integrations.postgres.reads import Rows
    from monitor.sdk.integrations.postgres.session import Outcome, Sent

Steps = Generator[Any, Any, Any]

_IDLE, _ACTIVE, _IN_BLOCK, _FAILED, _ = map(int, pq.TransactionStatus)
_SQLSTATE, _MESSAGE = int(pq.DiagnosticField.SQLSTATE), int(pq.DiagnosticField.MESSAGE_PRIMARY)
# The operations that may begin a transaction. Others, such as waiting for NOTIFY, are left alone.
_OPENERS = {"_execute_gen", "_enter_gen", "_start_copy_gen", "_stream_send_gen", "_declare_gen"}


class _Follower:
    """It holds no reference to its connection, which must be freed as soon as it is dropped."""

    def __init__(self, connection: Any) -> None:
        from monitor.sdk.integrations.postgres.session import Session

        pgconn = connection.pgconn
        self.session = Session((pgconn.host, pgconn.port, pgconn.user), connection.info.dbname)
        self.converted: tuple[int, Any, object] | None = None  # the next statement, by its id
        self.sent: Sent | None = None
        self.comment = b""
        self.is_commenting = False
        self.failure: Outcome | None = None
        self.encoding = "utf-8"
        self._loader: Any = None
        self._ours = SQLSTATE.encode()
        pgconn.notice_handler = partial(self._hear, pgconn.notice_handler)

    def _hear(self, pass_on: Callable[[Any], None] | None, notice: Any) -> None:
        """The application's own handlers never see our notices."""
        if notice.error_field(_SQLSTATE) == self._ours:
            self.session.hear(notice.error_field(_MESSAGE).decode(self.encoding, "replace"))
        elif pass_on is not None:
            pass_on(notice)

    def rows(self, results: list[Any], most: int) -> "Rows | None":
        """Decoded afresh, with no regard to the application's row factory or connection."""
        if len(results) != 1 or results[0].ntuples > most or self.encoding != "utf-8":
            return None
        self._loader = loader = self._loader or adapt.Transformer()
        try:
            loader.set_pgresult(results[0])
            return loader.load_rows(0, results[0].ntuples, tuple)
        except Error:  # such as an infinite date
            return None
        finally:
            loader.set_pgresult(None, set_loaders=False)


@shielded
def _adopt(connection: Any) -> _Follower | None:
    if connection.closed:
        return None
    connection._rollwatch = follower = _Follower(connection)
    return follower


def _described_first(connection: Any, follower: _Follower, operation: Steps) -> Steps:
    from monitor.sdk.integrations.postgres.catalog import DESCRIBE

    pipeline, connection._pipeline = connection._pipeline, None  # it is not yet entered
    follower.encoding = connection.pgconn._encoding
    follower.session.describing()
    try:
        yield from _exec_command(connection, DESCRIBE)
    except Error:
        if connection.closed:  # the application's statement would have met the same error
            raise
        follower.session.described(False)
    else:
        follower.session.described(True)
    finally:
        connection._pipeline = pipeline
    return (yield from operation)


@shielded
def _prepared_for(connection: Any, operation: Any) -> Steps | None:
    follower = connection._rollwatch or _adopt(connection)
    if follower is None or not follower.session.is_due:
        return None
    pgconn = connection.pgconn
    is_free = pgconn.transaction_status == _IDLE and not pgconn.pipeline_status
    if is_free and getattr(operation, "__name__", "") in _OPENERS:
        return _described_first(connection, follower, operation)
    return None


@shielded
def _waited(connection: Any, error: BaseException | None, is_synced: bool = False) -> None:
    follower = connection._rollwatch
    if follower is None or not follower.session.is_busy:
        return
    status = connection.pgconn.transaction_status
    if error is not None and follower.failure is None:
        follower.failure = _outcome(error, status, connection._pipeline is not None)
    # A pipeline's statements can be undone by a later one, until it is synced.
    is_waiting = status == _ACTIVE or (connection._pipeline is not None and not is_synced)
    if not is_waiting or connection.closed:
        outcome, follower.failure = follower.failure or "done", None
        follower.session.settle(outcome, status in (_IN_BLOCK, _FAILED))


def _outcome(error: BaseException, status: int, in_pipeline: bool) -> "Outcome | None":
    sqlstate = error.diag.sqlstate if isinstance(error, Error) else None
    if status not in (_IDLE, _ACTIVE, _IN_BLOCK, _FAILED):
        return "unknown"
    if sqlstate is not None or status == _FAILED:
        return "conflict" if sqlstate in ("23505", "23P01") else "failed"
    # An error on this side leaves the earlier statements of a pipeline to go on.
    return None if in_pipeline and isinstance(error, Exception) else "unknown"


@shielded
def _comment(cursor: Any, query: Any) -> bytes:
    """Tells the session of a statement once, though `executemany` sends it many times."""
    follower: _Follower | None = cursor._conn._rollwatch
    if follower is None or follower.is_commenting:
        return b""
    if follower.converted is not None and follower.converted[0] == id(query):
        _, text, parameters = follower.converted
        follower.converted, follower.encoding = None, cursor._pgconn._encoding
        if type(text) is not str and isinstance(text, sql.Composable):  # an ABC is slow to test
            text = text.as_string(cursor)
        elif not isinstance(text, str):
            text, parameters = query.query.decode(follower.encoding, "replace"), None
        percents = parameters is not None
        if cursor._execmany_returning is not None:
            parameters = None
        follower.sent = sent = follower.session.send(text, parameters, percents)
        follower.comment = sent.statement.comment.encode() if sent else b""
    return follower.comment


_exec_command = BaseConnection._exec_command


def attach(module: ModuleType) -> None:
    BaseConnection._rollwatch = None  # type: ignore[attr-defined]
    _hook_waits()
    _hook_statements()


def _hook_waits() -> None:
    wait, wait_async = Connection.wait, AsyncConnection.wait

    @wraps(wait)
    def waiting(self: Any, gen: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = wait(self, _prepared_for(self, gen) or gen, *args, **kwargs)
        except BaseException as error:
            _waited(self, error)
            hide_our_frames(error)
            raise
        _waited(self, None)
        return result

    @wraps(wait_async)
    async def waiting_async(self: Any, gen: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = await wait_async(self, _prepared_for(self, gen) or gen, *args, **kwargs)
        except BaseException as error:
            _waited(self, error)
            hide_our_frames(error)
            raise
        _waited(self, None)
        return result

    def syncing(original: Callable[[Any], Steps]) -> Callable[[Any], Steps]:
        @wraps(original)
        def sync(self: Any) -> Steps:
            try:
                yield from original(self)
            except Error as error:
                _waited(self._conn, error, is_synced=True)
                raise
            _waited(self._conn, None, is_synced=True)

        return sync

    Connection.wait = waiting  # type: ignore[method-assign]
    AsyncConnection.wait = waiting_async  # type: ignore[method-assign]
    for name in ("_sync_gen", "_exit_gen"):
        setattr(BasePipeline, name, syncing(getattr(BasePipeline, name)))


def _hook_statements() -> None:
    convert, run, send = (
        getattr(BaseCursor, name)
        for name in ("_convert_query", "_maybe_prepare_gen", "_execute_send")
    )

    @wraps(convert)
    def converting(self: Any, query: Any, params: Any = None) -> Any:
        converted = convert(self, query, params)
        if (follower := self._conn._rollwatch) is not None:
            follower.converted = id(converted), query, params
        return converted

    # The comment is taken off again, since Django and others show the cursor's last query.
    @wraps(run)
    def running(self: Any, query: Any, **options: Any) -> Steps:
        comment, follower = _comment(self, query), self._conn._rollwatch
        if not comment or follower is None:
            return (yield from run(self, query, **options))
        text, query.query, follower.is_commenting = query.query, query.query + comment, True
        try:
            yield from run(self, query, **options)
        finally:
            query.query, follower.is_commenting = text, False
        sent, follower.sent = follower.sent, None
        if sent is not None and self._conn._pipeline is None and self._execmany_returning is None:
            sent.rows = partial(follower.rows, self._results)
        return None

    @wraps(send)
    def sending(self: Any, query: Any, **options: Any) -> None:
        text = query.query
        query.query = text + (_comment(self, query) or b"")
        try:
            send(self, query, **options)
        finally:
            query.query = text

    @wraps(_exec_command)
    def commanding(self: Any, command: Any, *args: Any, **kwargs: Any) -> Steps:
        return _exec_command(self, _commented_command(self, command) or command, *args, **kwargs)

    BaseCursor._convert_query = converting  # type: ignore[method-assign]
    BaseCursor._maybe_prepare_gen = running  # type: ignore[method-assign, assignment]
    BaseCursor._execute_send = sending  # type: ignore[method-assign]
    BaseConnection._exec_command = commanding  # type: ignore[method-assign]


@shielded
def _commented_command(connection: Any, command: Any) -> str | None:
    """psycopg's own BEGIN, COMMIT and savepoints. Deferred triggers may write at a COMMIT."""
    if isinstance(command, sql.Composable):
        command = command.as_string(connection)
    text = command if isinstance(command, str) else command.decode(connection.pgconn._encoding)
    follower = connection._rollwatch
    if follower is None or text.startswith(("DEALLOCATE", "FETCH", "MOVE", "CLOSE")):
        return None
    sent = follower.session.send(text)
    runs_deferred = text == "COMMIT" or text.startswith("PREPARE TRANSACTION")
    return text + sent.statement.comment if sent and runs_deferred else None
