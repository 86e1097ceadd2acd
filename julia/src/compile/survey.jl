# Finds all the values and code that a call can reach, or a reason why that cannot be known.
#
# Values lead to their fields and their types. Types lead to the user's methods that could be called on them, and methods to the
# global variables that they name. This goes on until nothing is new.

const MOST_OBJECTS = 100_000
const MOST_COMPARED_BYTES = 1 << 20 # beyond which running the code is likely to be faster

struct Unprovable <: Exception
    blame::Blame
end

give_up(origin::Origin, fault::String) = throw(Unprovable(Blame(origin, fault)))

mutable struct Survey
    const guard::Guard
    const seen::Base.IdSet{Any}
    const seen_types::Base.IdSet{Any}
    const waiting::Vector{Pair{Any,Origin}}
    const types::Base.IdSet{Core.TypeName}       # of the values, with their supertypes and parameters
    const named_types::Base.IdSet{Core.TypeName} # those that are values themselves, and so can be called
    const authors::IdDict{Module,Symbol}
    takes_types::Bool                            # code gets a value's type, so any may be called
    compared_bytes::Int
    draw::Union{Origin,Nothing}                  # where code might draw from Julia's generator
end

author(survey::Survey, home::Module) = get!(() -> author(home), survey.authors, home)

function Survey(@nospecialize(f), arguments::Outline)
    survey = Survey(Guard(), Base.IdSet{Any}(), Base.IdSet{Any}(), Pair{Any,Origin}[], Base.IdSet{Core.TypeName}(),
                    Base.IdSet{Core.TypeName}(), IdDict{Module,Symbol}(), false, 0, nothing)
    reach!(survey, f, Origin(nothing, 0, nameof(f isa Function && !(f isa ComposedFunction) ? f : typeof(f))))
    for mark in arguments.marks
        mark isa Group ? note_type!(survey, mark.type) : mark isa Slot || reach!(survey, mark, Origin(nothing, 0, Symbol()))
    end
    unread = user_methods(survey)
    while true
        while !isempty(survey.waiting)
            value, origin = pop!(survey.waiting)
            inspect!(survey, value, origin)
        end
        callable = Bool[may_be_called(survey, method) for method in unread]
        any(callable) || return survey
        foreach(method -> is_replaced(method) || read_method!(survey, method), unread[callable])
        deleteat!(unread, callable)
    end
end

# ---- Values ----

function reach!(survey::Survey, @nospecialize(value), origin::Origin)
    (value isa Union{Unset,Symbol,String,Nothing,Stored} || value in survey.seen) && return
    length(push!(survey.seen, value)) <= MOST_OBJECTS || give_up(origin, "holds too much to check on each call")
    push!(survey.waiting, Pair{Any,Origin}(value, origin))
    return nothing
end

function note_type!(survey::Survey, @nospecialize T)
    T isa UnionAll && return note_type!(survey, Base.unwrap_unionall(T))
    T isa Union && return foreach(each -> note_type!(survey, each), Any[T.a, T.b])
    T isa DataType && !(T in survey.seen_types) || return
    push!(survey.seen_types, T)
    push!(survey.types, T.name)
    foreach(each -> note_type!(survey, each), Any[supertype(T), T.parameters...])
end

function inspect!(survey::Survey, @nospecialize(value), origin::Origin)
    value isa Type && return inspect_type!(survey, value, origin)
    T = typeof(value)
    is_trusted(survey, value) || give_up(origin, value isa Function ? "is not known to be pure" : "holds a $(nameof(T))")
    note_type!(survey, T)
    value isa Compiled && return reach!(survey, value.f, origin)
    value isa DenseArray && return inspect_array!(survey, value, origin)
    value isa Tensor && return inspect_tensor!(survey, value, origin)
    any(f -> f === value, DRAWING_FUNCTIONS) && (survey.draw = origin)
    for i in 1:nfields(value)
        field = field_or_unset(value, i)
        is_bookkeeping = value isa Owner && (fieldname(T, i) === :snapshot || (value isa LayerCore && fieldname(T, i) === :pointer))
        ismutable(value) && !isconst(T, i) && !is_bookkeeping && push!(survey.guard.checks, Check(value, i, field, origin))
        value isa Owner || reach!(survey, field, is_user_closure(survey, value) ? Origin(value, 0, fieldname(T, i)) : origin)
    end
    value isa LayerCore && foreach(each -> reach!(survey, each, origin), Any[value.activation; tensors_of(value.parameters); tensors_of(value.buffers)])
    value isa Optimizer && foreach(each -> reach!(survey, each, origin), held_tensors(value))
    return nothing
end

is_user_closure(survey::Survey, @nospecialize value) = is_closure(value) && author(survey, typeof(value).name.module) === :user

function is_trusted(survey::Survey, @nospecialize value)
    T = typeof(value)
    by = author(survey, T.name.module)
    by === :user && return inherits_nothing(survey, T)
    by === :own && return !(value isa Union{Context,Engine,Hosted}) && (!is_closure(value) || (nfields(value) == 0 && nameof(value) in OWN_FUNCTIONS))
    is_plain_type(T) && return true
    return value isa Function && nfields(value) == 0 && (nameof(value) in STANDARD_FUNCTIONS || any(f -> f === value, DRAWING_FUNCTIONS))
end

"Generic code for a supertype such as `AbstractArray` or `IO` may do anything with the type."
function inherits_nothing(survey::Survey, T::DataType)
    while author(survey, T.name.module) === :user
        T = supertype(T)
    end
    return T === Any || T === Function || T <: Enum
end

function inspect_type!(survey::Survey, @nospecialize(value::Type), origin::Origin)
    T = Base.unwrap_unionall(value)
    T isa Union && return foreach(each -> reach!(survey, Base.rewrap_unionall(each, value), origin), Any[T.a, T.b])
    T isa DataType || return
    by = author(survey, T.name.module)
    is_known = by === :user ? inherits_nothing(survey, T) :
               by === :own ? T.name.wrapper <: OwnConstructible : isabstracttype(T) || is_plain_type(T.name.wrapper) || is_plain_type(value)
    is_known || give_up(origin, "is not known to be pure")
    note_type!(survey, T)
    push!(survey.named_types, T.name)
    return nothing
end

function inspect_tensor!(survey::Survey, tensor::Tensor, origin::Origin)
    is_freed(tensor) && return
    push!(survey.guard.tensors, tensor)
    push!(survey.guard.tensor_origins, origin)
end

function inspect_array!(survey::Survey, @nospecialize(array::DenseArray), origin::Origin)
    survey.compared_bytes += sizeof(array)::Int
    survey.compared_bytes <= MOST_COMPARED_BYTES || give_up(origin, "holds too much to check on each call")
    check = Check(array, nothing, copy(array), origin)
    push!(survey.guard.checks, check)
    eltype(array) <: Stored && return push!(survey.guard.numeric_arrays, check)
    for i in 1:length(array)::Int
        reach!(survey, element_or_unset(array, i), origin)
    end
end

# ---- Methods ----

function visit_methods(f)
    @static if VERSION >= v"1.12"
        Base.visit(f, Core.methodtable)
    else # each type of function has a table of its own
        tables, homes = Base.IdSet{Core.MethodTable}(), Base.loaded_modules_array()
        for home in homes, name in names(home; all = true)
            isdefined(home, name) && !Base.isdeprecated(home, name) && isconst(home, name) || continue
            value = getglobal(home, name)
            value isa Module && !(value in homes) && push!(homes, value)
            T = value isa Type ? Base.unwrap_unionall(value) : typeof(value)
            T isa DataType && isdefined(T.name, :mt) && push!(tables, T.name.mt)
        end
        foreach(table -> Base.visit(f, table), tables)
    end
end

function user_methods(survey::Survey)
    found = Method[]
    visit_methods(method::Method -> (author(survey, method.module) === :user && push!(found, method); nothing))
    return found
end

world_age() = @ccall jl_get_tls_world_age()::UInt

"The table keeps a method that has been defined again."
function is_replaced(method::Method)
    current = @ccall jl_gf_invoke_lookup(method.sig::Any, nothing::Any, world_age()::UInt)::Any
    return current isa Method && current !== method && current.sig == method.sig
end

"Whether a call could have a value of this type, which it can only make from the types that it has reached."
function may_occur(survey::Survey, @nospecialize T)
    T isa UnionAll && return may_occur(survey, T.body)
    T isa TypeVar && return may_occur(survey, T.ub)
    T isa Union && return may_occur(survey, T.a) || may_occur(survey, T.b)
    T isa DataType || return true
    T.name.wrapper <: Union{IO,StandsForTensor} && return false # only untrusted code makes the second
    T.name in survey.types || author(survey, T.name.module) !== :user || return false
    for parameter in T.parameters
        may_occur(survey, parameter) || return false
    end
    return true
end

"Whether the type is made only of standard ones."
function is_standard(survey::Survey, @nospecialize T)
    T isa UnionAll && return is_standard(survey, T.body)
    T isa TypeVar && return is_standard(survey, T.ub)
    T isa Core.TypeofVararg && return !isdefined(T, :T) || is_standard(survey, T.T)
    T isa Union && return all(each -> !may_occur(survey, each) || is_standard(survey, each), Any[T.a, T.b])
    T isa DataType || return true
    return author(survey, T.name.module) === :standard && all(each -> is_standard(survey, each), T.parameters)
end

"""
Trusted code may call any trusted function on the values of the user and of this package. So only a method for standard types
alone needs its function to be named.
"""
function may_be_called(survey::Survey, method::Method)
    signature = Base.unwrap_unionall(method.sig)::DataType
    may_occur(survey, signature) || return false
    parts = Any[signature.parameters...]
    callee = popat!(parts, parts[1] === typeof(Core.kwcall) ? min(3, length(parts)) : 1)
    callee = Base.unwrap_unionall(callee isa TypeVar ? callee.ub : callee)
    callee isa DataType || return true
    if callee.name === Type.body.name
        made = Base.unwrap_unionall(callee.parameters[1])
        is_by_user = made isa DataType && isconcretetype(made) | !isabstracttype(made) && author(survey, made.name.module) === :user
        return !is_by_user || survey.takes_types || made.name in survey.named_types
    end
    # Packages add methods such as `vcat(parts::Theirs...)`, which are not meant for a call without parts.
    rest = isempty(parts) ? nothing : parts[end]
    author(survey, callee.name.module) !== :user && rest isa Core.TypeofVararg && isdefined(rest, :T) && !may_occur(survey, rest.T) &&
        all(each -> is_standard(survey, each), parts[1:end-1]) && return false
    return callee.name in survey.types || callee === typeof(children) || !all(each -> is_standard(survey, each), parts)
end

"What a statement that only names a constant stands for."
function constant_of(statements::Vector{Any}, @nospecialize operand)
    operand isa Core.SSAValue && (operand = statements[operand.id])
    return operand isa GlobalRef && isconst(operand.mod, operand.name) ? global_or_unset(operand.mod, operand.name) : nothing
end

"Marks the statements that lead straight to an error. Nothing catches one, so they are no part of a call that succeeds."
function find_doomed(statements::Vector{Any})
    doomed, is_doomed = falses(length(statements)), false
    for i in length(statements):-1:1
        statement = statements[i]
        statement isa Union{Core.GotoNode,Core.GotoIfNot,Core.ReturnNode} && (is_doomed = false)
        callee = Meta.isexpr(statement, :call) ? constant_of(statements, statement.args[1]) : nothing
        doomed[i] = is_doomed |= callee === throw || callee === error
    end
    return doomed
end

catches(@nospecialize statement) = Meta.isexpr(statement, :enter) || nameof(typeof(statement)) === :EnterNode

function read_method!(survey::Survey, method::Method)
    isdefined(method, :generator) && give_up(Origin(method, 0, Symbol("@generated")), "is not known to be pure")
    statements = Base.uncompressed_ast(method).code::Vector{Any}
    doomed, modules = find_doomed(statements), Vector{Any}(nothing, length(statements))
    for (i, statement) in enumerate(statements)
        catches(statement) && give_up(Origin(method, i, :try), "is not known to be pure")
        doomed[i] || (modules[i] = read_code!(survey, statement, method, i, modules))
    end
end

"Gives the module that the code stands for, if any. `modules` has that for each earlier statement."
function read_code!(survey::Survey, @nospecialize(code), method::Method, i::Int, modules::Vector{Any})
    read(@nospecialize part) = read_code!(survey, part, method, i, modules)
    use(@nospecialize part) = (home = read(part); home === nothing || give_up(Origin(method, i, nameof(home)), "is a whole module"))
    code isa Core.SSAValue && return modules[code.id]
    code isa GlobalRef && return read_global!(survey, code.mod, Origin(method, i, code.name))
    if code isa Expr
        code.head in HINTS && return nothing
        code.head in PLAIN_FORMS || give_up(Origin(method, i, code.head === :foreigncall ? :ccall : code.head), "is not known to be pure")
        survey.takes_types |= code.head === :static_parameter
        assigned = assigned_global(code)
        assigned === nothing || give_up(Origin(method, i, assigned), "the call assigns")
        if is_call_of(code, :getproperty) && code.args[end] isa QuoteNode && (home = read(code.args[2])) !== nothing
            return read_global!(survey, home, Origin(method, i, code.args[end].value))
        end
        foreach(use, code.args)
    elseif code isa Core.GotoIfNot
        use(code.cond)
    elseif code isa Core.ReturnNode
        isdefined(code, :val) && use(code.val)
    elseif !(code isa Union{Core.SlotNumber,Core.Argument,Core.NewvarNode,Core.GotoNode,LineNumberNode})
        literal = code isa QuoteNode ? code.value : code
        literal isa Module && return literal
        reach!(survey, literal, Origin(method, i, literal isa Function ? nameof(literal) : nameof(typeof(literal))))
    end
    return nothing
end

is_call_of(code::Expr, name::Symbol) = code.head === :call && code.args[1] isa GlobalRef && code.args[1].name === name &&
                                       code.args[1].mod in (Base, Core)

function assigned_global(code::Expr)
    code.head === :(=) && code.args[1] isa GlobalRef && return code.args[1].name
    return is_call_of(code, :get_binding_type) && code.args[end] isa QuoteNode ? code.args[end].value : nothing
end

function read_global!(survey::Survey, home::Module, origin::Origin)
    value = global_or_unset(home, origin.name)
    follows_world = VERSION >= v"1.12" && isconst(home, origin.name)
    follows_world || push!(survey.guard.checks, Check(home, origin.name, value, origin))
    value isa Module && return value
    survey.takes_types |= home !== Core && (value === typeof || value === eltype) # closures are made with Core.typeof
    reach!(survey, value, origin)
    return nothing
end
