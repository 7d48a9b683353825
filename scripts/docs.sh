#!/usr/bin/env bash
# Writes the manual's generated pages again, and builds the site in site/. A broken link is an error.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up requirements.txt requirements-dev.txt
cd "$root"
"$python" scripts/manual.py
exec "$python" -m mkdocs build "$@"
