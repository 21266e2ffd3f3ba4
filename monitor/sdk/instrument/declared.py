"""Which calls are effects: those that the policy names, and those that are well known to be."""

import re
from fnmatch import fnmatchcase, translate
from functools import cache, lru_cache

from monitor.model.policy import DeclaredCall
from monitor.sdk.instrument import process

# Each of these moves money or sends a message whenever it succeeds. A last part of "*" would take
# in updates and searches too, so there is none.
WELL_KNOWN = (
    "POST api.stripe.com/v1/charges",
    "POST api.stripe.com/v1/payment_intents",
    "POST api.stripe.com/v1/payment_intents/*/confirm",
    "POST api.stripe.com/v1/payouts",
    "POST api.stripe.com/v1/transfers",
    "POST api-m.paypal.com/v2/checkout/orders/*/capture",
    "POST api.twilio.com/2010-04-01/Accounts/*/Calls.json",
    "POST api.twilio.com/2010-04-01/Accounts/*/Messages.json",
    "POST api.sendgrid.com/v3/mail/send",
    "POST api.mailgun.net/v3/*/messages",
    "POST api.eu.mailgun.net/v3/*/messages",
    "POST api.postmarkapp.com/email",
    "POST api.resend.com/emails",
    "POST slack.com/api/chat.postMessage",
    "POST hooks.slack.com/services/*/*/*",
    "POST api.telegram.org/bot*/sendMessage",
)
REFUNDS = {
    "POST api.stripe.com/v1/refunds": (
        "POST api.stripe.com/v1/charges",
        "POST api.stripe.com/v1/payment_intents*",
    ),
    "POST api-m.paypal.com/v2/payments/captures/*/refund": (
        "POST api-m.paypal.com/v2/checkout/orders/*/capture",
    ),
}
# Without this argument, the call only prepares a payment.
NEEDS_TRUE = {"POST api.stripe.com/v1/payment_intents": "confirm"}
_PORT = re.compile(r"^([A-Z]+ [^/]+):\d+(?=/)")


@cache
def _patterns() -> list[tuple[re.Pattern[str], DeclaredCall]]:
    declared = [*process.settings().policy.effects, *map(DeclaredCall, WELL_KNOWN)]
    declared += (DeclaredCall(call, compensates=paid) for call, paid in REFUNDS.items())
    return [(re.compile(translate(each.call)), each) for each in declared]


@lru_cache(1024)
def declaration_of(call: str) -> DeclaredCall | None:
    forms = _forms(call)
    return next((each for pattern, each in _patterns() if any(map(pattern.match, forms))), None)


def takes_back(declaration: DeclaredCall, call: str) -> bool:
    return any(fnmatchcase(form, paid) for paid in declaration.compensates for form in _forms(call))


def _forms(call: str) -> set[str]:
    """A pattern with no port covers every port."""
    return {call, _PORT.sub(r"\1", call)}


@lru_cache(1024)
def can_be_taken_back(call: str) -> bool:
    return any(takes_back(each, call) for _, each in _patterns())
