#!/usr/bin/env bash
# Install, then learn the ten digits in five tasks with ViT-Tiny. Arguments go on to main.py.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment
python "$root/main.py" --config "$root/exps/demo.json" "$@"
