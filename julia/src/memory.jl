# Julia's collector sees a tensor as 8 bytes, so the package starts collections when the library's memory has grown.

const YOUNG_SLACK = 32 << 20
const FULL_SLACK = 128 << 20
const MOST_NEW_TENSORS = 20_000 # views and graph nodes hold memory that no device counts

mutable struct Pressure
    @atomic young_limit::Int
    @atomic full_limit::Int
    @atomic new_tensors::Int
end

const PRESSURE = Pressure(YOUNG_SLACK, FULL_SLACK, 0)

function bytes_in_use()
    total = 0
    for (place, _) in @atomic OPEN_DEVICES.known
        total += memory(place).in_use
    end
    return total
end

# A young collection takes well under a millisecond, and a full one about a hundred. Only the second finds the tensors
# that were alive during an earlier collection.
@noinline function collect_garbage(full::Bool)
    @atomic PRESSURE.new_tensors = 0
    GC.gc(false)
    used = bytes_in_use()
    if full || used > @atomic PRESSURE.full_limit
        GC.gc(true)
        used = bytes_in_use()
        @atomic PRESSURE.full_limit = used + max(FULL_SLACK, used)
    end
    @atomic PRESSURE.young_limit = used + max(YOUNG_SLACK, used ÷ 2)
    return nothing
end

"Comes before each call that allocates."
function relieve_pressure()
    crowded = (@atomic PRESSURE.new_tensors += 1) > MOST_NEW_TENSORS
    (crowded || bytes_in_use() > @atomic PRESSURE.young_limit) && collect_garbage(false)
    return nothing
end
