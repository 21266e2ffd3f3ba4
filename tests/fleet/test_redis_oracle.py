"""Execution is the oracle: the same commands run again on a plain client, without the losers."""

import random
from itertools import combinations

import pytest
import redis

from monitor import RollbackContaminationError
from tests.fleet.stores import Fleet, bookkeeping, contents

BLIND = """SET {s} {v}|SET {s} {v} EX 5000|DEL {s}|HSET h {f} {v}|HDEL h {f}|DEL h|RPUSH l {v}
LPUSH l {v}|MSET s1 {v} s2 {v}|XADD x {id} k {v}|SADD set {f}|SREM set {f}|DEL set|DEL l
ZADD z {v} {f}|ZREM z {f}|DEL z|SET {s} {v} KEEPTTL|RPUSH l {v} {v}"""
EXACT = """GET {s}|HGET h {f}|INCRBY {s} {v}|HINCRBY h {f} {v}|EXISTS {s}|HEXISTS h {f}|GETDEL {s}
SISMEMBER set {f}|ZSCORE z {f}|ZINCRBY z {v} {f}"""
WIDE = """SETNX {s} {v}|HSETNX h {f} {v}|HGETALL h|HLEN h|LRANGE l 0 -1|LRANGE l -1 -1|LINDEX l 0
LLEN l|XRANGE x - +|XLEN x|KEYS s?|EXISTS h|SMEMBERS set|SCARD set|ZRANGE z 0 -1 WITHSCORES
ZRANGE z 0 0|ZRANGEBYSCORE z 2 500|ZCARD z|EXISTS l|XREAD STREAMS x 0|SINTER set set
EXPIRE s1 {v}0000"""
BLIND, EXACT, WIDE = (each.replace("\n", "|").split("|") for each in (BLIND, EXACT, WIDE))


def comparable(words, reply):
    if words[0] == "EXPIRE":  # its reply is no read
        return None
    return sorted(reply) if words[0] in ("KEYS", "SMEMBERS", "SINTER") else reply


def told(history):
    return "\n".join(f"{who} {words} {reply}" for who, _, words, reply in history)


def afresh(client):
    pipeline = client.pipeline().flushdb().set("s1", 1, ex=9000).hset("h", "f1", 1)
    return pipeline.expire("h", 7000).rpush("l", 1, 2).sadd("set", "f1").zadd("z", {"f1": 2})


def lifetimes(client):
    """Of the strings. A hash's hangs on whether it was ever empty, which a rollback cannot tell."""
    return [round(client.ttl(key), -3) for key in ("s1", "s2")]


def alone(scratch, history, keep):
    """What is left, and what each command answers, if only these ran."""
    kept = [act for act in history if keep(act[0])]
    pipeline = afresh(scratch)
    for _, _, words, _ in kept:
        pipeline.execute_command(*words)
    replies = zip(kept, pipeline.execute()[7:], strict=True)
    return {
        who
        for (who, form, words, seen), reply in replies
        if form not in BLIND and comparable(words, reply) != seen
    }


def could_be_misled(scratch, history, branch):
    others = {act[0] for act in history if act[0] not in (None, branch)}
    doubtful = [each for each in others if each.state != "survived"]
    sets = (s for size in range(len(doubtful)) for s in combinations(doubtful, size + 1))
    return any(branch in alone(scratch, history, lambda who, s=s: who not in s) for s in sets)


@pytest.mark.parametrize("forms", [BLIND + EXACT, BLIND + EXACT + WIDE], ids=["exact", "wide"])
@pytest.mark.parametrize("seed", range(2))
def test_survivors_see_and_leave_what_they_would_have_alone(plain, url, seed, forms, rounds=60):
    chance, scratch = random.Random(seed), redis.Redis.from_url(url, decode_responses=True)
    scratch.connection_pool.connection_kwargs["db"] = 1
    commits = refusals = 0
    for _ in range(rounds):
        afresh(plain).execute()
        fleet, history, values = Fleet(plain), [], chance.choice([2, 1000])
        mix = [*chance.sample(forms, 8), chance.choice(BLIND)]
        waiting, outsider = [fleet.branch() for _ in range(5)], fleet.branch().watch
        while waiting:
            branch, roll = chance.choice(waiting[:3]), chance.random()
            if roll < 0.8:
                form = chance.choice(mix)
                words = words_of(chance, form, values, len(history) + 1)
                who = branch
                if form in BLIND and roll < 0.3:  # an outsider, or a savepoint
                    who = None if roll < 0.1 else branch.branch()
                execute = (branch.watch if who else outsider).redis("db", plain).execute_command
                reply = (who.wrap(execute) if who else execute)(*words)
                if who not in (None, branch):
                    who.commit() if roll < 0.2 else who.rollback()
                history.append((who, form, words, comparable(words, reply)))
                continue
            try:
                branch.commit(wait=0) if roll < 0.93 else branch.rollback()
            except RollbackContaminationError:
                refusals += 1
                assert WIDE[0] in forms or could_be_misled(scratch, history, branch), told(history)
                branch.rollback()
            commits += not branch.lost
            waiting.remove(branch)
        assert alone(scratch, history, lambda who: not (who and who.lost)) == set(), told(history)
        assert contents(plain) == contents(scratch), told(history)
        assert lifetimes(plain) == lifetimes(scratch), told(history)
        assert (bookkeeping(plain), fleet.verdicts()) == (set(), []), told(history)
    assert commits > refusals > 0


@pytest.mark.chaos
@pytest.mark.parametrize("forms", [BLIND + EXACT, BLIND + EXACT + WIDE], ids=["exact", "wide"])
def test_many_more_histories(plain, url, forms):
    test_survivors_see_and_leave_what_they_would_have_alone(plain, url, 7, forms, rounds=1000)


def words_of(chance, form, values, number):
    keys, fields = ["s1", "s2"], ["f1", "f2"]
    value = chance.randrange(values) + 1
    return form.format(s=chance.choice(keys), f=chance.choice(fields), v=value, id=number).split()


def test_an_abort_is_alerted_on_exactly_if_the_store_is_wrong(plain, url, rounds=150):
    chance, scratch = random.Random(3), redis.Redis.from_url(url, decode_responses=True)
    scratch.connection_pool.connection_kwargs["db"] = 1
    # Equal entries of a list are not interchangeable to the script, so lists are left out.
    forms = [form for form in BLIND if " l" not in form] + ["INCRBY {s} {v}", "HINCRBY h {f} {v}"]
    alerts = 0
    for _ in range(rounds):
        afresh(plain).execute()
        fleet, history, mix = Fleet(plain), [], chance.sample(forms, 4)
        loser, winner = (fleet.branch(observe=True, counters="*") for _ in range(2))
        for number in range(chance.randint(2, 7)):
            who, words = (
                chance.choice([loser, winner]),
                words_of(chance, chance.choice(mix), 2, number + 1),
            )
            history.append((who, BLIND[0], words, who.db(*words)))
        winner.commit()
        loser.abort()
        alone(scratch, history, lambda who: not who.lost)
        expires = [[client.ttl(key) > 0 for key in ("s1", "s2")] for client in (plain, scratch)]
        is_wrong = contents(plain) != contents(scratch) or expires[0] != expires[1]
        alerts += is_wrong
        if any(words == ["DEL", "h"] or words[0] == "HDEL" for _, _, words, _ in history):
            is_wrong |= (plain.ttl("h") > 0) != (scratch.ttl("h") > 0)
        assert fleet.verdicts() == ["incomplete_undo"] * is_wrong, told(history)
    assert rounds > alerts > 0


def test_a_list_keeps_its_order_through_any_pushes_pops_and_rollbacks(plain, rounds=60):
    """Each value is unique, so the truth is all that survivors pushed and did not take."""
    chance = random.Random(4)
    for _ in range(rounds):
        plain.flushdb()
        order, pushed_by, taken_by = ["a", "b", "c", "d"], {}, {}
        plain.rpush("l", *order)
        fleet = Fleet(plain)
        waiting = [fleet.branch() for _ in range(5)]
        for number in range(1000):
            if not waiting:
                break
            branch, side, roll = chance.choice(waiting[:3]), chance.choice("LR"), chance.random()
            who = branch if chance.random() < 0.8 else None
            send, now = branch.db if who else branch.outside, plain.lrange("l", 0, -1)
            if roll < 0.45:
                send(f"{side}PUSH", "l", number)
                order.insert(0 if side == "L" else len(order), str(number))
                pushed_by[str(number)] = who
            elif roll < 0.88 and now:
                removals = [f"{side}POP l", f"B{side}POP l 1", f"LREM l 1 {chance.choice(now)}"]
                send(*chance.choice([*removals, "LTRIM l 1 -2"]).split())
                taken_by |= dict.fromkeys(set(now) - set(plain.lrange("l", 0, -1)), who)
            elif roll >= 0.88:
                branch.commit(force=True) if roll < 0.93 else branch.rollback()
                waiting.remove(branch)
                taken_by = {value: by for value, by in taken_by.items() if not (by and by.lost)}
                order = [
                    each for each in order if not (pushed_by.get(each) and pushed_by[each].lost)
                ]
                assert plain.lrange("l", 0, -1) == [each for each in order if each not in taken_by]
        assert (bookkeeping(plain), set(fleet.verdicts()) - {"contaminated_read"}) == (set(), set())
