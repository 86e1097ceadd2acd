# Checkpoints, as safetensors files that Python and C read too.

"""
    save(path, value; metadata = ())
    save(path, value; nested = true)

Writes the `state` of a model, an optimizer or a scaler. A dictionary or a named tuple may hold several, and also arrays and
numbers: each one's name comes before its keys. `metadata` names strings.

With `nested` the file keeps the containers, and Python's `briki.load` gives them back. They may then also be tuples and vectors,
and hold strings and `nothing`. Numbers stay numbers.

The path keeps what it held until the new file is whole and on the disk.
"""
function save(path::AbstractString, @nospecialize(value); metadata = (), nested::Bool = false)
    if nested
        isempty(metadata) || refuse(:argument, "a nested checkpoint has no metadata. Put the strings in the value")
        with_value(handle -> @checked(bk_value_save(context(), handle, path::Cstring)), value)
        return nothing
    end
    whole = gather!(State(), "", value)
    for (name, text) in as_parts(metadata)
        text isa AbstractString || refuse(:type, "the metadata ", repr(name), " is a ", typeof(text), ", not a string")
        whole.metadata[name] = text
    end
    with_dict(dict -> @checked(bk_dict_save(context(), dict, path::Cstring)), whole)
    return nothing
end

function gather!(whole::State, key::String, @nospecialize value)
    if value isa Union{Number,Tensor,AbstractArray{<:Number}}
        isempty(key) && refuse(:argument, "a saved array needs a name, as in save(path, (; x))")
        haskey(whole, key) && refuse(:argument, "two values would be saved as ", repr(key))
        whole[key] = as_stored(value)
    elseif value isa Union{AbstractDict,NamedTuple}
        foreach(((name, each),) -> gather!(whole, joined(key, name), each), as_parts(value))
        value isa State && foreach(((name, text),) -> whole.metadata[joined(key, name)] = text, value.metadata)
    else
        gather!(whole, key, state_to_save(value))
    end
    return whole
end

function state_to_save(@nospecialize value)
    own = state(value)
    isempty(own) && isempty(own.metadata) && !(value isa Union{Layer,Chain}) &&
        refuse(:type, "a ", typeof(value), " has no tensors to save", value isa AbstractString ? ". Strings go in metadata" : "")
    return own
end

"""
    load(path; device = "cpu", nested = false)

The `State` in a safetensors file, a file of PyTorch's, or the JSON index of shards. No code in it is run. Nested values are
named by their paths, and plain ones are in `metadata`. On `"meta"` no values are read.

With `nested` it gives the saved containers and plain values instead. A dictionary is then a `State` if it holds only tensors.
"""
function load(path::AbstractString; device = "cpu", nested::Bool = false)
    relieve_pressure()
    nested && return take_value(@checked bk_value_load(context(), Briki.device(device), path::Cstring, _))
    return take_state(@checked bk_dict_load(context(), Briki.device(device), path::Cstring, _))
end

as_state(path::AbstractString) = load(path)

"""
    part(state, name)

What a checkpoint holds under `name`, with the rest of each key: `"model.0.weight"` is `"0.weight"` in `part(state, "model")`.
"""
function part(whole::State, name::Union{AbstractString,Symbol})
    found = take_state(with_dict(dict -> @checked(bk_dict_select(dict, string(name, '.')::Cstring, _)), whole))
    isempty(found) && isempty(found.metadata) &&
        refuse(:argument, "no key starts with \"", name, ".\". They start with ", join(unique(first.(split.(whole.names, '.'))), ", "))
    return found
end
