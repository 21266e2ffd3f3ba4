-- Leases, and the request itself. The reply is {events, status, result, warnings}, and
-- then an empty map, whose form shows the client which protocol it speaks.

local MOST_AT_ONCE = 16

-- Redis refuses a script's writes for want of memory only until one has gone through. So the
-- bookkeeping goes on when Redis is full, and the application's commands fail as they would alone.
local refusal = has_failed(redis.pcall('SETRANGE', P .. 'scratch', 0, ''))
local is_full = refusal and refusal:find('OOM')
if is_full then call('DEL', P .. 'scratch') end
if refusal and (not is_full or request.is_transaction) then return redis.error_reply(refusal) end

-- A fault in the bookkeeping must not cost the application its command, nor its reply.
local function protected(what, ...)
  local is_done, result = pcall(...)
  if not is_done then warn('fault', what, result.err or result) end
  return is_done, result
end

-- Half a lease of silence makes a branch overdue, and the other half starts only when that is
-- noticed. So an outage of Redis, in which nobody could renew, rolls nothing back.
local function see_to_leases()
  local due = call('ZRANGEBYSCORE', P .. 'leases', '-inf', whole(now), 'LIMIT', 0, MOST_AT_ONCE)
  for _, id in ipairs(due) do
    local branch = record_of(id)
    if not is_undecided(branch) then
      retire({id = id})
    elseif not branch.overdue then
      renew(branch, branch.lease)
      branch.overdue, changed[id] = true, true
    elseif branch.is_observed or not request.observe then
      if not protected('a lease', outcomes().end_abandoned, branch) then retire(branch) end
    else
      call('ZADD', P .. 'leases', whole(now + branch.lease / 2), id)  -- an observer changes nothing
    end
  end
end

local MODULES = {read = read_commands, write = write_commands, list = list_commands, note = notes}
local loaded = {}

local function follow(branch, kind, flags, words)
  local module, name = kind:match('(.*)%.(.*)')
  loaded[module] = loaded[module] or MODULES[module]()
  if is_full and flags:find('g') then return {err = refusal} end
  has_run = false
  local is_done, reply = protected(words[1], loaded[module][name], branch, words, flags:find('i'))
  if is_done then return reply or false end
  note_gap(branch, 'one of its commands could not be followed')
  if module == 'note' then return false end
  return has_run and last_reply or not has_run and run(words)
end

local actions = {}

-- After the request, ARGV has each command's kind, flags and number of words, and then the words.
-- The flags are "g" if it needs memory, and "i" if the application ignores its reply.
function actions.run(branches)
  local branch = branches[1] and branches[1].state ~= 'survived' and branches[1] or nil
  local replies, at = {}, 2
  while at <= #ARGV do
    local size = tonumber(ARGV[at + 2])
    local words = {unpack(ARGV, at + 3, at + 2 + size)}
    replies[#replies + 1] = follow(branch, ARGV[at], ARGV[at + 1], words)
    at = at + 3 + size
  end
  return replies
end

function actions.renew() end

function actions.hand_over(branches)
  if branches[1].state == 'open' then renew(branches[1], request.away) end
end

local function serve()
  if is_old_format then upgrade() end
  for _, id in ipairs(request.action == 'renew' and request.ids or {}) do
    local branch = record_of(id)
    if branch and branch.state == 'open' then renew(branch, request.lease) end
  end
  if may_end_branches then see_to_leases() end

  local branches, is_losing = {}, request.action == 'abort' or request.action == 'roll_back'
  for _, lineage in ipairs(request.lineages) do
    local branch = join(lineage)
    if not branch and request.only_notes then  -- it is too late to stop the command
      branch = record_of(lineage[#lineage].id)
    elseif not (branch or is_losing) then
      return {}, 'lost'
    end
    if branch then
      branches[#branches + 1], branch.is_asking = branch, true
      if branch.waits_with and request.action ~= 'check' then
        branch.waits_with, changed[branch.id] = nil, true
      end
      if branch.is_cleared and request.action == 'run' then  -- it may now read something else
        branch.is_cleared, changed[branch.id] = nil, true
      end
      if branch.unsent then
        events[#events + 1], branch.unsent, changed[branch.id] = branch.unsent, nil, true
        if branch.state == 'survived' then retire(branch) end
      end
    end
  end
  return (actions[request.action] or outcomes()[request.action])(branches)
end

-- A process sends its requests through slots, one at a time in each, and numbers them.
local function last_in(slot)
  local packed = call('GET', P .. 'ended:request:' .. slot)
  return packed and unpacked(packed) or {number = 0}
end

local function keep_in(slot, answer)
  call('SET', P .. 'ended:request:' .. slot, pack(answer), 'PX', KEEP_ENDED_MS)
end

local answer = last_in(request.slot)
if answer.number > request.number then return redis.error_reply('ERR the request is outdated') end
if answer.number < request.number or not answer.result then
  -- What only reads can run again, but the events of its first run must still arrive.
  events = answer.number == request.number and answer.events or {}
  -- So must those of requests that got no answer, and one that is still on its way must not run.
  for _, unanswered in ipairs(request.unanswered) do
    local last = last_in(unanswered[1])
    for _, event in ipairs(last.number == unanswered[2] and last.events or {}) do
      events[#events + 1] = event
    end
    keep_in(unanswered[1], {number = unanswered[2] + 1})
  end
  local result, status = serve()
  for _, key in pairs(keys) do
    if key.is_changed then protected('closing a key', close_key, key) end
  end
  for id in pairs(changed) do
    records[id].is_asking = nil
    call('HSET', P .. 'branches', id, pack(records[id]))
  end
  answer = {number = request.number, events = events, status = status}
  answer.result = request.writes and result
  if events[1] or request.writes then
    call('SET', P .. 'clock', whole(seq), 'EX', 3600)
    keep_in(request.slot, answer)
  end
  answer.result = result
end
return {answer.events, answer.status or 'done', answer.result or {}, warnings, {map = {}}}
