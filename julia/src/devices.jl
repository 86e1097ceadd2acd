"A device, from [`device`](@ref). As a function it moves an array, a tensor or a model there."
struct Device
    name::Symbol # and no pointer, so that it means the same in another process
end

mutable struct OpenDevices
    @atomic known::Vector{Pair{Device,Pointer}} # replaced, never changed. Devices live as long as the process.
end

const OPEN_DEVICES = OpenDevices([])

function Device(pointer::Pointer)
    known = @atomic OPEN_DEVICES.known
    for (place, opened) in known
        opened == pointer && return place
    end
    place = Device(Symbol(unsafe_string(@ccall libbriki.bk_device_name(pointer::Pointer)::Cstring)))
    @atomicreplace OPEN_DEVICES.known known => push!(copy(known), place => pointer)
    return Device(pointer)
end

function address(place::Device)
    for (known, pointer) in @atomic OPEN_DEVICES.known
        known === place && return pointer
    end
    return address(device(place.name))::Pointer
end

Base.unsafe_convert(::Type{Pointer}, device::Device) = address(device)
Base.string(device::Device) = String(device.name)
Base.print(io::IO, device::Device) = print(io, string(device))
Base.show(io::IO, device::Device) = print(io, "device(", repr(string(device)), ")")

"""
    device(name)
    device(tensor)

`name` is `"cpu"`, `"cuda"`, `"cuda:N"`, `"reference"`, `"meta"` (sizes without values), or `"auto"`: the one in
`BRIKI_DEVICE`, or else the best.
"""
device(name::AbstractString) = Device(@checked bk_device_open(name::Cstring, _))
device(name::Symbol) = device(String(name))
device(chosen::Device) = chosen

cpu() = device("cpu")

"JSON that lists every device, with the cure for one that is missing."
describe_devices() = take_text(@checked bk_devices_describe(_))

"Waits for the device's queue, and throws a fault that a kernel has met since the last wait."
synchronize(place) = (run_deferred(); @checked bk_device_synchronize(device(place)))

"The `CUstream` of the device's queue; null on a CPU."
stream(place) = (run_deferred(); @checked bk_device_stream(device(place), _))

"The bytes `in_use` on a device, their `peak`, and the bytes `reserved` from the system."
function memory(place)
    in_use, peak, reserved = Ref{Int64}(), Ref{Int64}(), Ref{Int64}()
    @checked bk_device_memory(device(place), in_use, peak, reserved)
    return (in_use = in_use[], peak = peak[], reserved = reserved[])
end

reset_peak!(place) = @checked bk_device_reset_peak(device(place))

"Collects dead tensors, and gives the device's cached memory back to the system."
trim!(place) = (collect_garbage(true); @checked bk_device_trim(device(place)))

"The size of the library's own pool of CPU threads, which is apart from Julia's."
threads() = Int(@ccall libbriki.bk_threads_get()::Int32)
threads!(count::Integer) = @checked bk_threads_set(count::Int32)
