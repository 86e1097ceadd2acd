# Loads libbriki, and turns its calling conventions into Julia's: owned handles, exceptions and callbacks.

const ABI_VERSION = 2
const Pointer = Ptr{Cvoid}

libbriki::String = ""

function load_library()
    path = find_library()
    abi_version = try
        Libdl.dlsym(Libdl.dlopen(path), :bk_abi_version)
    catch cause
        error("cannot load Briki's library: ", sprint(showerror, cause),
              "\nRun Pkg.build(\"Briki\"), or ./dev build in a checkout. Or install the library, or name it in BRIKI_LIBRARY.")
    end
    served = ccall(abi_version, Int32, ())
    served >= ABI_VERSION || error("$path serves ABI version $served, but this package needs $ABI_VERSION. Rebuild it.")
    global libbriki = path
    return nothing
end

"The library's version."
version() = VersionNumber(unsafe_string(@ccall libbriki.bk_version()::Cstring))

"""
    BrikiError(code, message)

`code` is `:argument`, `:shape`, `:type`, `:index`, `:device`, `:memory`, `:autograd`, `:capture`, `:unsupported`, `:io`,
`:format` or `:callback`.
"""
struct BrikiError <: Exception
    code::Symbol
    message::String
end

const ERROR_CODES = (:argument, :shape, :type, :index, :device, :memory, :autograd, :capture, :unsupported, :io, :format,
                     :callback)

Base.showerror(io::IO, error::BrikiError) = print(io, "BrikiError: ", error.message)

@noinline refuse(code::Symbol, @nospecialize(words...)) = throw(BrikiError(code, string(words...)))

retain(pointer::Pointer) = (@ccall libbriki.bk_retain(pointer::Pointer)::Cvoid; pointer)
release(pointer::Pointer) = @ccall libbriki.bk_release(pointer::Pointer)::Cvoid

error_code(error::Pointer) = get(ERROR_CODES, @ccall(libbriki.bk_error_code(error::Pointer)::Int32), :unknown)

@noinline function raise(error::Pointer)
    code, message = error_code(error), unsafe_string(@ccall libbriki.bk_error_message(error::Pointer)::Cstring)
    release(error)
    cause = code === :callback ? pop!(task_local_storage(), :briki_callback_error, nothing) : nothing
    throw(cause === nothing ? BrikiError(code, in_julia_terms(code, message)) : cause)
end

"An error for a callback to return. The call that it fails throws `exception` itself."
function callback_error(@nospecialize exception)
    task_local_storage(:briki_callback_error, exception)
    code = findfirst(==(:callback), ERROR_CODES)
    return @ccall libbriki.bk_error_new(code::Int32, "a Julia function failed"::Cstring)::Pointer
end

@noinline function made_room(error::Pointer)
    error_code(error) === :memory || return false
    release(error)
    collect_garbage(true)
    return true
end

function checked_call(call::Expr, retries::Bool)
    out = gensym(:out)
    arguments = [Meta.isexpr(each, :(::)) ? each.args : [each === :_ ? out : each, :Pointer] for each in call.args[2:end]]
    held, raw = [gensym(:held) for _ in arguments], [gensym(:raw) for _ in arguments]
    types, entry, error, state = last.(arguments), gensym(:entry), gensym(:error), gensym(:state)
    # Other threads may collect meanwhile. Otherwise a long kernel would stall them all, and a callback could deadlock
    # with a thread that waits for one of the library's locks.
    attempt = quote
        $entry = cglobal(($(QuoteNode(call.args[1])), libbriki))
        $state = ccall(:jl_gc_safe_enter, Int8, ())
        $error = ccall($entry, Pointer, ($(types...),), $(raw...))
        ccall(:jl_gc_safe_leave, Cvoid, (Int8,), $state)
    end
    has_out = :_ in call.args
    return esc(quote
        $(has_out ? :($out = Ref(C_NULL)) : nothing)
        $((:($name = Base.cconvert($type, $value)) for (name, (value, type)) in zip(held, arguments))...)
        GC.@preserve $(held...) begin
            $((:($name = Base.unsafe_convert($type, $value)::$type) for (name, value, type) in zip(raw, held, types))...)
            $attempt
            $(retries ? :($error != C_NULL && made_room($error) && $attempt) : nothing)
        end
        $error == C_NULL || raise($error)
        $(has_out ? :($out[]) : nothing)
    end)
end

"""
    @checked bk_name(argument, count::Int32, _)

Calls the library, and throws its error. An argument without a type is a pointer, and `_` receives the pointer that is the
value. If memory runs out, it collects and tries again.
"""
macro checked(call)
    return checked_call(call, true)
end

"`@checked` for a call that may have done part of its work when it fails."
macro checked_once(call)
    return checked_call(call, false)
end

"""
Holds one reference to an object of the library, in the atomic field `pointer`. One that came from another process has a null
pointer until its first use, and in the field `snapshot` what is needed to build the object again.
"""
abstract type Owner end

const PRECOMPILING = Ref(false)
const MADE_WHILE_PRECOMPILING = WeakRef[]

function manage(owner::Owner)
    PRECOMPILING[] && push!(MADE_WHILE_PRECOMPILING, WeakRef(owner))
    return finalizer(release, owner)
end

mutable struct Handle <: Owner
    @atomic pointer::Pointer
    snapshot::Any
    Handle(pointer::Pointer) = manage(new(pointer, nothing))
end

"""
    free!(tensor)

Lets go of a tensor now rather than at a collection. Its memory stays while a view or a gradient needs it. Freeing twice is
harmless, and any other use afterwards throws.
"""
free!(owner::Owner) = (owner.snapshot = nothing; release(owner))

release(owner::Owner) = release(take_pointer!(owner))
take_pointer!(owner::Owner) = @atomicswap owner.pointer = C_NULL
is_freed(owner::Owner) = owner.snapshot === nothing && (@atomic owner.pointer) == C_NULL

function address(owner::Owner)
    pointer = @atomic :acquire owner.pointer
    return pointer == C_NULL ? restore!(owner)::Pointer : pointer
end
address(::Nothing) = C_NULL

Base.unsafe_convert(::Type{Pointer}, owner::Owner) = address(owner)

"A C array of handles, which keeps their owners alive."
struct Handles
    owners::Vector
    pointers::Vector{Pointer}
end
Handles(owners::Vector) = Handles(owners, Pointer[address(each) for each in owners])

Base.unsafe_convert(::Type{Pointer}, handles::Handles) = Pointer(pointer(handles.pointers))

function take_text(text::Pointer)
    chars = unsafe_string(@ccall libbriki.bk_text_chars(text::Pointer)::Cstring)
    release(text)
    return chars
end

# Julia values that the library holds, by the `user` pointer that it was given. Finalizers come here: a spin lock never
# yields, and holds back this thread's finalizers while it is taken.
const ENTRUSTED = Dict{Pointer,Base.RefValue{Any}}()
const ENTRUSTED_LOCK = Threads.SpinLock()

forget(user::Pointer) = (@lock ENTRUSTED_LOCK delete!(ENTRUSTED, user); nothing)
entrusted(user::Pointer) = @lock ENTRUSTED_LOCK ENTRUSTED[user][]

"Calls `give(destructor, user)`. Unless that fails, `value` lives until the library calls the destructor."
function entrust(give, @nospecialize value)
    box = Ref{Any}(value)
    user = pointer_from_objref(box)
    @lock ENTRUSTED_LOCK ENTRUSTED[user] = box
    try
        return give(@cfunction(forget, Cvoid, (Pointer,)), user)
    catch
        forget(user)
        rethrow()
    end
end
