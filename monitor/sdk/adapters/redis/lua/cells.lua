-- A cell is what one write replaces. The first letter of its name is its kind:
--   s   a string                    m   a set's member, after the letter
--   f   a hash's field              z   a sorted set's member, whose value is its score
--   l   a list's entry              x   a stream's entry, by its id
--   e   the key's expiry time       ?   the acts on the key that could not be followed
--
-- While a write to a cell is undecided, the cell has versions: the last settled value, and then
-- each write since. A version is a `value` (false for none) or a `delta`, and has
--   writer        a branch's id, or nothing once no rollback can take it out
--   told          the digest that the worker knows it by
--   only          the condition of an EXPIRE, and `in_vain` if that did not hold
--   outside       how much of a delta was outsiders'
--   position      of a list's entry
--   field_expiry  on the first version of a hash's field
--
-- `key` is a table from open_key, in keys.lua.

local NO_KEY = -2  -- as an expiry

local function digest_of(value)
  return value and redis.sha1hex(value) or ''
end

-- The worker is told only whether a key expires, so that a refreshed expiry is no leftover.
local function digest_in(cell, value)
  return digest_of(cell.kind == 'e' and value and 'expires' or value)
end

local function score_text(score)
  return score and string.format('%.17g', score)
end

local function expiry_text(expiry)
  return expiry > 0 and whole(expiry)
end

-- Other kinds have no value that Redis can be asked for.
local FETCH = {
  s = function(key) return try(false, 'GET', key) end,
  f = function(key, field) return try(false, 'HGET', key, field) end,
  m = function(key, member) return try(0, 'SISMEMBER', key, member) == 1 and 'member' end,
  z = function(key, member) return score_text(try(false, 'ZSCORE', key, member)) end,
  x = function(key, id) return try({}, 'XRANGE', key, id, id)[1] ~= nil and id end,
}

local function fetch(cell)
  return FETCH[cell.kind] ~= nil and FETCH[cell.kind](cell.key.name, cell.name:sub(2))
end

local FIELDS_EXPIRE = redis.REDIS_VERSION_NUM >= 0x070400
  or (redis.VALKEY_VERSION_NUM or 0) >= 0x090000

local function field_expiry_of(cell)
  if FIELDS_EXPIRE and cell.value and cell.kind == 'f' then
    return call('HPEXPIRETIME', cell.key.name, 'FIELDS', 1, cell.name:sub(2))[1]
  end
end

-- An increment keeps a field's expiry, and any other write drops it.
local function field_expiry_after(versions, count)
  for index = 2, count do
    if not versions[index].delta then return end
  end
  return versions[1].field_expiry
end

local function store(cell, versions)
  local key = cell.key
  if versions then
    call('HSET', key.versions, cell.name, pack(versions))
    key.is_tracked, key.is_changed = true, true
  elseif cell.versions then
    call('HDEL', key.versions, cell.name)
    key.is_changed = true
  end
  cell.versions = versions
end

local function takes_effect(version, expiry)
  local only, new, old = version.only, tonumber(version.value), tonumber(expiry)
  if only == 'GT' then return old and new > old end
  if only == 'LT' then return not old or new < old end
  return (only == 'XX') == (old ~= nil)
end

-- The value that the first `count` versions add up to. Redis does the arithmetic.
local function add_up(cell, versions, count)
  local value = false
  for index = 1, count or #versions do
    local version = versions[index]
    if version.delta and cell.kind == 'z' then
      value = score_text((value or 0) + version.delta)
    elseif version.delta then
      local scratch = P .. 'scratch'
      call('SET', scratch, value or '0')
      local add = version.is_float and 'INCRBYFLOAT' or 'INCRBY'
      if try(false, add, scratch, version.delta) then value = call('GET', scratch) end
      call('DEL', scratch)
    elseif not version.only or takes_effect(version, value) then
      value = version.value
    end
  end
  return value
end

-- Drops what no rollback can uncover any more, and stores the rest.
local function settle(cell, versions)
  local floor = 1
  for index, version in ipairs(versions) do
    local covers = not (version.delta or version.only)
    if not version.writer and (covers or index == floor + 1) then floor = index end
  end
  if floor == #versions then return store(cell, nil) end
  if floor > 1 then
    local rest = {{
      value = add_up(cell, versions, floor), told = versions[floor].told,
      position = versions[floor].position, field_expiry = field_expiry_after(versions, floor),
    }}
    for index = floor + 1, #versions do rest[#rest + 1] = versions[index] end
    versions = rest
  end
  store(cell, versions)
end

local function holding(cell, value)
  cell.value, cell.digest = value, digest_in(cell, value)
  return cell
end

-- A cell as the bookkeeping has it, with no look at the key.
local function recall_cell(key, name)
  local packed = key.is_tracked and call('HGET', key.versions, name)
  local versions = packed and unpacked(packed)
  local top = versions and versions[#versions] or {}
  return {
    key = key, name = name, kind = name:sub(1, 1), versions = versions, position = top.position,
    value = top.value or false, digest = top.told or '',
  }
end

local GONE_MS = 10000

local function gone_key(key, entry)
  return P .. 'ended:entry:' .. key.name .. ':' .. entry
end

-- A blocking command tells only afterwards what it was given, and by then the entry has gone.
local function remember_gone(cell, entry)
  local gone = gone_key(cell.key, entry)
  call('RPUSH', gone, pack({cell.name, cell.versions}))
  call('PEXPIRE', gone, GONE_MS)
end

local function has_had_unknown_acts(key)
  key.unknown_acts = key.unknown_acts or call('EXISTS', P .. 'ended:unknown:' .. key.name)
  return key.unknown_acts == 1
end

-- A cell as it is now, having caught up with clients that do not report. `was` is its value, if
-- a command has just removed it.
local function open_cell(key, name, was)
  local cell = recall_cell(key, name)
  local versions, told = cell.versions, cell.digest
  if cell.kind == 'l' or cell.kind == '?' then return was and holding(cell, was) or cell end
  holding(cell, was or cell.kind == 'e' and expiry_text(key.expiry) or fetch(cell))
  if not versions and cell.kind:find('[fmz]') and has_had_unknown_acts(key) then
    emit(nil, 'write', key.name, name, cell.digest)  -- or its value would look unreported
  end
  if not versions or cell.digest == told then return cell end
  if cell.kind == 'e' then  -- a rollback has emptied the key, and another may refill it
    cell.digest = told
  else
    -- Streams are trimmed all the time. Anything else is not ours to undo, nor to call a write.
    if cell.kind == 'z' and not cell.value then remember_gone(cell, name) end
    emit(nil, cell.kind == 'x' and 'write' or 'inspect', key.name, name, cell.digest)
    store(cell, nil)
  end
  return cell
end

local function exact(text)
  local number = tonumber(text)
  return number and math.abs(number) < 2 ^ 52 and whole(number) == text and number
end

-- A writer's versions share a fate, so one can stand for several.
local function absorb_earlier(versions, new)
  for index = #versions, 2, -1 do
    local old = versions[index]
    if new.only then
      if old.writer ~= new.writer or old.only ~= new.only then return end
      if new.in_vain then new.value, new.in_vain = old.value, old.in_vain end
      return table.remove(versions, index)
    elseif not new.delta then
      if old.writer == new.writer then table.remove(versions, index) end
    elseif not old.delta then
      return
    elseif old.writer == new.writer and old.is_float == new.is_float then
      if exact(old.delta) and exact(new.delta) then
        new.delta = whole(old.delta + new.delta)
      elseif new.is_float and #versions > 64 then  -- not sooner, since this rounds
        new.delta = score_text(old.delta + new.delta)
      else
        return
      end
      new.outside = (old.outside or new.outside) and (old.outside or 0) + (new.outside or 0)
      return table.remove(versions, index)
    end
  end
end

-- No rollback can take out these writers' versions any more.
local function make_final(cell, writers)
  local versions = {}
  for _, version in ipairs(cell.versions or {}) do
    if writers[version.writer] then
      version.writer = nil
      -- Or a counter would gain a version for each commit, while one branch under them is open.
      absorb_earlier(versions, version)
    end
    versions[#versions + 1] = version
  end
  if cell.versions then settle(cell, versions) end
end

local function note_writer(branch, key, name)
  if not is_undecided(branch) then return end
  local added = call('SADD', P .. 'wrote:' .. branch.id, pack({key.name, name}))
  branch.writes, changed[branch.id] = (branch.writes or 0) + added, true
  key.head.writer = (key.head.writer or branch.id) == branch.id and branch.id or 'several'
  return branch.id
end

local function add_version(branch, cell, version)
  version.writer, version.position = note_writer(branch, cell.key, cell.name), cell.position
  if not (version.writer or cell.versions) then return end
  local versions = cell.versions or {{
    value = cell.value, told = cell.digest, position = cell.position,
    field_expiry = cell.field_expiry,
  }}
  absorb_earlier(versions, version)
  versions[#versions + 1] = version
  settle(cell, versions)
end

local function note_of(branch, key, name)
  return branch.has_notes and call('HGET', P .. 'notes:' .. branch.id, pack({key.name, name}))
end

local function add_note(branch, key, name, text, how)
  call(how or 'HSETNX', P .. 'notes:' .. branch.id, pack({key.name, name}), text)
  branch.has_notes, changed[branch.id] = true, true
end

-- The branch has looked at a cell, and so may go on to claim it. An empty name stands for the whole
-- key. A look that found a value counts only in an attempt whose undo is automatic.
local function note_look(branch, key, name, has_found)
  if is_undecided(branch) and (request.undoes_itself or not has_found) then
    add_note(branch, key, name, 'missed')
  end
end

-- After a search among the keys. Only the start that all of a branch's patterns share is kept.
local function note_search(branch, pattern)
  if not is_undecided(branch) then return end
  local start = pattern:match('^[^*?[\\]*')
  while branch.searched and branch.searched:sub(1, #start) ~= start do start = start:sub(1, -2) end
  branch.searched, changed[branch.id] = start, true
end

local function has_looked_at(branch, cell)
  local key = cell.key
  while branch do
    local start = key.expiry == NO_KEY and branch.searched
    if start and key.name:sub(1, #start) == start then return true end
    if note_of(branch, key, cell.name) or note_of(branch, key, '') then return true end
    branch = record_of(branch.parent)
  end
end

-- Whether a write puts something new in a cell. claims.py says why numbers and removals do not.
local function adds_to(cell, value)
  -- To keep what was moved here would leave it in two places.
  if not value or cell.kind == 'e' or cell.is_moved then return false end
  if not cell.value then return true end
  return request.undoes_itself and value ~= cell.value
    and not (tonumber(value) and tonumber(cell.value))
end

-- `cell` was opened before the command that changed it. `value` is fetched if it is not given.
local function note_write(branch, cell, version, value)
  if value == nil then value = fetch(cell) end
  version.told = digest_in(cell, value)
  if not (version.delta or version.only) then version.value = value end
  if cell.kind ~= '?' then
    emit(branch, op_of(version), cell.key.name, cell.name, version.told, cell.digest)
  end
  if cell.kind ~= 'e' then cell.key.is_rewritten = true end
  local is_told_by_reply = cell.reply_says_if_new and not cell.value
  if is_undecided(branch) and adds_to(cell, value)
    and (is_told_by_reply or has_looked_at(branch, cell)) then
    add_note(branch, cell.key, cell.name, 'claimed', 'HSET')
  end
  add_version(branch, cell, version)
  holding(cell, value)
end

