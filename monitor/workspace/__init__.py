"""A directory that coding agents share: see docs/coding-agents.md.

`hook` takes an agent's payload (`agents`), follows its chat (`chats`), asks first (`permission`,
`asking`, `commands`) and tells afterwards (`news`). It records all this in the directory's
*journal*, a SQLite file (`journal`, `store`).

A *look* compares the directory with the journal. It finds the changes (`scanning`), who made them
(`attribution`) and whose lines they took out (`work`, `erasure`). Then it judges that (`inference`)
and records the result (`reporting`). A *party* is a chat, a subagent or a person, and a *turn* is
one branch of a party's work.

A hook starts a process for every tool call, so what `hook` imports keeps to the light parts of the
standard library. The engine is imported only once there is something to judge.
"""
