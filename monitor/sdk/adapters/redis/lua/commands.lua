-- What the commands share. Each command that is followed has a function of the caller and the
-- command's words, which runs it and returns its reply. followed.py says which takes which.

local has_run, last_reply

local function run(words)
  has_run, last_reply = true, redis.pcall(unpack(words))
  return last_reply
end

local function option(words, first, name)
  for index = first, #words do
    if words[index]:upper() == name then return words[index + 1] or '' end
  end
end

local function read_key(branch, name)
  local key = open_key(name)
  note_unknown_acts(branch, key)
  return key
end

-- The cells of one kind that some of the words name, each once.
local function named(key, kind, words, first, last, step)
  local cells, seen = {}, {}
  for index = first, last or #words, step or 1 do
    local word = words[index]
    if not seen[word] then cells[#cells + 1], seen[word] = open_cell(key, kind .. word), true end
  end
  return cells
end

local CELL_KINDS = {H = 'f', S = 'm', Z = 'z', X = 'x'}

local function members(key, words, last, step)
  return named(key, CELL_KINDS[words[1]:sub(1, 1)], words, 3, last, step)
end

-- A read of many cells is reported as a look at them all, and a read of each that is undecided
-- and `matters`.
local function note_scan(branch, name, how, matters, names)
  local key = read_key(branch, name)
  emit(branch, 'scan', name)
  -- A look at a whole hash has missed each field that is not in it.
  if branch then note_look(branch, key, '', key.expiry ~= NO_KEY and type_of(key) ~= 'hash') end
  for _, cell in ipairs(undecided_cells(branch, key, names)) do
    if not matters or matters(cell) then note_reads(branch, {cell}, how) end
  end
end

-- A pop reads what it takes, and nothing else, so that the consumers of a queue are independent.
local function note_pop(branch, cell)
  note_read(branch, cell, VALUE)
  note_write(branch, cell, {}, false)
end

-- What a pop returned, as a list. An outsider that finds nothing will only ask again.
local function popped(branch, key, reply)
  local taken = type(reply) == 'string' and {reply} or not has_failed(reply) and reply or {}
  if branch and not taken[1] then note_existence(branch, key) end
  if #taken <= MOST_CELLS then return taken end
  note_unknown(branch, key)
  return {}
end

