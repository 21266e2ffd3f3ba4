"""What the demo's agents do. Each job runs for real, with a correct rollback or a faulty one.

A job then looks at the shop's state, not at the monitor, and returns the harm that it finds.
"""

from functools import partial
from itertools import count

from monitor import ABSENT, Branch, Run, Watch

_PRICE = 100
_CHARGE = 40
_DRAFT = "draft"


class Shop:
    """A repository, a price list, a retrieval cache, mail and payments, shared by every run."""

    def __init__(self, watch: Watch, tag: str) -> None:
        self._files = {"cart.py": "v0", "checkout.py": "v0"}
        self._chunks: dict[str, str] = {}
        self._documents: list[str] = []
        self._sent: list[str] = []
        self._orders = count(7)
        self._prices = watch.mapping(f"demo-{tag}/prices", {"widget": _PRICE})
        self._repo = watch.namespace(f"demo-{tag}/repo", read_back=self._files.__getitem__)
        self._cache = watch.namespace(f"demo-{tag}/cache", read_back=self._chunk)
        self._mail = partial(watch.effect, namespace=f"demo-{tag}/mail")
        self._payment = partial(watch.effect, namespace=f"demo-{tag}/payments")

    def edit_code(self, run: Run, faulty: bool) -> str | None:
        """The fault: the loser is pruned by restoring a snapshot of the whole repository."""
        refactor, fix = run.branch("refactor"), run.branch("fix-bug")
        with refactor:
            snapshot = dict(self._files)
            self._repo.fork()
            self._save("cart.py", f"refactored in {run.name}")
        with fix:
            self._save("checkout.py", fixed := f"fixed in {run.name}")
        fix.commit()
        if faulty:
            with refactor:
                self._files.update(snapshot)
                self._repo.restore()
            refactor.abort()
        else:
            refactor.rollback()
        if self._files["checkout.py"] != fixed:
            return "The committed bug fix is gone from checkout.py."
        return None

    def _save(self, path: str, text: str) -> None:
        before, self._files[path] = self._files[path], text
        undo = partial(self._files.__setitem__, path, before)
        self._repo.write(path, text, before=before, undo=undo)

    def quote(self, run: Run, faulty: bool) -> str | None:
        """The fault: the winner is kept, although it read the price that the loser was trying."""
        totals = []

        def add_up(branch: Branch) -> None:
            with branch:
                totals.append(3 * self._prices["widget"])

        discount, quote = run.branch("try-discount"), run.branch("send-quote")
        with discount:
            self._prices["widget"] = 1
        add_up(quote)
        if faulty:
            discount.rollback()
            quote.commit()
        else:
            run.reconcile(quote, reexecute=add_up)
        if totals[-1] != 3 * _PRICE:
            return f"The customer was quoted ${totals[-1]}, not ${3 * _PRICE}."
        return None

    def index(self, run: Run, faulty: bool) -> str | None:
        """The fault: the loser files its undo record, then chunks again, which changes the key."""
        document = f"faq-{len(self._documents) + 1}"
        self._documents.append(document)
        coarse, fine = run.branch("big-chunks"), run.branch("small-chunks")
        with coarse:
            self._store(f"{document}/0", f"{document}/0", f"the text of {document}")
        with fine:
            self._store(f"{document}/2", f"{document}/{1 if faulty else 2}", _DRAFT)
        fine.rollback()
        coarse.commit()
        if self._chunk(f"{document}/2") == _DRAFT:
            return "A discarded draft is still in the cache."
        return None

    def _store(self, key: str, journal_key: str, text: str) -> None:
        before, self._chunks[key] = self._chunk(key), text
        undo = partial(self._chunks.pop, journal_key, None)
        self._cache.write(key, text, before=before, journal_key=journal_key, undo=undo)

    def _chunk(self, key: str) -> object:
        return self._chunks.get(key, ABSENT)

    def answer(self, run: Run, faulty: bool) -> str | None:
        """Has no fault of its own. It trusts what an earlier run left in the cache."""
        document = self._documents[-2:][0]
        sources = []
        with run.branch("answer") as branch:
            for key in (f"{document}/{part}" for part in range(3)):
                sources.append(self._chunk(key))
                self._cache.read(key, sources[-1])
        branch.commit()
        return "An innocent run answered from that discarded draft." if _DRAFT in sources else None

    def reply(self, run: Run, faulty: bool) -> str | None:
        """The fault: a branch sends its mail before it knows that it has won."""
        self._sent.clear()
        refund, replace = run.branch("offer-refund"), run.branch("offer-swap")
        if faulty:
            self._send(refund)
        refund.rollback()
        self._send(replace)
        replace.commit()
        if refund.name in self._sent:
            return "The customer was promised a refund that nobody approved."
        return None

    def _send(self, branch: Branch) -> None:
        with branch, self._mail(f"mail/{branch.run.name}/{branch.name}", "sent"):
            self._sent.append(branch.name)

    def charge(self, run: Run, faulty: bool) -> str | None:
        """A slow attempt is given up and retried. The fault: it sends no idempotency key."""
        order = f"order-{next(self._orders)}"
        key = None if faulty else order
        charges: dict[str, int] = {}  # the bank's, which takes each key once
        slow = run.branch("attempt-1")
        retry = run.branch("attempt-2", retry_of=slow)
        for attempt in (slow, retry):
            with attempt, self._payment(f"charge/{order}", {"usd": _CHARGE}, key):
                charges.setdefault(key or attempt.name, _CHARGE)
        slow.abort()
        retry.commit()
        if (paid := sum(charges.values())) != _CHARGE:
            return f"The customer paid ${paid} for a ${_CHARGE} order."
        return None
