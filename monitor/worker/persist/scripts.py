"""The Lua behind `Tables`. KEYS are the meta row, the outbox, then the engine's tables.

`sizes` holds the length of every other key, which shows one that was deleted or evicted.
"""

_SHARED = """
local meta, outbox = KEYS[1], KEYS[2]

local function sizes()
  local found = {}
  for i = 2, #KEYS do
    local size = redis.pcall(i == 2 and 'LLEN' or 'HLEN', KEYS[i])
    found[i - 1] = type(size) == 'number' and size or '?'
  end
  -- So that a later release can add a table.
  while found[#found] == 0 do found[#found] = nil end
  return table.concat(found, ' ')
end

local stored = redis.pcall('HMGET', meta, 'token', 'saves', 'dirty', 'sizes', 'layout', 'format')
local token, saves, layout, format = stored[1], tonumber(stored[2]), stored[5], stored[6]
local whole = token and not stored[3] and stored[4] == sizes()
"""

# ARGV: token, layout, format, topic, discard.
CLAIM = f"""#!lua flags=allow-oom
{_SHARED}
if (tonumber(layout) or 0) > tonumber(ARGV[2]) or (tonumber(format) or 0) > tonumber(ARGV[3]) then
  return 'newer'
end
local found = 'whole'
if not whole or ARGV[5] == '1' then
  found = redis.call('UNLINK', unpack(KEYS)) > 0 and 'torn' or 'empty'
  redis.call('HSET', meta, 'layout', ARGV[2], 'format', ARGV[3], 'position', '{{}}', 'sizes', '')
end
redis.call('HSET', meta, 'token', ARGV[1], 'saves', 0, 'topic', ARGV[4])
return found
"""

# ARGV: token, saves so far. Gives 0, the reason for a refusal, or 1 if this very save is there.
# With no allow-oom flag, a full Redis refuses the script before it starts.
BEFORE_SAVE = f"""#!lua
{_SHARED}
-- If MULTI were refused, the commands that are sent with it would each run on their own.
if not redis.acl_check_cmd('MULTI') then
  return redis.error_reply("NOPERM this user has no permissions to run the 'multi' command")
end
if not token then return 'Redis has lost its state' end
if token ~= ARGV[1] then return 'another worker has claimed it, or Redis went back in time' end
if not whole then return 'its state in Redis is torn' end
local ahead = saves - tonumber(ARGV[2])
if ahead ~= 0 and ahead ~= 1 then return 'Redis went back in time' end
return ahead
"""

# The last command of a save, whose first sets `dirty`. ARGV: layout, format, position.
AFTER_SAVE = f"""#!lua flags=allow-oom
{_SHARED}
redis.call('HSET', meta, 'layout', ARGV[1], 'format', ARGV[2], 'position', ARGV[3],
  'sizes', sizes())
redis.call('HINCRBY', meta, 'saves', 1)
redis.call('HDEL', meta, 'dirty')
"""

# ARGV: token, saves so far; then, for each table, its place among the keys, a count and the names.
# A worker reads only what it last saved itself, so that its memory and the rows agree.
READ = """#!lua flags=no-writes
local stored = redis.call('HMGET', KEYS[1], 'token', 'saves')
if not stored[1] then return 'Redis has lost its state' end
if stored[1] ~= ARGV[1] or stored[2] ~= ARGV[2] then
  return 'another worker has claimed it, or Redis went back in time'
end
local found, at = {}, 3
while at <= #ARGV do
  local key, last, rows = KEYS[tonumber(ARGV[at])], at + 1 + tonumber(ARGV[at + 1]), {}
  for i = at + 2, last do
    local row = redis.pcall('HGET', key, ARGV[i])
    rows[#rows + 1] = type(row) == 'string' and row or ''
  end
  found[#found + 1], at = rows, last + 1
end
return found
"""

# ARGV: token. The next claim then starts from nothing.
CONDEMN = """#!lua flags=allow-oom
if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call('HSET', KEYS[1], 'dirty', 1) end
"""

# ARGV: token, saves so far, entries to keep. Whatever is amiss, the next save reports it.
TRIM = f"""#!lua flags=allow-oom
{_SHARED}
if whole and token == ARGV[1] and saves == tonumber(ARGV[2]) then
  redis.call('LTRIM', outbox, redis.call('LLEN', outbox) - tonumber(ARGV[3]), -1)
  redis.call('HSET', meta, 'sizes', sizes())
end
"""
