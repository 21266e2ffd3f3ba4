-- A list's entries have no names, so each gets a position that is never used again: one beyond
-- the furthest so far, at the end that it was pushed at. A popped entry keeps its position, which
-- says where a rollback must put it back.
--
-- The entries that were there when the bookkeeping began are a block, from `low` to `high`, and
-- cost nothing. The others are members of order:KEY, named as their cells, with their positions
-- as scores. `L` and `R` are the furthest positions so far.

local MOST_CELLS = 7000  -- Redis serves nobody else while the script goes through them
local MOST_STRAYS = 200  -- how far from an end a plain client's pushes are looked through
local OTHER_END, END_INDEX = {L = 'R', R = 'L'}, {L = 0, R = -1}

local first_seq, names_given = seq, 0

local function new_entry_name()
  names_given = names_given + 1
  return 'l' .. whole(first_seq) .. '.' .. names_given
end

local function block_size(list)
  return list.high - list.low + 1
end

-- How many entries come before that position.
local function index_of(key, position)
  local list = key.list
  local members = call('ZCOUNT', key.order, '-inf', '(' .. position)
  return members + (position > list.high and block_size(list) or 0)
end

-- The name and position of an entry. One in the block gets a new name.
local function entry_at(key, index)
  local list = key.list
  local into_block = index - call('ZCOUNT', key.order, '-inf', '(' .. list.low)
  if into_block >= 0 and into_block < block_size(list) then
    return new_entry_name(), list.low + into_block
  end
  if into_block >= 0 then index = index - block_size(list) end
  local found = call('ZRANGE', key.order, index, index, 'WITHSCORES')
  return found[1], tonumber(found[2])
end

local function add_entry(key, side)
  local list, name = key.list, new_entry_name()
  list[side], list.length = list[side] + (side == 'L' and -1 or 1), list.length + 1
  call('ZADD', key.order, list[side], name)
  return name, list[side]
end

local function remove_entry(key, index)
  local list, name, position = key.list, entry_at(key, index)
  if position < list.low or position > list.high then
    call('ZREM', key.order, name)
  elseif position - list.low < list.high - position then
    for each = list.low, position - 1 do call('ZADD', key.order, each, new_entry_name()) end
    list.low = position + 1
  else
    for each = position + 1, list.high do call('ZADD', key.order, each, new_entry_name()) end
    list.high = position - 1
  end
  list.length = list.length - 1
  return name, position
end

local function index_of_end(list, side)
  return side == 'L' and 0 or list.length - 1
end

local function entry_cell(key, name, position, value)
  local cell = open_cell(key, name, value)
  cell.position = position
  return cell
end

-- The cell of an entry that is in the list, as it was before its push.
local function rename_entry(key, index, name)
  local _, position = remove_entry(key, index)
  call('ZADD', key.order, position, name)
  key.list.length = key.list.length + 1
  return entry_cell(key, name, position)
end

local function note_taken_unseen(key, name)
  local cell = recall_cell(key, name)
  if cell.versions then remember_gone(cell, cell.digest) end
end

-- Whatever the list holds becomes one block.
local function start_order(key, length)
  local list = key.list
  call('DEL', key.order)
  list.low, list.high, list.length = list.R + 1, list.R + length, length
  list.R = list.high
end

-- How many entries lie beyond the one that was at that end, if it is still there.
local function strays_at(key, side, length)
  for count = 0, math.min(length, MOST_STRAYS) - 1 do
    local value = call('LINDEX', key.name, side == 'L' and count or -1 - count)
    if digest_of(value) == key.list.ends[side] then return count end
  end
end

-- Catches up with the pushes and pops of plain clients and of blocking commands.
local function realign(key, length)
  local list = key.list
  local side, strays = list.pushed_at, strays_at(key, list.pushed_at, length)
  if not strays then side, strays = OTHER_END[side], strays_at(key, OTHER_END[side], length) end
  local other, growth = OTHER_END[side], length - list.length - (strays or 0)
  if not strays or math.abs(growth) > MOST_CELLS then
    for _, name in ipairs(call('ZRANGE', key.order, 0, -1)) do note_taken_unseen(key, name) end
    return start_order(key, length)
  end
  for _ = 1, -growth do note_taken_unseen(key, (remove_entry(key, index_of_end(list, other)))) end
  for _ = 1, growth do add_entry(key, other) end
  for _ = 1, strays do add_entry(key, side) end
end

-- Call it before a command changes the list, or else give a test of whether that command is all
-- that has changed it. If so, the second result says that the positions are as they were before.
local function open_list(key, explains)
  if key.list then return key.list end
  local length, known = try(0, 'LLEN', key.name), key.head.list
  key.list = known or {L = 1, R = length, low = 1, high = length, length = length, pushed_at = 'R'}
  key.head.list, key.is_changed = key.list, true
  if known and explains and explains(known, length - known.length) then return known, true end
  if known then realign(key, length) end
  return key.list
end

local function close_list(key)
  key.list.ends = {}
  for side, index in pairs(END_INDEX) do
    key.list.ends[side] = digest_of(try(false, 'LINDEX', key.name, index))
  end
end

local function note_push(branch, key, side, value, is_moved)
  local cell = entry_cell(key, add_entry(key, side))
  key.list.pushed_at, cell.is_moved = side, is_moved
  -- A push's reply is the list's length, which tells an application that it came first.
  cell.reply_says_if_new = request.undoes_itself and key.expiry == NO_KEY
  note_write(branch, cell, {}, value)
end

-- The cell of an entry that a command has just removed.
local function removed_entry(key, index, value)
  local name, position = remove_entry(key, index)
  return entry_cell(key, name, position, value)
end

local function push_all(key, side, values)
  for first = 1, #values, MOST_CELLS do
    call(side .. 'PUSH', key.name, unpack(values, first, math.min(first + MOST_CELLS - 1, #values)))
  end
end

-- Rewrites one end of the list, as far in as the deepest of `cells`. Each has its `index`, and is
-- to be taken out if it has a value, or else put in before that index.
local function rewrite_end(key, side, cells)
  local first = side == 'L' and 0 or cells[1].index
  local last = side == 'L' and cells[#cells].index or -1
  local old, new, done = call('LRANGE', key.name, first, last), {}, 0
  for _, cell in ipairs(cells) do
    for at = done + 1, cell.index - first do new[#new + 1], done = old[at], at end
    if not cell.value then
      new[#new + 1] = cell.rightful
      call('ZADD', key.order, cell.position, cell.name)
    elseif old[done + 1] == cell.value then
      done = done + 1
      call('ZREM', key.order, cell.name)
    else
      cell.is_stuck = true  -- a plain client has moved it
    end
  end
  for at = done + 1, #old do new[#new + 1] = old[at] end
  if side == 'L' then
    for at = 1, #new / 2 do new[at], new[#new + 1 - at] = new[#new + 1 - at], new[at] end
  end
  if old[1] then call(side .. 'POP', key.name, #old) end
  push_all(key, side, new)
  key.list.length = key.list.length + #new - #old
end

-- Gives entries their `rightful` values in one pass from each end, whatever their number.
local function put_entries(key, cells)
  local middle, ends = key.list.length / 2, {L = {}, R = {}}
  table.sort(cells, function(one, other) return one.position < other.position end)
  for _, cell in ipairs(cells) do
    cell.index = index_of(key, cell.position)
    table.insert(ends[cell.index < middle and 'L' or 'R'], cell)
  end
  for _, side in ipairs({'R', 'L'}) do
    if ends[side][1] then rewrite_end(key, side, ends[side]) end
  end
end

