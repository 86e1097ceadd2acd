source "$(dirname "$0")/setup.sh"

build "$@"
