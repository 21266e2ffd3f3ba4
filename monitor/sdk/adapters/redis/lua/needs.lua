-- Which of the script's optional parts this request needs. Redis runs all of a script's top level
-- at each call, and Lua is slow to make a function that uses many of the names above.

local is_old_format = call('EXISTS', P .. 'keys') == 1
local may_end_branches = request.action ~= 'run' or is_old_format
  or call('ZCOUNT', P .. 'leases', '-inf', whole(now)) > 0
local kinds = request.kinds or {}
local needs = {
  read_commands = kinds.read, write_commands = kinds.write, list_commands = kinds.list,
  notes = kinds.note, upgrade = is_old_format,
  writes = may_end_branches, losers = may_end_branches, outcomes = may_end_branches,
}

