# Prints TAP. Arguments choose files by name, as in `julia --project=julia julia/test/runtests.jl layers compile`.
module BrikiTests

Base.Experimental.@compiler_options optimize = 0 compile = min infer = false # each line runs once

using Briki, LinearAlgebra, Random

include("support/tap.jl")
include("support/references.jl")
include("support/frameworks.jl")

const DEVICE = device(get(ENV, "BRIKI_DEVICE", "cpu"))
const SUITES = sort!([first(splitext(name)) for name in readdir(@__DIR__) if endswith(name, ".jl") && name != "runtests.jl"])

for suite in (isempty(ARGS) ? SUITES : ARGS)
    suite in SUITES || error("there is no suite $suite. Choose from $(join(SUITES, ", "))")
    Random.seed!(1)
    Briki.seed!(1)
    include("$suite.jl")
end
finish_tap()

end
