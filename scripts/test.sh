#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest, with paths relative to the checkout.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up requirements.txt requirements-dev.txt
cd "$root"
[[ -z $(lacking "$python" pytest) ]] ||
    fail "$python lacks pytest. Add it with: $(printf '%q ' "$python" -m pip install -r "$root/requirements-dev.txt")"
exec "$python" -m pytest "$@"
