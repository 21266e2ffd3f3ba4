"""A directory that coding agents share: see docs/coding-agents.md.

`hook` takes an agent's payload (`agents`), follows its chat (`chats`), asks first (`permission`,
`asking`, `commands`) and tells afterwards (`news`). Each look finds the changes (`scanning`), who
made them (`attribution`) and whose lines they took out (`work`, `erasure`), judges that
(`inference`) and writes it down (`reporting`, `journal`, `store`).

A hook starts a process for every tool call, so what `hook` imports keeps to the light parts of the
standard library. The engine is imported only once there is something to judge.
"""
