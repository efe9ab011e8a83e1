#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go on to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment dev
cd "$root"
ruff check .
ruff format --check .
scripts/typecheck.sh
# The networks are tiny, so the cores are better spent on files side by side than on threads.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
