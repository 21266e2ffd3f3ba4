-- The guard, and the actions that end branches. Each returns its result, and may return a status.

local actions, wrote = {}, writes()
local MOST_ENDED = 1000

-- The open branch that the writer's fate still hangs on, or else whether it has lost.
local function blocker_of(id, losing, is_sure)
  local writer = record_of(id)
  if writer and writer.state == 'lost' then return nil, true end
  while is_undecided(writer) and not writer.is_released do
    if losing[writer.id] then return nil, true end
    if writer.state == 'open' and not is_sure(writer) then return writer end
    writer = record_of(writer.parent)
  end
end

-- Why `branches` cannot commit as one set, once those in `losing` have been rolled back, and
-- those in `along` commit too.
local function objections_to(branches, losing, along)
  local same_fate, objections, is_cleared = {}, {}, true
  for _, branch in ipairs(branches) do
    is_cleared = is_cleared and branch.is_cleared
    while branch do same_fate[branch], branch = true, record_of(branch.parent) end
  end
  local function is_sure(branch) return is_cleared or same_fate[branch] or along[branch] end
  for _, reader in ipairs(with_descendants(branches, is_committed)) do
    local saw, count = P .. 'saw:' .. reader.id, 0
    local function fate_of(id)
      local blocker, has_lost = blocker_of(id, losing, is_sure)
      if has_lost or call('HEXISTS', saw, 'lost:' .. id) == 1 then return 'lost' end
      return blocker and 'undecided'
    end
    for _, packed in ipairs(call('HVALS', saw)) do
      local read = packed ~= '' and unpacked(packed)
      local writer, fate
      if read then
        count, writer, fate = count + 1, culprit_of(read, fate_of, read.only_presence)
      end
      objections[#objections + 1] = writer and {
        fate, writer[2], writer[3], reader.run, reader.name, read.key, read.cell, read.digest,
        read.is_unproven or false, reader = reader,
        blocker = fate == 'undecided' and blocker_of(writer[1], losing, is_sure),
      }
    end
    if count < (reader.reads or 0) then objections.forgetful = reader end
  end
  return objections
end

-- `branches` and the waiting branches that they rest on, if all those rest only on each other.
local function closed_set(branches)
  local groups, along, all = {}, {}, {}
  local function add(group)
    groups[#groups + 1] = group
    for _, branch in ipairs(group) do all[#all + 1], along[branch] = branch, true end
  end
  add(branches)
  for _, group in ipairs(groups) do
    repeat
      local objections = objections_to(group, {}, along)
      if objections.forgetful then return end
      for _, objection in ipairs(objections) do
        local blocker, its_group = objection.blocker, {}
        if not (blocker and blocker.waits_with) then return end
        for at, id in ipairs(along[blocker] and {} or blocker.waits_with) do
          its_group[at] = record_of(id)
          if not is_undecided(its_group[at]) then return end
        end
        add(its_group)
      end
    until not objections[1]
  end
  return all
end

local function make_writes_final(branch)
  local writers = {[branch.id] = true}
  for name, written in pairs(wrote.caught_up({branch})) do
    for cell in pairs(written) do make_final(open_cell(open_key(name), cell), writers) end
  end
  wrote.drop_notes(branch)
end

local function commit(branches)
  local final = {}
  for _, branch in ipairs(branches) do
    if branch.state == 'open' then
      -- A key that has lapsed is a delete of its own, which must come before its commit.
      for name in pairs(wrote.written_by({branch})) do open_key(name) end
      emit_outcome(branch, 'commit')
      branch.state, branch.waits_with = 'committed', nil
      call('ZREM', P .. 'leases', branch.id)
      -- Only its own process knows all that the event must say.
      if not branch.is_asking then branch.unsent = table.remove(events) end
      if not is_undecided(record_of(branch.parent)) then final[#final + 1] = branch end
    end
  end
  local survivors = with_descendants(final, is_committed)
  for index = #survivors, 1, -1 do
    local branch = survivors[index]
    make_writes_final(branch)
    decide(branch, 'survived')
    if branch.unsent then  -- its record must outlast any number of others
      call('ZREM', P .. 'ended', branch.id)
      call('ZADD', P .. 'leases', whole(now + request.away), branch.id)
    end
  end
end

local function forget_ended()
  local ended = P .. 'ended'
  local old = call('ZCOUNT', ended, '-inf', whole(now - KEEP_ENDED_MS))
  local oldest = call('ZPOPMIN', ended, math.max(old, call('ZCARD', ended) - MOST_ENDED))
  for index = 1, #oldest, 2 do call('HDEL', P .. 'branches', oldest[index]) end
end

function actions.end_abandoned(branch)
  if not branch.is_observed then
    -- Its process may have paid for what it claimed, and another would pay again.
    local losing = losers()
    losing.lose({branch}, function(cell) return not losing.is_claim(cell) end)
    warn('abandoned', branch.run, branch.name)
    return
  end
  for _, each in ipairs(with_descendants({branch}, is_committed)) do
    make_writes_final(each)
    note_gap(each, 'it was silent for longer than its lease, so its earlier writes were let go')
    each.is_released = true
    retire(each)
  end
end

function actions.list_writes(branches)
  local rows, is_claim = {}, losers().is_claim
  for name, written in pairs(wrote.caught_up(with_descendants(branches, is_undecided))) do
    for cell, writers in pairs(written) do
      for _, writer in ipairs(writers) do
        local written = {key = open_key(name), name = cell, writers = {writer}}
        local was_read = cell ~= 'e' and has_looked_at(writer, written) or false
        rows[#rows + 1] = {writer.id, name, cell, is_claim(written), was_read}
      end
    end
  end
  return rows
end

local function end_as_losers(branches, may_undo)
  local undecided, status = {}, nil
  for _, branch in ipairs(branches) do
    if is_undecided(branch) then undecided[#undecided + 1] = branch end
    if branch.state == 'survived' then status = 'survived' end
  end
  losers().lose(undecided, may_undo)
  forget_ended()
  return {}, status
end

function actions.abort(branches)
  return end_as_losers(branches, function() return false end)
end

-- After the request, ARGV has the key and the cell of each write that is to stay.
function actions.roll_back(branches)
  local stays = {}
  for at = 2, #ARGV, 2 do stays[pack({ARGV[at], ARGV[at + 1]})] = true end
  return end_as_losers(branches, function(cell)
    return not stays[pack({cell.key.name, cell.name})]
  end)
end

function actions.check(branches)
  local losing = {}
  for _, id in ipairs(request.ids) do losing[id] = true end
  local objections = objections_to(branches, losing, {})
  return objections, objections.forgetful and 'forgotten'
end

-- With `has_other_stores` it only says whether they may commit. If any of a closed set has other
-- stores to commit first, all of it is cleared instead, and each process then commits its own.
function actions.commit(branches)
  local objections, status = actions.check(branches)
  local together = not status and (not objections[1] and branches or closed_set(branches))
  if together then
    local is_put_off = request.has_other_stores
    for _, branch in ipairs(together) do
      is_put_off = is_put_off or branch.waits_with and branch.has_other_stores
    end
    for _, branch in ipairs(is_put_off and objections[1] and together or {}) do
      branch.is_cleared, branch.waits_with, changed[branch.id] = true, nil, true
    end
    if not request.has_other_stores then commit(is_put_off and branches or together) end
    forget_ended()
    return {}
  end
  local ids = {}
  for at, branch in ipairs(branches) do ids[at] = branch.id end
  for _, branch in ipairs(request.is_waiting and branches or {}) do
    branch.waits_with, branch.has_other_stores = ids, request.has_other_stores
    changed[branch.id] = true
  end
  return objections, status
end

function actions.force_commit(branches)
  local objections = actions.check(branches)
  note_gap(objections.forgetful, 'Redis has lost its bookkeeping')
  for _, objection in ipairs(objections) do
    if objection[1] == 'lost' and objection[9] then
      note_gap(objection.reader, 'a command of its may have read what a loser wrote')
    end
  end
  commit(branches)
  forget_ended()
  return objections
end

return actions
