#!/usr/bin/env bash
# mypy on the source. In a checkout `hcsoinn` looks like one file to mypy, so it is shown the installed shape, as links.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tree=$root/.mypy_cache/tree
mkdir -p "$tree/hcsoinn"
ln -sf "$root/hcsoinn.py" "$tree/hcsoinn/__init__.py"
ln -sf "$root"/{main.py,trainer.py,backbone,convs,models,utils} "$tree/hcsoinn/"
cd "$tree"
python -m mypy --config-file "$root/pyproject.toml" hcsoinn "$root"/scripts/*.py "$root"/scripts/*/*.py
