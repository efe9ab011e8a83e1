# Sourced by the other scripts: activates the checkout's .venv, making or updating it first if need be.
# Set HCSOINN_VENV to keep the environment elsewhere, and PYTHON to choose the interpreter that makes it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${HCSOINN_VENV:-$root/.venv}

version_of() {  # interpreter
  "$1" -c 'import sys; assert sys.version_info >= (3, 14); print(*sys.version_info[:2], sep=".")' 2>/dev/null
}

# The version in .python-version if it is installed, and otherwise a later one.
find_python() {
  local name place path
  for name in "python$(tr -d '[:space:]' <"$root/.python-version")" python3 python3.15; do
    # Inside the checkout pyenv runs only the version in .python-version, and outside it only the user's own.
    for place in "$root" /; do
      path=$(cd "$place" && "$name" -c 'import sys; print(sys.executable)' 2>/dev/null) || continue
      if version_of "$path" >/dev/null; then
        echo "$path"
        return
      fi
    done
  done
}

use_environment() {  # [extra]
  local extra=${1:-} python wanted
  local stamp="$venv/installed${extra:+-$extra}"
  python=${PYTHON:-$(find_python)}
  if ! version_of "$python" >/dev/null; then
    echo "error: hcsoinn needs Python 3.14 or later; install it, or name it in the variable PYTHON" >&2
    exit 2
  fi
  if [ ! -x "$venv/bin/pip" ] || [ "$(version_of "$venv/bin/python")" != "$(version_of "$python")" ]; then
    # Only a folder that is an environment is ever emptied.
    "$python" -m venv $([ ! -f "$venv/pyvenv.cfg" ] || echo --clear) "$venv"
  fi
  wanted=$(echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv (once; PyTorch is a large download)" >&2
    "$venv/bin/python" -m pip install --quiet --editable "$root${extra:+[$extra]}" >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
