# Runs one suite, given as "path" or "path@variant", from the repository's root.
set -euo pipefail

suite=${1%@*} variant=native
[[ $1 != *@* ]] || variant=${1#*@}
export PYTHONPATH=$PWD/python:$PWD${PYTHONPATH:+:$PYTHONPATH}
export OMP_NUM_THREADS=1 # suites run side by side, and the peers' threads would spin
source scripts/variant.sh "$variant"

case $suite in
unavailable) echo "1..0 # SKIP $(why_unavailable)" ;;
*.c) exec "${launcher[@]}" "$folder/${suite%.c}" ;;
*.py) exec "${python_launcher[@]}" "${BRIKI_PYTHON:-python3}" "$suite" ;;
*) exec "$suite" ;;
esac
