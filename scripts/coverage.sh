# Runs the suites on a library that counts its lines, and fails if they reach less than 90% of capi and core.
source "$(dirname "$0")/setup.sh"
cd "$root"

folder=build/coverage
need_venv coverage
build coverage=1 isas="$(one_isa)" build=$folder
find $folder -name '*.gcda' -delete

status=0
BRIKI_LIBRARY=$root/$folder/lib/libbriki.so LD_LIBRARY_PATH=$root/$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    bash scripts/test.sh --on native "$@" || status=$?
"$tools/venv/bin/gcovr" -j "$cores" --filter capi/ --filter core/ --fail-under-line 90 $folder
exit $status
