-- The end of branches that have lost. A rollback makes each cell what it would be had they never
-- written it. An abort changes nothing, and tells whether the application has done that itself.

local wrote = writes()

local TYPES = {s = 'string', f = 'hash', m = 'set', z = 'zset', l = 'list', x = 'stream'}
local REMOVE = {s = 'DEL', f = 'HDEL', m = 'SREM', z = 'ZREM', x = 'XDEL'}

local function remove(cell)
  local key, member = cell.key, cell.name:sub(2)
  if cell.kind == 's' then return call('DEL', key.name) end
  call(REMOVE[cell.kind], key.name, member)
  if cell.kind ~= 'x' then return end
  remember_gone(cell, member)
  -- Unlike the other types, a stream outlives its last entry.
  if key.head.was_absent and size_of(key) == 0 and not call('XINFO', 'GROUPS', key.name)[1] then
    call('DEL', key.name)
  end
end

local function restore(cell)
  local key, member, value = cell.key.name, cell.name:sub(2), cell.rightful
  if cell.kind == 's' then
    call('SET', key, value, 'KEEPTTL')
  elseif cell.kind == 'm' then
    call('SADD', key, member)
  elseif cell.kind == 'z' then
    call('ZADD', key, value, member)
  else
    if value ~= cell.value then call('HSET', key, member, value) end
    local expiry = field_expiry_after(cell.kept, #cell.kept)
    if (expiry or 0) > 0 then call('HPEXPIREAT', key, whole(expiry), 'FIELDS', 1, member) end
  end
end

-- What the losers created goes first, since they may have changed the key's type.
local function put_back(key, cells)
  local function fits(cell)
    local kind = type_of(key)
    cell.is_stuck = kind ~= 'none' and kind ~= TYPES[cell.kind]  -- another has made it that
    return not cell.is_stuck
  end
  local entries = {}
  for _, cell in ipairs(cells) do
    if cell.kind ~= 'l' and cell.value and not cell.rightful then remove(cell) end
  end
  for _, cell in ipairs(cells) do
    if cell.kind == 'l' and cell.value ~= cell.rightful and fits(cell) then
      entries[#entries + 1] = cell
    end
  end
  if entries[1] then put_entries(key, entries) end
  for _, cell in ipairs(cells) do
    if cell.kind:find('[sfmz]') and cell.rightful and fits(cell) then restore(cell) end
  end
end

-- An undo with no digest says "my writes, and no others". That is all there is to say where
-- another's value stays on top, or a sum has been made again.
local function tell_undone(cell, losers, value)
  local name, top, digest = cell.key.name, cell.kept[#cell.kept], digest_in(cell, value)
  local uncovers = digest == top.told and losers[cell.versions[#cell.versions].writer]
  for index, writer in ipairs(cell.writers) do
    local after, before = uncovers and index == #cell.writers and digest, index == 1 and cell.digest
    emit(writer, 'undo', name, cell.name, after, before)
  end
  if digest ~= top.told then emit(record_of(top.writer), op_of(top), name, cell.name, digest) end
  top.told = digest
  settle(cell, cell.kept)
end

local function tell_covered(cell)
  for _, writer in ipairs(cell.writers) do emit(writer, 'undo', cell.key.name, cell.name) end
end

-- The application has made up for the write in another way. What the cell holds is right.
local function tell_made_up(cell, losers)
  tell_covered(cell)
  -- The expiry of a key that is gone has no versions left.
  local op = cell.versions and op_of(cell.versions[#cell.versions]) or 'write'
  emit(nil, op, cell.key.name, cell.name, cell.digest)
  make_final(cell, losers)
end

local function tell_unsure(cell, losers)
  for _, writer in ipairs(cell.writers) do note_left(writer, cell.key.name, '?') end
  make_final(cell, losers)
end

local function tell_left(cell, losers)
  local name, rightful, culprit = cell.key.name, digest_in(cell, cell.rightful), nil
  for _, version in ipairs(cell.versions) do
    if losers[version.writer] then culprit = record_of(version.writer) end
  end
  -- Others' increments hide the loser's from the worker, which cannot add. So it is shown the sum.
  if cell.versions[#cell.versions].delta and #cell.kept > 1 then
    emit(nil, 'increment', name, cell.name, rightful)
    emit(culprit, 'increment', name, cell.name, cell.digest, rightful)
  end
  note_left(culprit, name, cell.name, cell.digest, rightful)
  make_final(cell, losers)
end

-- How a counter that stays as it is has ended, if not as a leftover.
local function fate_of_counter(cell, losers)
  local theirs, outside = 0, 0
  for _, version in ipairs(cell.versions) do
    if losers[version.writer] and not version.delta then return end
    if losers[version.writer] then theirs = theirs + version.delta end
    if theirs ~= 0 then outside = outside + (version.outside or 0) end
  end
  if theirs == 0 or theirs + outside == 0 then return tell_made_up end
  -- Another's opposite change may have been meant to make up for it.
  if theirs * outside < 0 or cell.versions[1].value == cell.value then return tell_unsure end
end

local function was_pushed_lately(key, value)
  for _, rank in ipairs({1, -1}) do
    local index = try(false, 'LPOS', key.name, value, 'RANK', rank, 'MAXLEN', MOST_STRAYS)
    local position = index and select(2, entry_at(key, index))
    if position and (position < key.list.low or position > key.list.high) then return true end
  end
end

-- An entry that was popped and pushed again is where it belongs, or near enough.
local function pair_entries(key, cells)
  local pushed = {}
  for _, cell in ipairs(cells) do
    if cell.kind == 'l' and cell.value and not cell.rightful then
      pushed[cell.value] = pushed[cell.value] or {}
      table.insert(pushed[cell.value], cell)
    end
  end
  for _, cell in ipairs(cells) do
    if cell.kind == 'l' and cell.rightful and not cell.value then
      local twin = table.remove(pushed[cell.rightful] or {})
      if twin then twin.tell = tell_made_up end
      if twin or was_pushed_lately(key, cell.rightful) then cell.tell = tell_made_up end
    end
  end
end

-- Gives the key the expiry that it would have had. Returns whether that has passed.
local function put_back_expiry(key, cell, losers)
  local expiry, known = expiry_text(key.expiry), cell or recall_cell(key, 'e')
  if cell then
    expiry = cell.rightful
    for _, version in ipairs(cell.versions) do
      if expiry and (version.used or 0) >= tonumber(expiry) then
        expiry, cell.is_stuck = cell.value, true  -- it would take others' later writes with it
      end
    end
  elseif key.expiry == NO_KEY then
    expiry = known.versions and add_up(known, known.versions)
      or not known.versions and key.head.last_expiry
  end
  local has_passed, exists = expiry and tonumber(expiry) <= now, call('EXISTS', key.name) == 1
  if exists and not has_passed then
    if expiry then call('PEXPIREAT', key.name, expiry) else call('PERSIST', key.name) end
  end
  if not exists then key.head.last_expiry = expiry end
  key.expiry = not exists and NO_KEY or tonumber(expiry) or -1
  if cell and cell.is_stuck then
    tell_unsure(cell, losers)
  elseif cell then
    tell_undone(cell, losers, expiry)
  end
  return exists and has_passed
end

local function take_out(key, cells, losers)
  local values, expiry = {}, nil
  for _, cell in ipairs(cells) do
    if cell.kind == 'e' then expiry = cell else values[#values + 1] = cell end
  end
  put_back(key, values)
  key.is_rewritten = key.is_rewritten or values[1] ~= nil
  for _, cell in ipairs(values) do
    if cell.is_stuck then
      tell_unsure(cell, losers)
    else
      tell_undone(cell, losers, cell.kind == 'l' and cell.rightful or fetch(cell))
    end
  end
  if put_back_expiry(key, expiry, losers) then
    call('DEL', key.name, key.copy)
    key.head.is_at_risk = nil
    note_lapse(key)
  end
end

-- How every cell ends, if the losers did something unknown to the key.
local function fate_after_unknown_acts(key, cell, losers)
  local tell
  for _, version in ipairs(cell and cell.versions or {}) do
    local was = losers[version.writer] and note_of(record_of(version.writer), key, '?')
    if was and was ~= fingerprint_of(key) then return tell_unsure end
    if was then tell = tell_made_up end
  end
  return tell
end

-- `cell.kept` are its versions without the losers', and `cell.rightful` is what those add up to.
local function open_written(key, name, writers, losers)
  local cell = open_cell(key, name)
  if cell.kind == 'l' and open_list(key) and cell.value and not call('ZSCORE', key.order, name) then
    -- A plain client has taken it, and may have acted on it.
    for _, writer in ipairs(writers) do note_left(writer, key.name, '?') end
    store(cell, nil)
  end
  cell.writers, cell.kept = writers, {}
  for _, version in ipairs(cell.versions or {}) do
    if not losers[version.writer] then cell.kept[#cell.kept + 1] = version end
  end
  cell.is_covered = #cell.kept == #(cell.versions or {})
  cell.rightful = add_up(cell, cell.kept)
  return cell
end

-- `written` has the losers who wrote each cell.
local function end_writes(key, written, losers, may_undo)
  local is_evicted = not key.is_changed and key.is_tracked ~= (call('EXISTS', key.versions) == 1)
  if is_evicted then
    call('DEL', key.versions)
    key.is_changed = true
  end
  local acts = written['?'] and open_written(key, '?', written['?'], losers)
  local tell_all = is_evicted and tell_unsure or fate_after_unknown_acts(key, acts, losers)
  if acts and tell_all == tell_unsure then
    tell_unsure(acts, losers)
  elseif acts then
    -- In events a string has this name too, and an undo takes out all that has one name.
    if tell_all or not written.s then tell_covered(acts) end
    if acts.versions then settle(acts, acts.kept) end
  end

  local going, staying, keeps_a_value = {}, {}, false
  for name, writers in pairs(written) do
    local cell = name ~= '?' and open_written(key, name, writers, losers)
    local tell = cell and (cell.kind ~= 'x' or is_evicted) and tell_all
    if tell then
      tell(cell, losers)
    elseif cell and cell.is_covered then
      tell_covered(cell)
    elseif cell then
      -- A stream takes no entry back.
      local goes = may_undo(cell) and not (cell.kind == 'x' and cell.rightful and not cell.value)
      keeps_a_value = keeps_a_value or not goes and cell.value and cell.kind ~= 'e'
      table.insert(goes and going or staying, cell)
    end
  end
  for at = keeps_a_value and #going or 0, 1, -1 do  -- a claim that stays must still expire
    if going[at].kind == 'e' then staying[#staying + 1] = table.remove(going, at) end
  end
  if going[1] then take_out(key, going, losers) end

  pair_entries(key, staying)
  for _, cell in ipairs(staying) do
    if cell.value == cell.rightful then
      tell_undone(cell, losers, cell.value)
    elseif cell.kind == 'e' then
      local is_left = key.expiry ~= NO_KEY and cell.digest ~= digest_in(cell, cell.rightful)
      local tell = is_left and tell_left or tell_made_up
      tell(cell, losers)
    else
      local tell = cell.tell or fate_of_counter(cell, losers) or tell_left
      tell(cell, losers)
    end
  end
end

local function is_claim(cell)
  for _, writer in ipairs(cell.writers) do
    if note_of(writer, cell.key, cell.name) == 'claimed' then return true end
  end
  return false
end

local function lose(branches, may_undo)
  local found, losers = with_descendants(branches, is_undecided), {}
  for _, branch in ipairs(found) do losers[branch.id] = true end
  for name, written in pairs(wrote.caught_up(found)) do
    end_writes(open_key(name), written, losers, may_undo)
  end
  for index = #found, 1, -1 do
    local branch = found[index]
    for _, reader in ipairs(call('SMEMBERS', P .. 'readers:' .. branch.id)) do
      if not losers[reader] and is_undecided(record_of(reader)) then
        call('HSET', P .. 'saw:' .. reader, 'lost:' .. branch.id, '')
      end
    end
    emit_outcome(branch, 'abort')
    decide(branch, 'lost')
    wrote.drop_notes(branch)
  end
end

return {lose = lose, is_claim = is_claim}
