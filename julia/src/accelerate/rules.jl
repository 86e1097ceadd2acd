# Reads the user's code for what running it on tensors would miss: gradients that are defined by a rule, or stopped.

"The frameworks' functions that act on the gradient alone."
const GRADIENT_CONTROLS = (:ignore_derivatives, :ignore, :dropgrad, :hook, :isderiving, :stop_gradient, :within_autodiff)
const MOST_METHODS_READ = 5000

rule_functions(zygote::Module) = (zygote.ChainRulesCore.rrule, zygote.ZygoteRules.adjoint, zygote.ZygoteRules._pullback)

"All that the user's methods name, from the calls of some types on."
struct Reach
    callees::Vector{DataType}      # the types of functions, and of whatever else may be called
    named_types::Base.IdSet{Any}   # in code, or as those of arguments
    methods::Base.IdSet{Method}
    homes::Set{Module}
end

function Reach(types)
    homes = Set{Module}(Base.moduleroot(T.name.module) for T in types if is_user_code(T.name.module))
    reach = Reach(DataType[types...], Base.IdSet{Any}(), Base.IdSet{Method}(), homes)
    isempty(homes) && return reach
    for T in reach.callees # which grows
        is_own = is_user_code(T.name.module)
        for match in Base._methods_by_ftype(Tuple{T.name.wrapper,Vararg{Any}}, -1, world_age())
            home = match.method.module
            (is_own ? is_user_code(home) : Base.moduleroot(home) in homes) && read_method!(reach, match.method)
        end
    end
    return reach
end

function read_method!(reach::Reach, method::Method)
    method in reach.methods && return
    length(push!(reach.methods, method)) <= MOST_METHODS_READ || refuse(:unsupported, "it calls too much code to look for gradient rules in")
    foreach(T -> push!(reach.named_types, Base.rewrap_unionall(T isa Core.TypeofVararg ? Base.unwrapva(T) : T, method.sig)),
            Base.unwrap_unionall(method.sig).parameters[2:end])
    isdefined(method, :source) && method.source !== nothing || return
    named = named_values!(Any[], Expr(:block, Base.uncompressed_ast(method).code...))
    for home in named, name in (home isa Module ? filter(each -> each isa Symbol, named) : ()) # as in `Zygote.hook`
        isdefined(home, name) && !is_among(getglobal(home, name), named) && push!(named, getglobal(home, name))
    end
    for value in named
        value isa Type && push!(reach.named_types, value)
        holds_any(each -> (add_callee!(reach, each); false), value, DEEPEST_MODEL - 4)
    end
end

function add_callee!(reach::Reach, @nospecialize value)
    T = value isa Type ? Base.unwrap_unionall(value) : typeof(value)
    T isa DataType && (value isa Function || is_user_code(T.name.module)) || return
    any(known -> known.name === T.name, reach.callees) || push!(reach.callees, T)
    return nothing
end

function named_values!(named::Vector{Any}, @nospecialize code)
    code isa Expr && (foreach(part -> named_values!(named, part), code.args); return named)
    code isa Core.ReturnNode && isdefined(code, :val) && return named_values!(named, code.val)
    code isa GlobalRef && return push!(named, global_or_unset(code.mod, code.name))
    return code isa QuoteNode ? push!(named, code.value) : code isa Union{Function,Module,Type} ? push!(named, code) : named
end

"The names of the types that the user's methods of `rule_functions`, such as `rrule`, are for."
function types_with_rules(rule_functions::Tuple, homes::Set{Module})
    found = Base.IdSet{Core.TypeName}()
    for f in rule_functions, method in methods(f)
        is_user_code(method.module) || continue
        for parameter in Base.unwrap_unionall(method.sig).parameters[2:end], T in Base.uniontypes(upper_bound(parameter))
            T = upper_bound(T)
            T isa DataType && T.name === Type.body.name && (T = upper_bound(T.parameters[1]))
            T isa DataType || continue
            is_for_them = T <: Function && isconcretetype(T) && T !== typeof(Broadcast.broadcasted) && Base.moduleroot(method.module) in homes
            (is_for_them || is_user_code(T.name.module)) && push!(found, T.name)
        end
    end
    return found
end

upper_bound(@nospecialize T) = T isa TypeVar ? upper_bound(T.ub) : T isa Core.TypeofVararg ? Any : Base.unwrap_unionall(T)

callee_name(T::DataType) = nameof(T <: Function && isdefined(T, :instance) ? T.instance : T)

"Why the gradient of code that starts at these types may be other than that of its ops, or `nothing`."
function find_gradient_rule(types, rule_functions::Tuple)
    reach = Reach(types)
    ruled = types_with_rules(rule_functions, union(reach.homes, [Main]))
    for T in reach.callees
        callee_name(T) in GRADIENT_CONTROLS && !is_user_code(T.name.module) && return "it uses `$(callee_name(T))`"
        S = T
        while S !== Any
            S.name in ruled && return "`$(callee_name(T))` has a gradient rule of its own"
            S = supertype(S)
        end
    end
    return nothing
end

"Whether the code could tell `part` from `wrapped`."
function may_look_at_type(reach::Reach, @nospecialize(part), @nospecialize wrapped)
    any(T -> callee_name(T) in (:fieldnames, :nameof, :hasfield, :fieldtype), reach.callees) && return true
    return any(T -> T isa Type && part isa T && !(wrapped isa T), reach.named_types)
end
