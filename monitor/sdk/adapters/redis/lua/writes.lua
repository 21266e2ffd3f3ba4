-- What the branches that are ending have written, whatever their outcome.

local function drop_notes(branch)
  local id = branch.id
  call('DEL', P .. 'wrote:' .. id, P .. 'notes:' .. id, P .. 'saw:' .. id, P .. 'readers:' .. id)
  call('DEL', P .. 'children:' .. id)
  branch.writes, branch.reads = nil, nil
end

-- For each key that the branches wrote, the writers of each cell.
local function written_by(branches)
  local written = {}
  for _, branch in ipairs(branches) do
    local cells = call('SMEMBERS', P .. 'wrote:' .. branch.id)
    if #cells < (branch.writes or 0) then note_gap(branch, 'Redis has lost its bookkeeping') end
    for _, packed in ipairs(cells) do
      local key, name = unpack(unpacked(packed))
      written[key] = written[key] or {}
      written[key][name] = written[key][name] or {}
      table.insert(written[key][name], branch)
    end
  end
  return written
end

-- A key that has lapsed meanwhile adds to what they wrote.
local function caught_up_writes(branches)
  local written, events_before = written_by(branches), #events
  for name in pairs(written) do open_key(name) end
  return #events == events_before and written or written_by(branches)
end

return {drop_notes = drop_notes, written_by = written_by, caught_up = caught_up_writes}
