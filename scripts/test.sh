#!/usr/bin/env bash
# Runs the quick tests in two processes, or with --slow or --thorough those that are marked so.
# Other arguments go to pytest in place of that. Paths are relative to the checkout.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up requirements.txt requirements-dev.txt
cd "$root"
[[ -z $(lacking "$python" pytest) ]] ||
    fail "$python lacks pytest. Add it with: $(printf '%q ' "$python" -m pip install -r "$root/requirements-dev.txt")"
# A file's tests stay together, since they share what they have compiled. Sorting the files by their number of
# tests would leave the slowest, which have one or two, for the end.
case $* in
"") marks="not slow" ;;
--slow) marks="slow and not thorough" ;;
--thorough) marks=thorough ;;
*) marks= ;;
esac
if [[ $marks ]]; then
    set -- -m "$marks"
    [[ -n $(lacking "$python" xdist) ]] || set -- "$@" --numprocesses=2 --dist=loadfile --no-loadscope-reorder
fi
exec "$python" -m pytest "$@"
