# Finds or installs Julia. It is sourced after setup.sh.
# shellcheck disable=SC2154

is_supported_julia() { [[ $("$1" --version 2>/dev/null) =~ \ 1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 10)); }

# Unpacks the Julia project's own build of release $1 as the folder $2.
download_julia() {
    local site=https://julialang-s3.julialang.org/bin processor archive
    processor=$(uname -m)
    archive=julia-$1-linux-$processor.tar.gz
    need_packages curl ca-certificates
    rm -rf "$2.part" && mkdir -p "$2.part" && (
        cd "$2.part" &&
            curl -fsSLO --connect-timeout 20 "$site/linux/${processor/x86_64/x64}/${1%.*}/$archive" &&
            curl -fsSL --connect-timeout 20 "$site/checksums/julia-$1.sha256" | grep " $archive\$" | sha256sum --check --quiet &&
            tar -xzf "$archive" && mv "julia-$1" "$2"
    ) && rm -rf "$2.part"
}

# Installs release $1 as $tools/julia-1.N, unless that is there. conda-forge has a patch release of its own.
install_julia() {
    local folder=$tools/julia-${1%.*}
    is_supported_julia "$folder/bin/julia" && return
    say "installing Julia ${1%.*} in $folder"
    rm -rf "$folder"
    if command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$folder" --override-channels -c conda-forge "julia=${1%.*}" >&2
    else
        download_julia "$1" "$folder" >&2
    fi
}

# Once, and not by each of the suites that run side by side. They report a failure.
precompile_package() { "$1" --startup-file=no --project="$root/julia" -e 'using Briki' >&2 || true; }

# Sets BRIKI_JULIA, unless there is no Julia and none can be installed. With an argument it installs nothing.
need_julia() {
    local own=$tools/julia-1.12/bin/julia
    if [[ ${BRIKI_JULIA:-} ]]; then
        is_supported_julia "$BRIKI_JULIA" || die "BRIKI_JULIA names $BRIKI_JULIA, which is not Julia 1.10 or later"
    elif is_supported_julia julia; then
        BRIKI_JULIA=$(command -v julia)
    elif is_supported_julia "$own" || { [[ -z ${1:-} ]] && install_julia 1.12.5; }; then
        BRIKI_JULIA=$own
    else
        return 1
    fi
    export BRIKI_JULIA
    precompile_package "$BRIKI_JULIA"
}
