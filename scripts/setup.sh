# What the commands of ./dev share: installing their needs, and building.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${BRIKI_TOOLS:-$root/.tools}
cores=$(getconf _NPROCESSORS_ONLN)
if command -v nproc >/dev/null; then cores=$(env -u OMP_NUM_THREADS nproc); fi
export PYTHONPATH=$root/python:$tools/cuda${PYTHONPATH:+:$PYTHONPATH}
export CCACHE_NOHASHDIR=1 # so that the copies which the installs' tests build are not compiled again

say() { echo "dev: $*" >&2; }
die() { say "$@" && exit 1; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "there is no sudo here. As root, run: $*"
    fi
}

need_packages() {
    if ! command -v apt-get >/dev/null; then
        say "this is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    as_root apt-get update -qq >&2
    # A fresh Ubuntu often holds the lock while it upgrades itself.
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=600 "${missing[@]}" >&2
}

# Installs scripts/requirements/$2.txt into the environment $1, unless that very list is there already.
need_requirements() {
    local list=$root/scripts/requirements/$2.txt stamp=$1/$2.installed
    cmp -s "$list" "$stamp" && return
    say "installing the Python packages for $2 in $1"
    PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install -q --disable-pip-version-check -r "$list" >&2
    cp "$list" "$stamp"
}

need_venv() {
    if [[ ! -x $tools/venv/bin/pip ]]; then
        need_packages python3 python3-venv ca-certificates
        PATH=/usr/bin:$PATH python3 -m venv "$tools/venv"
    fi
    need_requirements "$tools/venv" "$1"
}

# PyTorch and the other libraries that tests and benchmarks compare Briki with.
need_peers() {
    local list=$root/scripts/requirements/peers.txt stamp=$tools/peers/peers.installed
    if [[ -n ${BRIKI_PYTHON:-} ]] || cmp -s "$list" "$stamp"; then return; fi
    command -v micromamba >/dev/null ||
        die "this needs PyTorch. Install micromamba, or set BRIKI_PYTHON to a Python with the packages in $list"
    say "installing PyTorch and ONNX Runtime in $tools/peers"
    micromamba create -q -y -p "$tools/peers" --override-channels -c conda-forge --file "$list" >&2
    cp "$list" "$stamp"
}

# Sets BRIKI_PYTHON to a Python with the requirements named $1, and with the peers if they have been installed.
need_python() {
    if [[ -n ${BRIKI_PYTHON:-} ]]; then
        return
    elif [[ -f $tools/peers/peers.installed ]]; then
        need_requirements "$tools/peers" "$1"
        export BRIKI_PYTHON=$tools/peers/bin/python
    else
        need_venv "$1"
        export BRIKI_PYTHON=$tools/venv/bin/python
    fi
}

# Installs the wheels of scripts/requirements/$1.txt in the folder $2, unless they are there.
need_nvidia_wheels() {
    local list=$root/scripts/requirements/$1.txt
    cmp -s "$list" "$2/installed" && return
    need_venv demo
    say "installing NVIDIA's libraries (about 1.5 GB) in $2"
    rm -rf "$2"
    PIP_ROOT_USER_ACTION=ignore "$tools/venv/bin/python" -m pip install -q --disable-pip-version-check \
        --target "$2" -r "$list" >&2
    cp "$list" "$2/installed"
}

# NVIDIA's headers and libraries, for a machine that has a GPU or must check the plug-in, unless it has them already.
need_cuda() {
    local newest capability driver wheels=cuda13
    newest=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null | sort -n | tail -1) ||
        newest=''
    IFS=', ' read -r capability driver <<<"$newest"
    if [[ $driver ]] && ((${capability/./} < 75)); then
        wheels=cuda-pascal # even beside a system's toolkit, which has most likely dropped the card
    elif [[ -f ${CUDA_HOME:-/usr/local/cuda}/include/cudnn.h || (-z $driver && ${BRIKI_REQUIRE_PEERS:-} != 1) ]]; then
        return 0
    elif [[ $driver ]] && ((${driver%%.*} < 580)); then
        wheels=cuda12
    fi
    need_nvidia_wheels "$wheels" "$tools/cuda"
}

# Sets BRIKI_SYSROOT to glibc 2.28 with a libffi and a zlib for it, if there is micromamba to fetch them.
need_sysroot() {
    local name package prefix=$tools/glibc-2.28
    local sysroot=$prefix/$HOSTTYPE-conda-linux-gnu/sysroot
    if [[ ${BRIKI_SYSROOT:-} ]]; then
        return
    elif [[ ! -f $sysroot/usr/lib64/libz.a ]]; then
        if ! command -v micromamba >/dev/null; then
            say "without micromamba, this builds for the system's own glibc, and not for 2.28"
            export BRIKI_SYSROOT=/
            return
        fi
        say "installing glibc 2.28 in $prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge \
            "sysroot_linux-${HOSTTYPE#x86_}=2.28" libffi zlib >&2
        for name in libffi zlib; do # a package's licence stays in micromamba's cache
            package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$prefix/conda-meta/$name"-*.json)
            install -Dm644 "$package/info/licenses/LICENSE" "$sysroot/usr/share/licenses/$name/LICENSE"
        done
        cp "$prefix"/include/*.h "$sysroot/usr/include"
        cp "$prefix"/lib/lib{ffi,z}.a "$sysroot/usr/lib64"
    fi
    export BRIKI_SYSROOT=$sysroot AUDITWHEEL_PLAT=manylinux_2_28_$HOSTTYPE
}

build() {
    need_packages gcc libc6-dev scons pkg-config libffi-dev libprotobuf-c-dev protobuf-c-compiler zlib1g-dev
    need_cuda
    (cd "$root" && scons -Q -j "$cores" "$@")
}

# For builds in which the kernels of one instruction set stand for all.
one_isa() {
    if [[ $(uname -m) == x86_64 ]]; then
        grep -qw avx2 /proc/cpuinfo && echo avx2 || echo portable
    fi
}
