# Where the library is. The package's build step reads this file too.

import Artifacts, Libdl

const PACKAGE_FOLDER = dirname(@__DIR__)
const LIBRARY_FILE = "libbriki." * Libdl.dlext
const BUILT_PREFIX = joinpath(PACKAGE_FOLDER, "deps", "usr")

"The folder that Pkg has unpacked for this platform's entry in `Artifacts.toml`, if there is one."
function artifact_folders()
    list = joinpath(PACKAGE_FOLDER, "Artifacts.toml")
    tree = isfile(list) ? Artifacts.artifact_hash("libbriki", list) : nothing
    return tree === nothing ? String[] : [Artifacts.artifact_path(tree)]
end

"A path, or else a bare name for the system's loader."
function find_library()
    named = get(ENV, "BRIKI_LIBRARY", "")
    isempty(named) || return named
    for folder in (joinpath(dirname(PACKAGE_FOLDER), "build", "lib"), joinpath(BUILT_PREFIX, "lib"))
        isfile(joinpath(folder, LIBRARY_FILE)) && return joinpath(folder, LIBRARY_FILE)
    end
    unpacked = filter(isfile, joinpath.(artifact_folders(), LIBRARY_FILE))
    return isempty(unpacked) ? LIBRARY_FILE : unpacked[1]
end
