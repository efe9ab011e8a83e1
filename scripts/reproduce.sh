#!/usr/bin/env bash
# Install, then make one of the paper's tables or figures. Arguments go on to reproduce.py.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment
exec python "$root/scripts/reproduce.py" "$@"
