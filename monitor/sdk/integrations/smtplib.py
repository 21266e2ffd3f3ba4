"""Sent mail is always an effect. It is sent by the DATA command, and by nothing before that.

smtplib has no hooks, so its public methods are observed. Its audit event does not give the reply.
"""

from typing import Any
from weakref import WeakKeyDictionary

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around, start_call

_ACCEPTED = (250, 251)


def attach(smtplib: Any) -> None:
    envelopes: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()  # the recipients

    @around(smtplib.SMTP, "mail")
    def mail(client: object, *_: object, **__: object) -> Observation:
        envelopes[client] = []
        yield

    @around(smtplib.SMTP, "rcpt")
    def rcpt(client: object, recip: str, *_: object, **__: object) -> Observation:
        code, _reply = yield
        if code in _ACCEPTED:
            envelopes.setdefault(client, []).append(smtplib.quoteaddr(recip))

    @around(smtplib.SMTP, "data")
    def data(client: Any, msg: str | bytes) -> Observation:
        recipients = sorted(envelopes.pop(client, ()))
        target = f"smtp {client._host.lower() or 'server'}"
        call = start_call(target, lambda: _letter(recipients, msg), is_declared=True)
        try:
            code, _reply = yield
        except smtplib.SMTPDataError:
            call.failed()
        except BaseException:
            call.unanswered()
        else:
            (call.done if code in _ACCEPTED else call.failed)()


def _letter(recipients: list[str], text: str | bytes) -> dict[str, object]:
    """The fields of a mail, without the date, the id and the boundaries, which a retry changes."""
    from email import message_from_bytes

    message = message_from_bytes(text if isinstance(text, bytes) else text.encode())
    return {
        "to": recipients,
        "from": str(message["from"]),
        "subject": str(message["subject"]),
        "body": [part.get_payload(decode=True) for part in message.walk()],
    }


INTEGRATION = Integration(
    "smtplib",
    versions=None,
    tells="Each mail",
    on_import={"smtplib": attach},
)
