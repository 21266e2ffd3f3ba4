-- A read of a cell with undecided writes keeps an outline of its versions. The reader may commit
-- if the value would have been the same without the losers, whoever those turn out to be.

local function outline_of(versions, reader)
  local outline = {}
  for _, version in ipairs(versions) do
    local writer = record_of(version.writer)
    -- A branch may look at its own candidates.
    local is_others = writer and not is_within(writer, reader)
    outline[#outline + 1] = not version.in_vain and {
      writer = is_others and {writer.id, writer.run, writer.name} or nil,
      delta = tonumber(version.delta),
      number = version.value and exact(version.value),
      digest = not version.delta and digest_of(version.value),
    } or nil
  end
  return outline
end

-- Something that is equal for equal values, without the writers that are `left_out`.
local function value_without(read, left_out, only_presence)
  local root, sum = '', 0
  for _, version in ipairs(read.outline) do
    if not (version.writer and left_out[version.writer[1]]) then
      if version.delta then
        root, sum = root == '' and 'number' or root, sum + version.delta
      else
        root, sum = version.number and 'number' or version.digest, version.number or 0
      end
    end
  end
  if root == '' then return '' end
  return only_presence and 'there' or string.format('%s %.17g', root, sum)
end

-- The writer whose loss changes, or could change, what was read. `fate_of` gives "lost",
-- "undecided" or nothing.
local function culprit_of(read, fate_of, only_presence)
  local seen = value_without(read, {}, only_presence)
  local left_out, lost, undecided = {}, nil, {}
  for index = #read.outline, 1, -1 do
    local writer = read.outline[index].writer
    local fate = writer and fate_of(writer[1])
    if fate == 'lost' then
      left_out[writer[1]], lost = true, lost or writer
    elseif fate then
      undecided[#undecided + 1] = writer
    end
  end
  local function differs()
    return value_without(read, left_out, only_presence) ~= seen
  end
  if lost and differs() then return lost, 'lost' end
  for _, writer in ipairs(undecided) do
    left_out[writer[1]] = true
    if differs() then return writer, 'undecided' end
    left_out[writer[1]] = nil
  end
  for _, writer in ipairs(undecided) do  -- equal values, each of which covers for the next
    left_out[writer[1]] = true
    if differs() then return undecided[1], 'undecided' end
  end
end

local function all_undecided()
  return 'undecided'
end

local function read_of(branch, cell)
  local outline = outline_of(cell.versions, branch or {})
  return {key = cell.key.name, cell = cell.name, digest = cell.digest, outline = outline}
end

local function is_presence_in_doubt(branch, cell)
  return cell.versions and culprit_of(read_of(branch, cell), all_undecided, true)
end

local function has_several_writers(outline)
  local first
  for _, version in ipairs(outline) do
    first = first or version.writer
    if version.writer and version.writer[1] ~= first[1] then return true end
  end
end

-- Whether the key would have expired by now, whoever loses.
local function would_have_expired(key)
  local versions = key.expiry == NO_KEY and recall_cell(key, 'e').versions
  return versions and #versions == 2 and #recall_cell(key, 's').versions == 2
    and (tonumber(versions[1].value) or math.huge) <= now
end

local function keep_read(branch, read)
  local saw = P .. 'saw:' .. branch.id
  local name = redis.sha1hex(pack({read.key, read.cell, read.only_presence or false, read.outline}))
  branch.reads = (branch.reads or 0) + call('HSETNX', saw, name, pack(read))
  for _, version in ipairs(read.outline) do
    local writer = version.writer and record_of(version.writer[1])
    if is_undecided(writer) then
      call('SADD', P .. 'readers:' .. writer.id, branch.id)
    elseif writer and writer.state == 'lost' then
      call('HSET', saw, 'lost:' .. writer.id, '')
    end
  end
end

-- `how` may say `only_presence`, or `is_unproven` if the command may not have looked at the cell.
local function note_read(branch, cell, how)
  local op = (how.is_unproven or cell.kind == '?') and 'inspect' or 'read'
  if cell.name == 's' and cell.versions and would_have_expired(cell.key) then
    op = 'inspect'
  elseif cell.versions then
    local read = read_of(branch, cell)
    read.only_presence = how.only_presence and cell.kind ~= '?' or nil
    read.is_unproven = op == 'inspect' or nil
    -- The worker would blame the top writer, though another's write gives the same answer.
    if how.only_presence and has_several_writers(read.outline) then op = 'inspect' end
    if is_undecided(branch) and culprit_of(read, all_undecided) then keep_read(branch, read) end
  end
  emit(branch, op, cell.key.name, cell.name, cell.kind ~= '?' and cell.digest)
end

local VALUE, PRESENCE, UNPROVEN = {}, {only_presence = true}, {is_unproven = true}

local function has_others_writes(branch, key)
  return key.is_tracked and key.head.writer ~= (branch and branch.id)
end

-- Any part of a key may be the work of an unknown act, except a stream's entries.
local function note_unknown_acts(branch, key)
  local cell = has_others_writes(branch, key) and recall_cell(key, '?')
  if cell and cell.versions and type_of(key) ~= 'stream' then note_read(branch, cell, VALUE) end
end

local function note_reads(branch, cells, how)
  for _, cell in ipairs(cells) do
    note_look(branch, cell.key, cell.name, cell.value)
    if how ~= PRESENCE or is_presence_in_doubt(branch, cell) then note_read(branch, cell, how) end
  end
end

-- The parts of a key that others' undecided writes may have changed.
local function undecided_cells(branch, key, names)
  local cells = {}
  for _, name in ipairs(has_others_writes(branch, key) and (names or known_names(key)) or {}) do
    local cell = name ~= 'e' and name ~= '?' and open_cell(key, name)
    if cell and cell.versions then
      local is_gone = cell.kind == 'l' and open_list(key) and cell.value
        and not call('ZSCORE', key.order, name)
      cells[#cells + 1] = not is_gone and cell or nil
    end
  end
  return cells
end

-- Whether a key exists rests on undecided writes only if no part of it is there for certain.
local function note_existence(branch, key)
  if not has_others_writes(branch, key) then return end
  local size, doubtful, present = size_of(key), {}, 0
  if size > call('HLEN', key.versions) then return end
  for _, cell in ipairs(undecided_cells(branch, key)) do
    if is_presence_in_doubt(branch, cell) then
      doubtful[#doubtful + 1], present = cell, present + (cell.value and 1 or 0)
    end
  end
  for _, cell in ipairs(size <= present and doubtful or {}) do
    if cell.value or size == 0 then note_read(branch, cell, PRESENCE) end
  end
end

