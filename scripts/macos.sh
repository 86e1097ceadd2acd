# A toolchain that builds for macOS on Debian or Ubuntu. It is sourced after setup.sh.
# shellcheck disable=SC2154

# Unpacks the system's source package $1 in the folder $2, leaving APT's own lists as they are.
fetch_source() (
    local system options=(-qq -o "Dir::Etc::SourceList=$2/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$2/lists" -o "Dir::Cache=$2")
    mkdir -p "$2/lists/partial" && cd "$2" || exit
    read -r _ system < <(grep '^Vendor:' /etc/dpkg/origins/default)
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Created-By: Packages' | grep -i "/$system/ " | sort -u >sources.list
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --download-only "$1"
    tar -xf "$1"_*.orig.tar.* --strip-components 1
)

# Makes the prefix $tools/macos/$1 for the processor $1, with a compiler and the libraries that Briki uses.
# Zig brings macOS's C headers and the list of what its C library exports.
need_macos_toolchain() {
    local prefix=$tools/macos/$1 source=$tools/macos/protobuf-c zig platform=osx-${1/aarch/arm}
    need_venv macos
    [[ ! -f $prefix/lib/libprotobuf-c.dylib ]] || return 0
    say "installing a toolchain for macOS in $prefix"
    micromamba create -q -y -p "$prefix" --platform "${platform/x86_/}" --override-channels -c conda-forge libffi zlib

    zig=$("$tools/venv/bin/python" -c 'import ziglang; print(*ziglang.__path__)')/zig
    mkdir -p "$prefix/bin"
    printf '#!/usr/bin/env bash\nexec %q cc -target %s-macos.11.0 -fno-sanitize=undefined "$@"\n' "$zig" "$1" >"$prefix/bin/cc"
    chmod +x "$prefix/bin/cc"

    [[ -d $source/protobuf-c ]] || fetch_source protobuf-c "$source"
    install -D {"$source","$prefix/include"}/protobuf-c/protobuf-c.h
    "$prefix/bin/cc" -shared -Wl,-install_name,@rpath/libprotobuf-c.dylib "$source/protobuf-c/protobuf-c.c" \
        -o "$prefix/lib/libprotobuf-c.dylib"
}
