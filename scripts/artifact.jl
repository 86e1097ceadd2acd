# Packs the bundled libraries as a tarball, and writes the entry by which Pkg finds it.
# usage: julia artifact.jl BUNDLE FOLDER [URL OF THE FOLDER THAT WILL HOLD THE TARBALL]

import SHA, Tar, TOML
using Base.BinaryPlatforms: HostPlatform, arch, libc, os

bundle, folder = ARGS[1], abspath(ARGS[2])
version = TOML.parsefile(joinpath(@__DIR__, "..", "julia", "Project.toml"))["version"]
platform = Dict("arch" => arch(HostPlatform()), "os" => os(HostPlatform()), "libc" => libc(HostPlatform()))
name = "libbriki-$version-$(platform["arch"])-$(platform["os"]).tar.gz"

plain, packed = Tar.create(bundle), joinpath(mkpath(folder), name)
run(pipeline(`gzip -n`; stdin = plain, stdout = packed))
download = Dict("url" => rstrip(get(ARGS, 3, "file://$folder"), '/') * "/$name", "sha256" => bytes2hex(open(SHA.sha256, packed)))
entry = merge(platform, Dict("git-tree-sha1" => Tar.tree_hash(plain), "download" => [download]))
open(io -> TOML.print(io, Dict("libbriki" => [entry]); sorted = true), joinpath(folder, "Artifacts.toml"), "w")
println(packed, "\n", joinpath(folder, "Artifacts.toml"))
