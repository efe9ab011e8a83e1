#!/usr/bin/env bash
# Check a GPU within 8 minutes, with no download and no install. Arguments go on to benchmark.py.
# It runs in the checkout's .venv if there is one, and otherwise in the active Python. PYTHON names another.
set -uo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
if [ -x "$venv/bin/python" ]; then python=${PYTHON:-$venv/bin/python}; else python=${PYTHON:-python3}; fi
export HCSOINN_CHECK_DEVICE=${HCSOINN_CHECK_DEVICE:-cuda} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
failed=()

part() {  # title, seconds, arguments of Python
  echo -e "\n== $1"
  timeout --foreground --kill-after=5 "$2" "$python" "${@:3}"
  case $? in
    0) ;;
    124 | 137) failed+=("$1 (stopped at $2 s)") ;;
    130) exit 130 ;;
    *) failed+=("$1") ;;
  esac
}

part "Packages and device" 40 -c '
import os, sys
from importlib.util import find_spec

needed = "torch torchvision timm huggingface_hub numpy scipy sklearn pydantic easydict PIL matplotlib tqdm filelock"
if missing := [name for name in f"{needed} threadpoolctl safetensors pytest".split() if not find_spec(name)]:
    sys.exit("error: this Python lacks " + ", ".join(missing))
import torch

if os.environ["HCSOINN_CHECK_DEVICE"] != "cpu" and not torch.cuda.is_available():
    sys.exit("error: PyTorch can use no GPU here")
print("Python", sys.version.split()[0], "and PyTorch", torch.__version__)'
[ ${#failed[@]} = 0 ] || exit 2

# Only files that mention a GPU are collected, as others may need packages that are not here.
mapfile -t files < <(grep -lE 'needs_cuda|cuda\.is_available' tests/test_*.py | grep -v test_gpu.py)
pytest=(-m pytest -q --tb=short --continue-on-collection-errors)
OMP_NUM_THREADS=1 part "CUDA tests" 200 "${pytest[@]}" -p tests.gpu_only "${files[@]}"
OMP_NUM_THREADS=1 part "Every method's steps against the CPU's" 130 "${pytest[@]}" tests/test_gpu.py
part "Speed and memory" 85 scripts/benchmark.py --only throughput --repeats 10 --device "$HCSOINN_CHECK_DEVICE" "$@"

if [ ${#failed[@]} != 0 ]; then
  printf '\nFailed: %s' "${failed[@]}"
  echo " ($SECONDS s in all)"
  exit 1
fi
echo -e "\nPassed on $HCSOINN_CHECK_DEVICE in $SECONDS s."
