# `Pkg.develop` brings the whole repository, whose library this builds. `Pkg.add` brings only the package.

root = dirname(dirname(@__DIR__))
if isfile(joinpath(root, "SConstruct")) && isempty(get(ENV, "BRIKI_LIBRARY", ""))
    command = Cmd(`scons -Q -j $(Sys.CPU_THREADS)`; dir = root)
    Sys.which("scons") !== nothing && success(pipeline(command; stdout, stderr)) ||
        error("cannot build Briki's library. Run ./dev build in $root, which installs what that needs.")
end
