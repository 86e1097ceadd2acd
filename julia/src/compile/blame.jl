# Why the Julia code of a call has to run, and at which line. It is put into words only if `explain` asks.

"Where the user's code names a value: in a statement of a method, as a closure's variable, or with no `owner` as an argument."
struct Origin
    owner::Any
    statement::Int
    name::Symbol
end

function statement_line(method::Method, statement::Int)
    statement == 0 && return method.line
    code = Base.uncompressed_ast(method)
    @static if VERSION >= v"1.12"
        lines = Base.IRShow.buildLineInfoNode(code.debuginfo, method, statement)
        return isempty(lines) ? method.line : first(lines).line
    else
        return code.codelocs[statement] == 0 ? method.line : code.linetable[code.codelocs[statement]].line
    end
end

location(file::Symbol, line::Integer) = string(basename(String(file)), ":", line)

function site(origin::Origin)
    owners = origin.owner isa Method ? [origin.owner] : origin.owner === nothing ? Method[] : collect(methods(origin.owner))
    (isempty(owners) || author(owners[1].module) !== :user) && return "it"
    return location(owners[1].file, statement_line(owners[1], origin.statement))
end

"A fault of a value or a function that the code uses."
struct Blame
    origin::Origin
    fault::String # such as "changes"
end

function reason((; origin, fault)::Blame, @nospecialize f)
    named = origin.name === Symbol() ? "an argument" : "`$(origin.name)`"
    return string(origin.owner === nothing ? site(f) : site(origin), " uses ", named, ", which ", fault)
end

"Something that the call did, with the backtrace from that moment if there is one."
struct Deed
    words::String # such as "reads a tensor's values on the host"
    stack::Union{Vector,Nothing}
end
Deed(words::String) = Deed(words, nothing)

"Base's files have relative paths, and an inlined frame does not know its module."
function is_by_user(frame::Base.StackFrame)
    home, file = parentmodule(frame), String(frame.file)
    home === nothing || return author(home) === :user
    return !(startswith(file, dirname(@__DIR__)) || startswith(file, "./") || occursin("stdlib", file) || (endswith(file, ".jl") && !isabspath(file)))
end

function reason((; words, stack)::Deed, @nospecialize f)
    frames = stack === nothing ? Base.StackFrame[] : stacktrace(stack)
    inside = Iterators.takewhile(frame -> frame.func !== :run_deferring, frames)
    for frame in Iterators.filter(is_by_user, inside)
        return string(location(frame.file, frame.line), " ", words)
    end
    return string(site(f), " ", words)
end

reason(words::String, @nospecialize _) = words

"The line at which a function starts."
site(@nospecialize f) = (found = site(Origin(f, 0, Symbol())); found == "it" ? found : "the function at $found")
