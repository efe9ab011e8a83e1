#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go on to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment dev
cd "$root"
ruff check .
ruff format --check .
scripts/typecheck.sh
OMP_NUM_THREADS=1 pytest "$@"  # the networks are tiny, and threads that share a core wait on each other
