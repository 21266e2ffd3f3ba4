"""Commits that wait for other processes, where Redis does not have the last word."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor import Adapter, RollbackContaminationError
from tests.fleet.stores import bookkeeping
from tests.support.waiting import PATIENCE, wait_for


class Ledger(Adapter):
    def __init__(self, branch, fails=False):
        super().__init__("ledger")
        self.fails, self.has_committed = fails, False
        branch.watch.use(self).enlist(branch)

    def commit(self, branches):
        if self.fails:
            raise ConnectionError
        self.has_committed = True


def metering(fleet, count):
    branches = [fleet.branch() for _ in range(count)]
    for branch in branches * 2:
        branch.db("INCRBY", "tokens", 10)
    return branches


def is_waiting(plain):
    script = "return table.concat(redis.call('HVALS', KEYS[1])):find('waits_with')"
    return plain.eval(script, 1, "rollwatch:journal:db:branches")


@pytest.mark.parametrize("with_ledgers", [1, 3])
def test_branches_with_a_commit_hook_commit_together(fleet, plain, with_ledgers):
    branches = metering(fleet, 3)
    ledgers = [Ledger(branch) for branch in branches[:with_ledgers]]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda branch: branch.commit(wait=PATIENCE), branches))
    assert all(ledger.has_committed for ledger in ledgers)
    assert (plain.get("tokens"), bookkeeping(plain), fleet.verdicts()) == ("60", set(), [])


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_commit_hook_waits_for_the_writers_outcome(fleet, plain, end):
    writer, reader = fleet.branch(), fleet.branch()
    writer.db("SET", "k", 1)
    reader.db("GET", "k")
    ledger = Ledger(reader)
    with ThreadPoolExecutor(1) as pool:
        committing = pool.submit(reader.commit, wait=PATIENCE)
        wait_for(lambda: committing.done() or is_waiting(plain), "the wait")
        assert not ledger.has_committed
        getattr(writer, end)()
        error = committing.exception()
    assert ledger.has_committed == (end == "commit") == (error is None)
    assert end == "commit" or not error.is_pending


def test_no_other_process_commits_a_branch_whose_own_store_then_fails(fleet, plain):
    failing, other = metering(fleet, 2)
    Ledger(failing, fails=True)
    with ThreadPoolExecutor(1) as pool:
        committing = pool.submit(failing.commit, wait=PATIENCE)
        wait_for(lambda: committing.done() or is_waiting(plain), "the wait")
        other.commit(wait=PATIENCE)
        assert isinstance(committing.exception(), ConnectionError)
    failing.rollback()
    assert (plain.get("tokens"), fleet.verdicts()) == ("20", ["contaminated_read"])


def test_a_branch_that_goes_on_after_a_failed_commit_is_checked_again(fleet, plain):
    failing, other = metering(fleet, 2)
    ledger = Ledger(failing, fails=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.commit, wait=PATIENCE)
        with pytest.raises(ConnectionError):
            failing.commit(wait=PATIENCE)
    fleet.branch().db("SET", "k", 1)
    failing.db("GET", "k")
    ledger.fails = False
    with pytest.raises(RollbackContaminationError, match="undecided"):
        failing.commit(wait=0)


def test_a_task_that_has_its_loop_to_itself_waits(fleet, plain):
    async def commit(branch):
        branch.commit()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda branch: asyncio.run(commit(branch)), metering(fleet, 3)))
    assert (plain.get("tokens"), fleet.verdicts()) == ("60", [])


def test_a_commit_holds_up_no_other_task_and_says_what_to_call(fleet):
    async def commit(branch):
        other_task = asyncio.create_task(asyncio.sleep(0))
        with pytest.raises(RollbackContaminationError, match="acommit"):
            branch.commit()
        await other_task

    asyncio.run(commit(metering(fleet, 2)[0]))
