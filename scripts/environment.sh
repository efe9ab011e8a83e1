# Sourced by the other scripts: activates the checkout's .venv, making or updating it first if need be.
# Set HCSOINN_VENV to keep the environment elsewhere, and PYTHON to choose the interpreter that makes it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${HCSOINN_VENV:-$root/.venv}

use_environment() {  # [extra]
  local extra=${1:-} wanted
  local stamp="$venv/installed${extra:+-$extra}"
  wanted=$(echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv (once; PyTorch is a large download)" >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable "$root${extra:+[$extra]}" >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
