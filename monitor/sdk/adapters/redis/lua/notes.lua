-- Other commands run outside the script, just as the application sent them. A note before or after
-- such a command tells the script about it. A note's first word is the command's name.

local notes = {}
local LOOK_MS = 60000

-- Words: a key, and "whole" if the command is known to read all of it.
function notes.reads(branch, words)
  local key = open_key(words[2])
  if words[1] == 'PFCOUNT' then return read_key(branch, key.name) end  -- it rewrites a cached sum
  if words[1] == 'LPOS' then note_look(branch, key, '') end  -- it asks whether an entry is there
  if type_of(key) == 'string' then
    return note_reads(branch, {open_cell(read_key(branch, key.name), 's')}, VALUE)
  end
  note_scan(branch, key.name, words[3] == 'whole' and VALUE or UNPROVEN)
end

-- Words: a key, and an id that the note after the command has too.
function notes.may_change(_, words)
  local key = open_key(words[2])
  -- If this was sent again, the command has already run.
  if request.is_late then return end
  local look = pack({fingerprint_of(key), key.expiry, type_of(key)})
  call('SET', P .. 'look:' .. words[3], look, 'PX', LOOK_MS)
end

local function is_read_only(name)
  for _, flag in ipairs((try({}, 'COMMAND', 'INFO', name)[1] or {})[3] or {}) do
    if flag.ok == 'readonly' then return true end
  end
end

function notes.may_have_changed(branch, words)
  local key, look = keys[words[2]] or load_key(words[2]), call('GETDEL', P .. 'look:' .. words[3])
  local was, expiry, old_type = unpack(look and unpacked(look) or {})
  if was and was == fingerprint_of(key) and expiry == key.expiry then return end
  if was or not is_read_only(words[1]) then
    key.expiry = expiry or key.expiry
    note_unknown(branch, key, was, old_type)
  end
end

function notes.has_no_keys(branch, words)
  if not branch then return end
  emit(branch, 'write', words[1], 'k')
  note_left(branch, words[1], 'k')
end

-- The cell of an entry that has gone since a blocking command got it, if its writer has not
-- survived. The second result says that the writer has lost, so that nothing can bring it back.
local function gone_cell(key, packed, value)
  if not packed then return end
  local name, versions = unpack(unpacked(packed))
  local cell, writer = recall_cell(key, name), record_of(versions[#versions].writer)
  if not cell.versions and (not writer or writer.state == 'survived') then return end
  local has_lost = not cell.versions and writer.state == 'lost'
  cell.versions = cell.versions or versions
  return holding(cell, value), has_lost
end

-- Returns whether the entry was known.
local function note_gone_pop(branch, key, entry, value)
  local cell, has_lost = gone_cell(key, call('LPOP', gone_key(key, entry)), value)
  if has_lost then note_read(branch, cell, VALUE) elseif cell then note_pop(branch, cell) end
  return cell
end

-- A pop that empties a key takes its expiry too, which a rollback must bring back. Words: a key.
function notes.may_pop(_, words)
  local expiry = call('PEXPIRETIME', words[2])
  if expiry > 0 then call('SET', P .. 'ended:expiry:' .. words[2], whole(expiry), 'PX', GONE_MS) end
end

local function popped_key(branch, name)
  local key = read_key(branch, name)
  if key.expiry == NO_KEY then
    key.expiry = tonumber(call('GETDEL', P .. 'ended:expiry:' .. name)) or NO_KEY
  end
  return key
end

local function note_late_pops(branch, key, side, values, growth)
  local list, is_behind = open_list(key, function(known, found)
    return found == growth and known.ends[side] == digest_of(values[1])
  end)
  for at = 1, #values do
    local value = values[is_behind and at or #values + 1 - at]
    if is_behind or not note_gone_pop(branch, key, digest_of(value), value) then
      if not is_behind then add_entry(key, side) end
      note_pop(branch, removed_entry(key, index_of_end(list, side), value))
    end
  end
  note_expiry(branch, key)
  return is_behind
end

-- Words: a key, the end, and the values.
function notes.popped_entries(branch, words)
  note_late_pops(branch, popped_key(branch, words[2]), words[3], {unpack(words, 4)}, 3 - #words)
end

-- Words: the source, the target, the end of each, and the value.
function notes.moved_entry(branch, words)
  local source, key = popped_key(branch, words[2]), open_key(words[3])
  local side, value = words[5], words[6]
  local is_behind = note_late_pops(branch, source, words[4], {value}, source == key and 0 or -1)
  if source ~= key then
    is_behind = select(2, open_list(key, function(_, found)
      return found == 1 and try(false, 'LINDEX', key.name, END_INDEX[side]) == value
    end))
  end
  if is_behind then return note_push(branch, key, side, value, true) end
  -- The entry has a position already, perhaps behind those of other consumers.
  local rank = side == 'L' and 1 or -1
  local equal = try({}, 'LPOS', key.name, value, 'RANK', rank, 'COUNT', 0, 'MAXLEN', MOST_STRAYS)
  for _, index in ipairs(equal) do
    if not recall_cell(key, (entry_at(key, index))).versions then
      local cell = rename_entry(key, index, new_entry_name())
      cell.is_moved = true
      return note_write(branch, cell, {}, value)
    end
  end
  note_unknown(branch, key)
end

-- Words: a key, and then each member with its score.
function notes.popped_scores(branch, words)
  local key = popped_key(branch, words[2])
  for at = 3, #words, 2 do
    local name, score = 'z' .. words[at], score_text(words[at + 1])
    if not note_gone_pop(branch, key, name, score) then
      note_pop(branch, open_cell(key, name, score))
    end
  end
  note_expiry(branch, key)
end

-- Words: a key, and the ids.
function notes.read_stream(branch, words)
  local key = open_key(words[2])
  emit(branch, 'scan', key.name)
  for at = 3, #words do
    local cell = open_cell(key, 'x' .. words[at])
    if not cell.value then
      cell = gone_cell(key, call('LINDEX', gone_key(key, words[at]), 0), words[at])
    end
    if cell and cell.versions then note_read(branch, cell, VALUE) end
  end
end

return notes
