-- The commands that write a list's entries.

local commands = {}

function commands.push(branch, words)
  local key = open_key(words[2])
  if words[1]:find('X$') then note_existence(branch, key) end
  open_list(key)
  local reply = run(words)
  if has_failed(reply) or reply == 0 then return reply end
  for index = 3, #words do note_push(branch, key, words[1]:sub(1, 1), words[index]) end
  note_expiry(branch, key)
  return reply
end

local function pop(branch, words, side)
  local key = read_key(branch, words[2])
  local list = open_list(key)
  for _, value in ipairs(popped(branch, key, run(words))) do
    note_pop(branch, removed_entry(key, index_of_end(list, side), value))
  end
  return key
end

function commands.pop(branch, words)
  note_expiry(branch, pop(branch, words, words[1]:sub(1, 1)))
  return last_reply
end

function commands.move_entry(branch, words)
  local target = open_key(words[3])
  open_list(target)
  local source = pop(branch, words, (words[4] or 'R'):sub(1, 1):upper())
  if type(last_reply) == 'string' then
    note_push(branch, target, (words[5] or 'L'):sub(1, 1):upper(), last_reply, true)
    note_expiry(branch, source)
    note_expiry(branch, target)
  end
  return last_reply
end

-- Runs a command that removes the `doomed` entries: {index, value}, from the last to the first.
local function remove_entries(branch, words, key, doomed)
  local reply = run(words)
  if has_failed(reply) then return reply end
  if not doomed then
    note_unknown(branch, key)
    return reply
  end
  for _, each in ipairs(doomed) do
    note_write(branch, removed_entry(key, each[1], each[2]), {}, false)
  end
  note_expiry(branch, key)
  return reply
end

function commands.trim(branch, words)
  local key, first, last = open_key(words[2]), exact(words[3]), exact(words[4])
  local length, doomed = open_list(key).length, {}
  if not (first and last) then return remove_entries(branch, words, key, nil) end
  first = math.min(math.max(first < 0 and length + first or first, 0), length)
  last = math.max(math.min(last < 0 and length + last or last, length - 1), first - 1)
  if not can_follow(branch, key, length - (last - first + 1)) then
    return remove_entries(branch, words, key, nil)
  end
  local right = try({}, 'LRANGE', key.name, last + 1, -1)
  for at = #right, 1, -1 do doomed[#doomed + 1] = {last + at, right[at]} end
  for _, value in ipairs(first > 0 and call('LRANGE', key.name, 0, first - 1) or {}) do
    doomed[#doomed + 1] = {0, value}
  end
  return remove_entries(branch, words, key, doomed)
end

function commands.remove_equal(branch, words)
  local key, count, doomed = open_key(words[2]), exact(words[3]) or 0, {}
  local length, rank = open_list(key).length, count < 0 and -1 or 1
  local found = try({}, 'LPOS', key.name, words[4], 'RANK', rank, 'COUNT', whole(math.abs(count)))
  table.sort(found, function(one, other) return one > other end)
  for at, index in ipairs(found) do
    if not can_follow(branch, key, math.max(at, math.min(index, length - index))) then
      return remove_entries(branch, words, key, nil)
    end
    doomed[at] = {index, words[4]}
  end
  return remove_entries(branch, words, key, doomed)
end

return commands
