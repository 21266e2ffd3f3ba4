"""`watch.redis`: a redis-py client whose guard holds across processes.

A followed command, a pipeline of them, a commit and a rollback are each one atomic step in a Lua
script, which runs once even if the client sends it again. A script cannot block, so a blocking
command goes to Redis as it is, and a second round trip tells the script what it got.

A commit depends on these undecided writes:
- After `SETNX` or `EXISTS`, on whether the key exists, and not on its value.
- After a read of a whole key, a range or a scan, on each write that shows in it or moves what does.
- After a pop, only on what it took, so that the consumers of a queue are independent.
- After a script, on every write to its keys. The counts that `DEL`, `HSET`, `SADD` and `RPUSH`
  return are not reads.

A claim, which an automatic undo keeps, is made by `SET NX` and its relatives, `SADD`, `ZADD`, an
increment that creates a counter which `counters` does not name, and any write after a read that
found nothing there, or whose reply says that its field or list is new. What `LMOVE` or `SMOVE`
moves is no claim.

Around a command that is not followed, a key of up to 64 kB is hashed. So a script that changed
nothing is only a read, and a lock that `SET NX` took and a script released is no leftover.

Half of a lease starts only when Redis notices the silence, so that an outage of Redis rolls nothing
back. The bookkeeping is hidden from scans. `DBSIZE` counts it past 10,000 keys, where finding it
would hold Redis up.
"""
