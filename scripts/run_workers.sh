#!/usr/bin/env bash
# Trains one run on several workers. See --help.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up requirements.txt
exec "$python" "$root/scripts/run_workers.py" "$@"
