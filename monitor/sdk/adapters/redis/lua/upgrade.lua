-- Format 1 had the set `keys`, and a hash cells:KEY for each. Versions carried the key's expiry.
-- Equal entries that were pushed at one end of a list shared a cell, "L" or "R" and their digest.

local function upgrade_pushes(key, name, pushes)
  local from_right = name:sub(1, 1) == 'R'
  local rank = from_right and -1 or 1
  local found = try({}, 'LPOS', key.name, pushes[1].value, 'RANK', rank, 'COUNT', #pushes)
  open_list(key)
  for at, push in ipairs(pushes) do
    local writer, index = record_of(push.writer), found[#pushes - at + 1]
    local entry = 'l' .. push.entry:sub(2)
    if writer then call('SREM', P .. 'wrote:' .. writer.id, pack({key.name, name})) end
    note_writer(writer, key, entry)
    if writer and index then
      add_version(writer, rename_entry(key, index, entry), {value = push.value, told = name:sub(2)})
    end
  end
end

-- The worker has not heard of these writes yet.
local function upgrade_expiry(key, versions)
  local cell = holding(recall_cell(key, 'e'), expiry_text(versions[1].expiry))
  for at = 2, cell.versions and 0 or #versions do
    local expiry = expiry_text(versions[at].expiry)
    if expiry ~= cell.value or cell.versions and not versions[at].inherits then
      note_write(record_of(versions[at].writer), cell, {}, expiry)
    end
  end
end

for _, name in ipairs(call('SMEMBERS', P .. 'keys')) do
  local key, cells = load_key(name), call('HGETALL', P .. 'cells:' .. name)
  for at = 1, #cells, 2 do
    local cell, versions = cells[at], unpacked(cells[at + 1])
    if cell:find('^[LR]') then
      upgrade_pushes(key, cell, versions)
    else
      store(recall_cell(key, cell), versions)
      upgrade_expiry(key, versions)
      key.head.was_absent = key.head.was_absent or versions[1].expiry == NO_KEY
      key.head.expiry = key.expiry == NO_KEY and versions[#versions].expiry or nil
    end
  end
  key.head.writer, key.is_changed = 'several', true
  catch_up(key)
  call('DEL', P .. 'cells:' .. name)
end
call('DEL', P .. 'keys')
