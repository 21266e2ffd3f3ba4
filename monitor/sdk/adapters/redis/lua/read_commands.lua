-- The commands that only read.

local commands = {}

local function matching(command, key, pattern)
  local found, cursor = {}, '0'
  repeat
    local page = call(command, key, cursor, 'MATCH', pattern, 'COUNT', 1000)
    cursor = page[1]
    for index = 1, #page[2], 2 do found[#found + 1] = page[2][index] end
  until cursor == '0'
  return found
end

function commands.get(branch, words)
  for index = 2, words[1] == 'MGET' and #words or 2 do
    note_reads(branch, {open_cell(read_key(branch, words[index]), 's')}, VALUE)
  end
  return run(words)
end

function commands.get_members(branch, words)
  note_reads(branch, members(read_key(branch, words[2]), words), VALUE)
  return run(words)
end

function commands.has_field(branch, words)
  note_reads(branch, members(read_key(branch, words[2]), words), PRESENCE)
  return run(words)
end

function commands.all(branch, words)
  note_scan(branch, words[2], VALUE)
  return run(words)
end

function commands.names(branch, words)
  note_scan(branch, words[2], PRESENCE)
  return run(words)
end

function commands.scan_members(branch, words)
  local pattern = CELL_KINDS[words[1]:sub(1, 1)] .. (option(words, 4, 'MATCH') or '*')
  note_scan(branch, words[2], VALUE, nil, matching('HSCAN', open_key(words[2]).versions, pattern))
  return run(words)
end

function commands.range(branch, words)
  local first, last = tonumber(words[3]), tonumber(words[4] or words[3])
  local length = try(false, 'LLEN', words[2])
  -- An entry also moves those that are counted past it.
  local function matters(cell)
    local index = cell.position and index_of(cell.key, cell.position)
    return not (index and (first >= 0 and last >= 0 and index > last
      or first < 0 and last < 0 and index + (cell.value and 1 or 0) <= length + first))
  end
  if first and last and length then note_scan(branch, words[2], VALUE, matters) end
  return run(words)
end

-- The scores that a member must have had, to show in the reply or to move those that do.
local function scores_in_view(words)
  local name, from, to = words[1], tonumber(words[3]), tonumber(words[4])
  local is_reversed = name:find('^ZREV') or option(words, 5, 'REV')
  if name == 'ZCOUNT' or name:find('BYSCORE') or option(words, 5, 'BYSCORE') then
    from, to = tonumber((words[3]:gsub('^%(', ''))), tonumber((words[4]:gsub('^%(', '')))
    if from and to then return math.min(from, to), math.max(from, to) end
  elseif from and to and from >= 0 and to >= 0 then
    local command = is_reversed and 'ZREVRANGE' or 'ZRANGE'
    local edge = tonumber(try({}, command, words[2], words[4], words[4], 'WITHSCORES')[2])
    if edge then return is_reversed and edge or -math.huge, is_reversed and math.huge or edge end
  end
  return -math.huge, math.huge
end

function commands.scores(branch, words)
  local from, to = scores_in_view(words)
  note_scan(branch, words[2], VALUE, function(cell)
    for _, version in ipairs(cell.versions) do
      local score = tonumber(version.value)
      if version.delta or score and score >= from and score <= to then return true end
    end
  end)
  return run(words)
end

function commands.entries(branch, words)
  local reply, names = run(words), {}
  for at, entry in ipairs(has_failed(reply) and {} or reply) do names[at] = 'x' .. entry[1] end
  note_scan(branch, words[2], VALUE, nil, names)
  return reply
end

function commands.exists(branch, words)
  for index = 2, #words do
    local key = read_key(branch, words[index])
    -- TYPE is asked to be careful, and claims nothing.
    if key.expiry == NO_KEY and words[1] == 'EXISTS' then note_look(branch, key, '') end
    note_existence(branch, key)
  end
  return run(words)
end

function commands.expiry(branch, words)
  local key = read_key(branch, words[2])
  local cell = key.expiry ~= NO_KEY and open_cell(key, 'e')
  if not cell then note_look(branch, key, '') end
  note_existence(branch, key)
  if cell and cell.versions then note_read(branch, cell, VALUE) end
  return run(words)
end

local function without_bookkeeping(names)
  local shown = {}
  for _, name in ipairs(names) do
    if name:sub(1, #request.bookkeeping) ~= request.bookkeeping then shown[#shown + 1] = name end
  end
  return shown
end

function commands.scan(branch, words)
  local is_paged = words[1] == 'SCAN'
  local pattern = is_paged and (option(words, 3, 'MATCH') or '*') or words[2]
  emit(branch, 'scan')
  note_search(branch, pattern)
  for _, name in ipairs(matching('HSCAN', P .. 'heads', pattern)) do
    note_existence(branch, open_key(name))
  end
  local reply = run(words)
  if has_failed(reply) then return reply end
  return is_paged and {reply[1], without_bookkeeping(reply[2])} or without_bookkeeping(reply)
end

local MOST_COUNTED = 10000  -- to go through more keys would hold Redis up

function commands.count_keys(_, words)
  local count = run(words)
  local names = not has_failed(count) and count <= MOST_COUNTED and try(false, 'KEYS', '*')
  return names and #without_bookkeeping(names) or count
end

function commands.random_key(_, words)
  for _ = 1, 100 do
    local name = run(words)
    if type(name) ~= 'string' or without_bookkeeping({name})[1] then return name end
  end
  -- Nearly all keys are bookkeeping, so the application has few.
  local cursor = '0'
  repeat
    local page = call('SCAN', cursor, 'COUNT', 1000)
    local names = without_bookkeeping(page[2])
    if names[1] then return names[seq % #names + 1] end
    cursor = page[1]
  until cursor == '0'
end

return commands
