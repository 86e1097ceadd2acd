source "$(dirname "$0")/setup.sh"
cd "$root"

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }

status=0
check() {
    say "$1"
    "${@:2}" || status=1
}

lint_c() {
    need_packages clang-tidy libcjson-dev libopenmpi-dev
    check clang-format xargs clang-format --dry-run --Werror < <(sources '*.c' '*.cpp' '*.h')
    build isas="$(one_isa)" compile_commands
    check clang-tidy python scripts/tidy.py build/compile_commands.json "$cores" ${TIDY_ONLY:+"$TIDY_ONLY"}
}

lint_floors() {
    check floors python scripts/floors.py "$root"
}

lint_python() {
    check "ruff format" ruff format --quiet --check
    check "ruff check" ruff check --quiet
    check mypy mypy --no-error-summary
}

lint_shell() {
    need_packages shellcheck
    check ShellCheck xargs shellcheck < <(sources dev .ci/run "*.sh")
}

need_packages git
need_venv lint
PATH=$tools/venv/bin:$PATH
(($#)) || set -- floors python shell c
for language; do
    [[ $(type -t "lint_$language") ]] || die "cannot lint '$language': choose from c, floors, python and shell"
    "lint_$language"
done
((status == 0)) || die "lint found faults"
