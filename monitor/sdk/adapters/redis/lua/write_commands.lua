-- The commands that write anything but a list's entries.

local commands = {}

local function prepare(cells)
  for _, cell in ipairs(cells or {}) do cell.field_expiry = field_expiry_of(cell) end
  return cells
end

-- Runs a command that writes these cells of one key. `delta` is what it adds to each.
local function write(branch, words, key, cells, delta, is_float)
  prepare(cells)
  local reply = run(words)
  if has_failed(reply) or not cells[1] then return reply end
  for _, cell in ipairs(cells) do
    local outside = delta and not branch and tonumber(delta) or nil
    note_write(branch, cell, {delta = delta, is_float = is_float, outside = outside})
  end
  note_expiry(branch, key)
  return reply
end

-- Runs a command that removes all of each key that it names, and may put a string there.
local function replace(branch, words, last, step, is_string, keeps_expiry)
  local found, seen = {}, {}
  for index = 2, last, step do
    local key = open_key(words[index])
    local cells = not seen[key] and prepare(whole_key(branch, key))
    local has_string = not is_string
    for _, cell in ipairs(cells or {}) do has_string = has_string or cell.name == 's' end
    if cells and not has_string then cells[#cells + 1] = open_cell(key, 's') end
    if not seen[key] then found[#found + 1], seen[key] = {key = key, cells = cells}, true end
  end
  local reply = run(words)
  for _, each in ipairs(has_failed(reply) and {} or found) do
    note_replaced(branch, each.key, each.cells, not keeps_expiry and {} or nil)
  end
  return reply
end

local function is_there(branch, name)
  local key = read_key(branch, name)
  note_existence(branch, key)
  if key.expiry == NO_KEY then note_look(branch, key, 's') end
  return key.expiry ~= NO_KEY
end

function commands.set(branch, words)
  local name = words[1]
  local function has(word) return name == 'SET' and option(words, 4, word) end
  if name == 'GETSET' or has('GET') then
    note_reads(branch, {open_cell(read_key(branch, words[2]), 's')}, VALUE)
  end
  if (name == 'SETNX' or has('NX')) and is_there(branch, words[2])
    or has('XX') and not is_there(branch, words[2]) then
    return run(words)
  end
  return replace(branch, words, 2, 1, true, has('KEEPTTL'))
end

function commands.set_many(branch, words)
  for index = 2, words[1] == 'MSETNX' and #words or 0, 2 do
    if is_there(branch, words[index]) then return run(words) end
  end
  return replace(branch, words, #words, 2, true)
end

function commands.delete(branch, words)
  return replace(branch, words, #words, 1)
end

function commands.take(branch, words)
  local cell = open_cell(read_key(branch, words[2]), 's')
  note_reads(branch, {cell}, VALUE)
  return cell.value and replace(branch, words, 2, 1) or not cell.value and run(words)
end

local function set_expiry(branch, words, unit, amount)
  local key, at = open_key(words[2]), tonumber(amount)
  at = at and at * (unit:find('^P') and 1 or 1000) + (unit:find('AT$') and 0 or now)
  local version = {value = at and whole(at)}
  for _, only in ipairs(words[1] == 'GETEX' and {} or {'XX', 'NX', 'GT', 'LT'}) do
    if option(words, 4, only) then version.only = only end
  end
  if key.expiry == NO_KEY then note_existence(branch, key) end
  local cells = at and at <= now and prepare(whole_key(branch, key))
  local reply = run(words)
  if has_failed(reply) or key.expiry == NO_KEY then return reply end
  if call('EXISTS', key.name) == 0 then
    note_replaced(branch, key, cells or nil, {})
  else
    if version.only and key.expiry ~= call('PEXPIRETIME', key.name) then
      version.value = expiry_text(call('PEXPIRETIME', key.name))  -- to the millisecond
    end
    note_expiry(branch, key, version)
  end
  return reply
end

function commands.expire(branch, words)
  return set_expiry(branch, words, words[1], words[3])
end

function commands.get_expiring(branch, words)
  note_reads(branch, {open_cell(read_key(branch, words[2]), 's')}, VALUE)
  return words[3] and set_expiry(branch, words, words[3]:upper(), words[4])
    or not has_run and run(words)
end

-- The reply says whether a member was new, which is how applications tell a first time.
local function as_claims(cells)
  for _, cell in ipairs(cells) do cell.reply_says_if_new = true end
  return cells
end

function commands.set_fields(branch, words)
  local key = open_key(words[2])
  local cells = members(key, words, nil, 2)
  if request.undoes_itself and words[1] == 'HSET' then as_claims(cells) end
  return write(branch, words, key, cells)
end

function commands.set_new_field(branch, words)
  local key = read_key(branch, words[2])
  local cells = members(key, words, 3)
  note_reads(branch, cells, PRESENCE)
  return write(branch, words, key, cells[1].value and {} or cells)
end

function commands.add_members(branch, words)
  local key = open_key(words[2])
  return write(branch, words, key, as_claims(members(key, words)))
end

function commands.remove_members(branch, words)
  local key = open_key(words[2])
  return write(branch, words, key, members(key, words))
end

function commands.remove_scores(branch, words)
  local key, peek = open_key(words[2]), words[1]:gsub('REM', ''):gsub('BYRANK', '')
  local names = try({}, peek, words[2], words[3], words[4])
  if can_follow(branch, key, #names) then
    return write(branch, words, key, named(key, 'z', names, 1))
  end
  run(words)
  note_unknown(branch, key)
  return last_reply
end

-- Whether it takes back exactly what an undecided branch has added.
local function gives_back(cell, delta)
  for _, version in ipairs(cell.versions or {}) do
    if version.writer and version.delta and -version.delta == tonumber(delta) then return true end
  end
end

local function add(branch, words, cell, delta, is_float, is_ignored)
  if not (is_ignored or not branch and gives_back(cell, delta)) then
    note_unknown_acts(branch, cell.key)
    note_reads(branch, {cell}, VALUE)  -- the reply is the sum
  end
  return write(branch, words, cell.key, {cell}, delta, is_float)
end

function commands.count(branch, words, is_ignored)
  local name, key = words[1], open_key(words[2])
  if name == 'ZINCRBY' then
    return add(branch, words, open_cell(key, 'z' .. words[4]), words[3], true, is_ignored)
  end
  local is_field = name:sub(1, 1) == 'H'
  local cell = open_cell(key, is_field and 'f' .. words[3] or 's')
  local delta = words[is_field and 4 or 3] or '1'
  if name:sub(1, 1) == 'D' and delta ~= '0' then
    delta = delta:sub(1, 1) == '-' and delta:sub(2) or '-' .. delta
  end
  local reply = add(branch, words, cell, delta, name:find('FLOAT') and true, is_ignored)
  return has_failed(reply) and reply or cell.value  -- as text, since Lua would round a large one
end

local ZADD_OPTIONS = {NX = true, XX = true, GT = true, LT = true, CH = true, INCR = true}

function commands.add_scores(branch, words, is_ignored)
  local key, first, has = open_key(words[2]), 3, {}
  while ZADD_OPTIONS[(words[first] or ''):upper()] do
    has[words[first]:upper()], first = true, first + 1
  end
  local cells, compares = named(key, 'z', words, first + 1, nil, 2), has.GT or has.LT
  if not (compares or has.NX or has.XX) then
    if not (has.INCR and cells[1]) then return write(branch, words, key, as_claims(cells)) end
    return add(branch, words, cells[1], words[first], true, is_ignored)
  end
  note_unknown_acts(branch, key)
  note_reads(branch, cells, (compares or has.INCR) and VALUE or PRESENCE)
  local reply = run(words)
  for _, cell in ipairs(has_failed(reply) and {} or cells) do
    local is_written = fetch(cell) ~= cell.value or has.XX and cell.value and not compares
    if is_written then note_write(branch, cell, {}) end
  end
  note_expiry(branch, key)
  return reply
end

function commands.move_member(branch, words)
  local source, target = read_key(branch, words[2]), open_key(words[3])
  local from, to = open_cell(source, 'm' .. words[4]), open_cell(target, 'm' .. words[4])
  note_reads(branch, {from}, VALUE)
  to.is_moved = true
  if run(words) == 1 and source ~= target then
    for _, cell in ipairs({from, to}) do
      note_write(branch, cell, {})
      note_expiry(branch, cell.key)
    end
  end
  return last_reply
end

function commands.pop_members(branch, words)
  local key = read_key(branch, words[2])
  local taken, kind = popped(branch, key, run(words)), CELL_KINDS[words[1]:sub(1, 1)]
  for at = 1, #taken, kind == 'z' and 2 or 1 do
    local value = kind == 'z' and score_text(taken[at + 1]) or 'member'
    note_pop(branch, open_cell(key, kind .. taken[at], value))
  end
  note_expiry(branch, key)
  return last_reply
end

-- XADD and XTRIM. What they trim cannot be put back.
function commands.append(branch, words)
  local key = open_key(words[2])
  local length, reply = try(0, 'XLEN', key.name), run(words)
  if type(reply) == 'string' then
    if key.expiry == NO_KEY then key.head.was_absent = true end
    note_write(branch, holding(recall_cell(key, 'x' .. reply), false), {}, reply)
    note_expiry(branch, key)
    length = length + 1
  end
  if try(0, 'XLEN', key.name) < length then note_unknown(branch, key) end
  return reply
end

function commands.publish(branch, words)
  if not has_failed(run(words)) and branch then
    emit(branch, 'write', words[2], 'p')
    note_left(branch, words[2], 'p')
  end
  return last_reply
end

return commands
