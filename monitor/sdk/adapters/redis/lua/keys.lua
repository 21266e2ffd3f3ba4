-- What concerns a key as a whole: its expiry, its removal, and acts that cannot be followed.
--
-- While a key has versions, it has a head:
--   expiry       as PEXPIRETIME last gave it
--   last_expiry  the expiry that it had when it was last emptied, in case a rollback refills it
--   writer       the one branch that has written it, or "several"
--   list         see lists.lua
--   was_absent   whether a stream began with an undecided entry
--   is_at_risk   whether an undecided branch has shortened its life, and `evictions` by then

local SMALL_BYTES = 65536  -- a key up to this size is copied or hashed whole, at each change
local LARGE_BYTES = 4194304  -- one up to this size is copied once
local MOST_UNTRACKED = 128  -- cells that are reported one by one where no rollback needs them

local keys = {}

local function type_of(key)
  return call('TYPE', key.name).ok
end

local SIZE_COMMANDS = {hash = 'HLEN', list = 'LLEN', set = 'SCARD', zset = 'ZCARD', stream = 'XLEN'}

local MEMBERS = {
  hash = {'f', 'HKEYS'}, set = {'m', 'SMEMBERS'}, zset = {'z', 'ZRANGE', 0, -1},
}

local function size_of(key)
  local kind = type_of(key)
  return SIZE_COMMANDS[kind] and call(SIZE_COMMANDS[kind], key.name) or kind == 'none' and 0 or 1
end

local function fits_in(key, bytes)
  return (try(false, 'MEMORY', 'USAGE', key.name) or math.huge) <= bytes
end

local function can_follow(branch, key, count)
  return count <= ((is_undecided(branch) or key.is_tracked) and MOST_CELLS or MOST_UNTRACKED)
end

local function known_names(key)
  return key.is_tracked and call('HKEYS', key.versions) or {}
end

-- Equal for a key that has not changed. A large key has none.
local function fingerprint_of(key)
  local kind, expires = type_of(key), call('PEXPIRETIME', key.name) > 0 and '+' or ''
  if kind == 'none' then return '' end
  local contents = fits_in(key, SMALL_BYTES)
    and try(false, kind == 'string' and 'GET' or 'DUMP', key.name)
  return contents and digest_of(contents) .. expires
end

local function add_unknown_act(branch, key, fingerprint)
  add_version(branch, recall_cell(key, '?'), {delta = '1', told = ''})
  if is_undecided(branch) then add_note(branch, key, '?', fingerprint or 'unknown') end
end

-- If a branch's acts have cancelled out, as a lock's release does its taking, nothing rests on them.
local function drop_if_cancelled(branch, key)
  local acts = recall_cell(key, '?')
  if not (is_undecided(branch) and acts.versions and #acts.versions == 2) then return end
  local was = acts.versions[2].writer == branch.id and note_of(branch, key, '?')
  if not was or was ~= fingerprint_of(key) then return end
  store(acts, nil)
  call('HDEL', P .. 'notes:' .. branch.id, pack({key.name, '?'}))
  emit(nil, 'write', key.name, 's', digest_of(try(false, 'GET', key.name)))
end

-- After a command that changed the key in a way that is not known. No rollback can take a write
-- out from under that, so the undecided ones become unknown acts too. A stream's entries still
-- have their ids.
local function note_unknown(branch, key, fingerprint, old_type)
  if (MEMBERS[old_type] or MEMBERS[type_of(key)]) and call('EXISTS', P .. 'leases') == 1 then
    call('SET', P .. 'ended:unknown:' .. key.name, '', 'PX', KEEP_ENDED_MS)
    key.unknown_acts = 1
  end
  local expiries = recall_cell(key, 'e').versions
  local used_to_expire = expiries and expiries[1].value or not expiries and key.expiry > 0
  local expiry = call('PEXPIRETIME', key.name)
  if expiries or (expiry > 0) ~= (key.expiry > 0) then
    emit(nil, 'write', key.name, 'e', digest_in({kind = 'e'}, expiry_text(expiry)))
  end
  key.expiry, key.is_rewritten = expiry, true
  for _, name in ipairs(known_names(key)) do
    local cell = recall_cell(key, name)
    if cell.kind ~= 'x' and cell.kind ~= '?' then
      local base = cell.versions[1]
      local was = name == 's' and (base.value and base.told .. (used_to_expire and '+' or '') or '')
      for _, version in ipairs(cell.versions) do
        local writer = record_of(version.writer)
        if writer then add_unknown_act(writer, key, was) end
        if writer and was then add_note(writer, key, '?', was, 'HSET') end
      end
      -- The worker must let go of the cell too.
      if cell.kind:find('[fmz]') then emit(nil, 'write', key.name, name, digest_of(fetch(cell))) end
      store(cell, nil)
    end
  end
  call('DEL', key.order)
  key.list, key.head.list = nil, nil
  emit(branch, 'write', key.name, '?')
  add_unknown_act(branch, key, fingerprint)
  drop_if_cancelled(branch, key)
end

-- After each write. `version` is given if the command sets the expiry, or drops it on purpose.
local function note_expiry(branch, key, version)
  local expiry = call('PEXPIRETIME', key.name)
  local before, after = expiry_text(key.expiry), expiry_text(expiry)
  local cell = (before ~= after or key.is_tracked) and open_cell(key, 'e')
  local versions = cell and cell.versions
  if expiry == NO_KEY and key.expiry ~= NO_KEY then
    key.head.last_expiry = versions and versions[1].value or not versions and before
  end
  if before ~= after or versions and version then
    version = version or {}
    version.in_vain = version.only and before == after
    note_write(branch, cell, version, after)
  elseif versions and versions[#versions].writer ~= (branch and branch.id) then
    versions[#versions].used = now  -- another has relied on the key's being there
    store(cell, versions)
  end
  key.expiry = expiry
end

-- All that a command would remove of a key, with what others have removed and may bring back.
-- Returns nothing if a rollback could not bring all that back.
local function whole_key(branch, key)
  local kind, cells, seen = type_of(key), {}, {e = true}
  local function add(name)
    if not seen[name] then cells[#cells + 1], seen[name] = open_cell(key, name), true end
  end
  if kind == 'string' then
    add('s')
  elseif kind == 'list' and can_follow(branch, key, size_of(key)) then
    open_list(key)
    for at, value in ipairs(call('LRANGE', key.name, 0, -1)) do
      local name, position = entry_at(key, at - 1)
      cells[#cells + 1], seen[name] = entry_cell(key, name, position, value), true
    end
  elseif MEMBERS[kind] and can_follow(branch, key, size_of(key)) then
    local letter, command = unpack(MEMBERS[kind])
    for _, member in ipairs(call(command, key.name, unpack(MEMBERS[kind], 3))) do
      add(letter .. member)
    end
  elseif kind ~= 'none' then
    return
  end
  for _, name in ipairs(known_names(key)) do add(name) end
  return cells
end

-- After a command that removed all of a key, and may have put a string there.
local function note_replaced(branch, key, cells, expiry_version)
  if not cells then return note_unknown(branch, key) end
  for _, cell in ipairs(cells) do note_write(branch, cell, {}) end
  if key.list then start_order(key, 0) end
  note_expiry(branch, key, expiry_version)
end

local function eviction_count()
  return tonumber(try('', 'INFO', 'stats'):match('evicted_keys:(%d+)')) or 0
end

-- Redis has removed the key because of its expiry. That is a delete by whoever set the expiry.
local function note_lapse(key)
  local writer, cells = nil, {}
  for _, version in ipairs(recall_cell(key, 'e').versions or {}) do
    if not version.in_vain then writer = record_of(version.writer) end
  end
  if call('EXISTS', key.copy) == 1 then
    call('RENAME', key.copy, key.name)
    cells = whole_key(writer, key)
    for _, cell in ipairs(cells or {}) do cell.field_expiry = field_expiry_of(cell) end
    call('DEL', key.name)
  elseif key.head.is_at_risk and not recall_cell(key, 's').versions then
    cells = nil
  else
    for _, name in ipairs(known_names(key)) do
      cells[#cells + 1] = name ~= 'e' and recall_cell(key, name) or nil
    end
  end
  if recall_cell(key, '?').versions and not recall_cell(key, 's').versions and not writer then
    emit(nil, 'write', key.name, 's', '')  -- it may have been a string
  end
  note_replaced(writer, key, cells, {})
end

local function load_key(name)
  local packed = call('HGET', P .. 'heads', name)
  keys[name] = {
    name = name, head = packed and unpacked(packed) or {}, is_tracked = packed ~= false,
    versions = P .. 'versions:' .. name, order = P .. 'order:' .. name, copy = P .. 'copy:' .. name,
    expiry = call('PEXPIRETIME', name),
  }
  return keys[name]
end

-- Catches up with expiry, eviction and the expiry times that plain clients have set.
local function catch_up(key)
  local head, expiry = key.head, key.expiry
  if not head.expiry or head.expiry == expiry then return end
  key.is_changed = true
  if expiry ~= NO_KEY then
    if head.expiry ~= NO_KEY then store(recall_cell(key, 'e'), nil) end
  elseif head.expiry > 0 and head.expiry <= now
    or head.evictions and eviction_count() > head.evictions then
    key.expiry = head.expiry
    note_lapse(key)
  else
    head.last_expiry = expiry_text(head.expiry)
  end
end

local function open_key(name)
  if not keys[name] then catch_up(load_key(name)) end
  return keys[name]
end

-- If the key may expire before a rollback gives it a longer life, its contents are kept.
local function guard_against_lapse(key)
  local head, versions, is_at_risk = key.head, recall_cell(key, 'e').versions, nil
  for _, version in ipairs(key.expiry > 0 and versions or {}) do
    if not version.value or tonumber(version.value) > key.expiry then is_at_risk = true end
  end
  local was_at_risk = head.is_at_risk
  -- A small key is copied anew in any case, which takes in what plain clients have written.
  local keeps_copy = is_at_risk and not key.is_rewritten and not fits_in(key, SMALL_BYTES)
  if was_at_risk and not keeps_copy then call('DEL', key.copy) end
  head.is_at_risk = is_at_risk
  local strings = is_at_risk and recall_cell(key, 's').versions
  local is_new = strings and #strings == 2 and not strings[1].value
  head.evictions = is_at_risk and not is_new and (head.evictions or eviction_count()) or nil
  if is_at_risk and not strings and fits_in(key, was_at_risk and SMALL_BYTES or LARGE_BYTES)
    and size_of(key) <= MOST_CELLS then
    call('COPY', key.name, key.copy)
    call('PERSIST', key.copy)
  end
end

local function close_key(key)
  if key.is_tracked and call('EXISTS', key.versions) == 1 then
    guard_against_lapse(key)
    if key.list then close_list(key) end
    key.head.expiry = key.expiry
    call('HSET', P .. 'heads', key.name, pack(key.head))
  else
    call('HDEL', P .. 'heads', key.name)
    call('DEL', key.order, key.copy)
  end
end
