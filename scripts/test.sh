#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go on to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment dev
cd "$root"
ruff check .
ruff format --check .
scripts/typecheck.sh
pytest "$@"
