# Makes sure that `using Briki` will find a library, by building one if need be, or else fails and says what is missing.

push!(LOAD_PATH, "@stdlib")
import LibGit2
include("../src/locate.jl")

const UUID = Base.UUID("ab6503ad-79b1-48bf-b8e2-dd3db685e453")
const HEADERS = ["ffi.h" => "libffi", "zlib.h" => "zlib", "protobuf-c/protobuf-c.h" => "protobuf-c"]

function give_up(cause)
    error("""
        Briki's library cannot be built: $cause.
        On Debian or Ubuntu, install what that needs with
            sudo apt-get install gcc libc6-dev scons libffi-dev zlib1g-dev libprotobuf-c-dev protobuf-c-compiler
        or set BRIKI_LIBRARY to the path of a $LIBRARY_FILE that was built elsewhere. Then run Pkg.build("Briki").""")
end

function missing_needs()
    compiler = split(get(ENV, "CC", "cc"))
    absent = [tool for tool in (compiler[1], "scons", "protoc-c") if Sys.which(tool) === nothing]
    compiler[1] in absent && return absent
    has(header) = success(pipeline(`$compiler -E -x c -include $header -`; stdin = devnull))
    return [absent; ["the headers of $library" for (header, library) in HEADERS if !has(header)]]
end

function scons(root, arguments...)
    absent = missing_needs()
    isempty(absent) || give_up("this system lacks " * join(absent, ", ", " and "))
    success(pipeline(Cmd(`scons -Q -j $(Sys.CPU_THREADS) $arguments`; dir = root); stdout, stderr)) || give_up("SCons failed, as shown above")
end

"Pkg names a package's folder after the hash of its tree."
function has_this_package(tree::LibGit2.GitTree)
    package = try
        tree["julia"]
    catch cause
        cause isa Union{KeyError,LibGit2.GitError} ? (return false) : rethrow()
    end
    return Base.version_slug(UUID, Base.SHA1(string(LibGit2.GitHash(package)))) == basename(PACKAGE_FOLDER)
end

function write_tree(tree::LibGit2.GitTree, folder)
    mkpath(folder)
    for entry in (tree[i] for i in 1:LibGit2.count(tree))
        path, T = joinpath(folder, LibGit2.filename(entry)), LibGit2.entrytype(entry)
        T === LibGit2.GitTree && write_tree(T(entry), path)
        T === LibGit2.GitBlob && write(path, LibGit2.rawcontent(T(entry)))
    end
end

"`Pkg.add` installs `julia/` alone, but keeps a clone. This writes out the newest commit there that has this very package."
function unpack_sources(folder)
    for clones in filter(isdir, joinpath.(DEPOT_PATH, "clones")), clone in readdir(clones; join = true)
        isfile(joinpath(clone, "HEAD")) || continue
        repository = LibGit2.GitRepo(clone)
        walker = LibGit2.GitRevWalker(repository)
        for name in LibGit2.ref_list(repository)
            target = LibGit2.peel(LibGit2.GitReference(repository, name))
            target isa LibGit2.GitCommit && LibGit2.push!(walker, LibGit2.GitHash(target))
        end
        for id in sort!(walker; by = LibGit2.Consts.SORT_TIME)
            tree = LibGit2.GitTree(LibGit2.GitCommit(repository, id))
            has_this_package(tree) && return write_tree(tree, folder)
        end
    end
end

function provide_library()
    checkout, named = dirname(PACKAGE_FOLDER), get(ENV, "BRIKI_LIBRARY", "")
    isempty(named) && isfile(joinpath(checkout, "SConstruct")) && return scons(checkout)
    Libdl.dlopen(find_library(); throw_error = false) === nothing || return
    isempty(named) || error("BRIKI_LIBRARY names $named, which cannot be loaded. Correct or unset it, and run Pkg.build(\"Briki\").")
    mktempdir() do folder
        unpack_sources(folder)
        isfile(joinpath(folder, "SConstruct")) ||
            give_up("its C sources did not come with the package. Add it from a git URL of the whole repository")
        scons(folder, "install_shared", "prefix=$BUILT_PREFIX")
    end
end

provide_library()
