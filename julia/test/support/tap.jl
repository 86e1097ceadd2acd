# Each `@case` is one line of TAP. Test's macros are not used, as they expand to so much code that compiling it would take
# most of the run.

const VERDICTS = Bool[]
const CHECKS = Union{String,Nothing}[] # of the current case: why each one failed

function check(passed::Bool, place::LineNumberNode, @nospecialize expression)
    push!(CHECKS, passed ? nothing : "$(basename(String(place.file))):$(place.line) is false: $expression")
    return nothing
end

macro test(expression)
    return :(check($(esc(expression)), $(QuoteNode(__source__)), $(QuoteNode(expression))))
end

function run_case(title::String, body::Expr)
    empty!(CHECKS)
    try
        Core.eval(@__MODULE__, Expr(:let, Expr(:block), body))
    catch cause
        push!(CHECKS, sprint(showerror, cause, catch_backtrace()))
    end
    isempty(CHECKS) && push!(CHECKS, "it checked nothing")
    push!(VERDICTS, all(isnothing, CHECKS))
    println(last(VERDICTS) ? "ok " : "not ok ", length(VERDICTS), " - ", title)
    for failure in filter(!isnothing, CHECKS), line in first(split(failure, '\n'), 24)
        println("# ", line)
    end
    flush(stdout)
end

macro case(title, body)
    return :(run_case($(esc(title)), $(QuoteNode(body))))
end

function skip_case(title, reason)
    push!(VERDICTS, true)
    println("ok ", length(VERDICTS), " - ", title, " # SKIP ", reason)
end

function finish_tap()
    println("1..", length(VERDICTS))
    exit(all(VERDICTS) && !isempty(VERDICTS) ? 0 : 1)
end

"What `f` throws, or `nothing`."
function thrown(@nospecialize f)
    try
        f()
    catch error
        return error
    end
    return nothing
end

"Whether `f` throws a `BrikiError`. One with another code, or without `words` in its message, goes on to fail the case."
function refuses(@nospecialize(f), code::Symbol, words::String = "")
    try
        f()
    catch error
        error isa BrikiError && error.code === code && occursin(words, error.message) || rethrow()
        return true
    end
    return false
end

"Runs Julia code in another process with this one's packages, and gives whether it succeeded and all that it printed."
function run_julia(arguments::Cmd; environment...)
    command = addenv(`$(Base.julia_cmd()) --startup-file=no $arguments`, "JULIA_LOAD_PATH" => join(Base.load_path(), ':'),
                     (String(name) => value for (name, value) in environment)...)
    output = IOBuffer()
    return success(pipeline(command; stdout = output, stderr = output)), String(take!(output))
end

"Imports packages that are no dependencies. Where one cannot be loaded, the cases under `title` are skipped."
function found(title, packages...)
    absent = [name for name in packages if Base.find_package(name) === nothing]
    isempty(absent) || skip_case(title, "not installed: $(join(absent, ", "))")
    isempty(absent) && foreach(name -> @eval(import $(Symbol(name))), packages)
    return isempty(absent)
end
