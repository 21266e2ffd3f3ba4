-- The script is the files of this folder, put together by script.py. ARGV[1] is the
-- request, as JSON. This part has the clock, the events and the branches' records.
--
-- Under the namespace's prefix:
--   clock          the last seq
--   branches       id -> {run, name, parent, state, count, lease, ...}
--   leases         open branches, by when they are next looked at
--   ended          decided branches, by when
--   children:ID    its undecided children
--   wrote:ID       the cells that it wrote
--   notes:ID       cell -> "missed" (see note_look), "claimed", or a key before an unknown act
--   saw:ID         its reads that hang on others' fates, and which of those others have lost
--   readers:ID     the branches that have such a read of its write
--   heads          KEY -> what is known of a key that has an undecided write (see keys.lua)
--   versions:KEY   cell -> its versions (see cells.lua)
--   order:KEY      the positions of a list's entries (see lists.lua)
--   copy:KEY       a key whose life an undecided branch has shortened
-- These expire by themselves:
--   ended:request:SLOT     the answer to a request, in case it is sent again
--   ended:entry:KEY:ENTRY  an entry that a blocking command may just have been given
--   ended:expiry:KEY       the expiry of a key that a blocking pop may empty
--   ended:unknown:KEY      there, if something unknown was lately done to that key's members
--   look:ID                a key's fingerprint, while a command that cannot be followed runs

if not redis.REDIS_VERSION_NUM then
  return redis.error_reply('ERR watch.redis needs Redis 7.0 or later, or Valkey')
end

local call, pack, unpacked = redis.call, cmsgpack.pack, cmsgpack.unpack
local request = cjson.decode(ARGV[1])
local P = request.prefix

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- It never runs behind Redis's clock, so it can expire and still not step back.
local seq = math.max(tonumber(call('GET', P .. 'clock') or 0), time[1] * 1000000 + time[2])

local KEEP_ENDED_MS = 600000

local events, warnings, records, changed = {}, {}, {}, {}

local function warn(...)
  warnings[#warnings + 1] = {...}
end

local function whole(number)
  return string.format('%.0f', number)
end

local function has_failed(reply)
  return type(reply) == 'table' and reply.err
end

-- A key of another type, or a command that this server denies, gives `otherwise`.
local function try(otherwise, ...)
  local reply = redis.pcall(...)
  if has_failed(reply) then return otherwise end
  return reply
end

local function record_of(id)
  if id and records[id] == nil then
    local packed = call('HGET', P .. 'branches', id)
    records[id] = packed and unpacked(packed)
  end
  return id and records[id]
end

local function is_undecided(branch)
  return branch and (branch.state == 'open' or branch.state == 'committed')
end

local function is_committed(branch)
  return branch.state == 'committed'
end

-- `branch` is nil for an outsider. An empty digest says that the cell holds nothing.
local function emit(branch, op, key, cell, digest, before)
  seq = seq + 1
  events[#events + 1] = {
    seq, op, branch and branch.run or false, branch and branch.name or false,
    key or false, cell or false, digest or false, before or false,
  }
  if branch then
    branch.count = branch.count + 1
    changed[branch.id] = true
  end
end

local function op_of(version)
  return version.delta and 'increment' or 'write'
end

local function emit_outcome(branch, op)
  emit(branch, op, not branch.is_uncounted and branch.count, branch.gap, branch.left)
end

local function note_gap(branch, reason)
  if branch then branch.gap, changed[branch.id] = branch.gap or reason, true end
end

local MOST_LEFT = 20  -- of each kind, since an alert names no more

-- What stays if the branch loses. Without the digests, it is not known to be wrong.
local function note_left(branch, key, cell, digest, rightful)
  local left, alike = branch.left or {}, 0
  for _, each in ipairs(left) do
    if each[1] == key and each[2] == cell then return end
    if (not each[3]) == (not digest) then alike = alike + 1 end
  end
  if alike < MOST_LEFT then left[#left + 1] = {key, cell, digest or false, rightful or false} end
  branch.left, changed[branch.id] = left, true
end

local function renew(branch, lease)
  if branch.is_released then call('ZREM', P .. 'ended', branch.id) end
  if branch.overdue or branch.lease ~= lease then
    branch.overdue, branch.is_released, branch.lease, changed[branch.id] = nil, nil, lease, true
  end
  call('ZADD', P .. 'leases', whole(now + lease / 2), branch.id)
end

local function retire(branch)
  call('ZREM', P .. 'leases', branch.id)
  call('ZADD', P .. 'ended', whole(now), branch.id)
end

local function decide(branch, state)
  branch.state, changed[branch.id] = state, true
  retire(branch)
  if branch.parent then call('SREM', P .. 'children:' .. branch.parent, branch.id) end
end

local function new_branch(given, parent)
  local branch = {id = given.id, run = given.run, name = given.name, state = 'open', count = 0}
  records[given.id], branch.is_observed = branch, request.observe or nil
  if is_undecided(parent) then
    branch.parent = parent.id
    call('SADD', P .. 'children:' .. parent.id, branch.id)
  end
  if given.has_joined then
    branch.is_uncounted = true
    note_gap(branch, 'Redis has lost its bookkeeping')
  else
    emit(branch, 'fork', given.id)
  end
  return branch
end

-- `lineage` is a branch and those ancestors that may be new here, oldest first. Returns the
-- branch, or nothing if it is guarded and has been rolled back without its process knowing.
local function join(lineage)
  local branch, ended = nil, {}
  for _, given in ipairs(lineage) do
    local known = record_of(given.id)
    local is_lost = known and known.state == 'lost' or not known and given.has_joined
    if is_lost and given.state ~= 'lost' and not request.observe then return end
    branch = known or new_branch(given, branch)
    if given.state == 'open' and (not known or known.is_released and known.state == 'open') then
      renew(branch, request.lease)
    elseif not known then
      ended[branch] = given.state
    end
    if given.gap ~= '' then note_gap(branch, given.gap) end
  end
  for each, state in pairs(ended) do
    emit_outcome(each, state == 'lost' and 'abort' or 'commit')
    if state == 'lost' then decide(each, state) else each.state = state end
  end
  return branch
end

local function is_within(branch, ancestor)
  while branch and branch ~= ancestor do branch = record_of(branch.parent) end
  return branch == ancestor
end

-- Each after its parent. `goes_on` says whether to take a child, and with it its descendants.
local function with_descendants(branches, goes_on)
  local found, seen = {}, {}
  local function add(branch)
    if not seen[branch] then found[#found + 1], seen[branch] = branch, true end
  end
  for _, branch in ipairs(branches) do add(branch) end
  for _, branch in ipairs(found) do
    for _, id in ipairs(call('SMEMBERS', P .. 'children:' .. branch.id)) do
      local child = record_of(id)
      if child and goes_on(child) then add(child) end
    end
  end
  return found
end

