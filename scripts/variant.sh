# A variant is one way to run the suites. This loads the variant $1, whose file may replace any of these defaults and
# export variables.

suites=(tests/*/test_*.py tests/*/*.t tests/*/*.c)
folder=build # where its C programs are
launcher=()  # what they are run through
python_launcher=()

# Installs what it needs, and builds the C programs that it is given.
prepare() { build library examples fixtures "$@"; }

# Prints a reason if this machine cannot run it.
why_unavailable() { :; }

# shellcheck source=/dev/null
source "scripts/variants/$1.sh"
