#!/bin/sh
# Usage: create_venv.sh DIRECTORY [PYTHON...]
#
# Ensures that DIRECTORY is a virtual environment with pip and a supported Python version.
#
# - A usable environment is kept. One with an unsupported or missing interpreter is recreated.
# - PYTHON, if given, is the only candidate, and replaces an environment of another interpreter.
# - Otherwise the newest supported interpreter on PATH or under pyenv that can create an environment is used.
set -eu

VERSIONS="3.14 3.13 3.12 3.11 3.10" # newest first; must match requires-python in pyproject.toml
NEWEST=${VERSIONS%% *}
RANGE="${VERSIONS##* } to $NEWEST"

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

# Usage: get_executable VERSIONS PYTHON...
# Prints the executable behind a shim or virtual environment. Fails unless its version is in VERSIONS, it has
# ssl (pip needs it), and it is CPython with the GIL (some dependencies have no wheel for other builds).
get_executable() {
    accepted_versions=$1
    shift
    "$@" -I -c '
import os, ssl, sys, sysconfig

if "%d.%d" % sys.version_info[:2] not in sys.argv[1].split():
    sys.exit(1)
if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(1)
print(sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable))
' "$accepted_versions" 2>/dev/null </dev/null
}

is_venv_usable() {
    get_executable "$VERSIONS" "$venv_python" >/dev/null || return 1
    "$venv_python" -I -c 'import pip' 2>/dev/null || "$venv_python" -I -m ensurepip >/dev/null 2>&1
}

# Debian's Python has no ensurepip without python3-venv. Check that before --clear deletes anything.
create_venv() {
    "$1" -I -c 'import ensurepip' 2>/dev/null || return 1
    venv_output=$("$1" -I -m venv --clear "$directory" 2>&1 </dev/null) || {
        venv_error="$1 -m venv: $(echo "$venv_output" | tail -n 1)"
        return 1
    }
    echo "Created $directory with $("$venv_python" -V) ($1)."
}

# Prints the paths that may be Python $1. A pyenv shim fails if .python-version names a version that is not
# installed, so this includes pyenv's own directories and every PATH entry, not only the first match.
list_candidates() (
    pyenv_root=${PYENV_ROOT:-$(pyenv root 2>/dev/null || echo "${HOME:-}/.pyenv")}
    IFS=:
    for entry in $PATH; do printf '%s\n' "$entry/python$1"; done
    printf '%s\n' "$pyenv_root"/versions/"$1"*/bin/python
    for entry in $PATH; do printf '%s\n' "$entry/python3"; done
)

# Prints the executable for a name such as python3.12, whose pyenv shim fails under another .python-version.
find_executable_by_name() {
    case $1 in python3.*) ;; *) return 1 ;; esac
    list_candidates "${1#python}" | while IFS= read -r candidate; do
        if get_executable "${1#python}" "$candidate" >/dev/null; then
            get_executable "$VERSIONS" "$candidate" || true
            break
        fi
    done | { read -r executable && echo "$executable"; }
}

[ $# -ge 1 ] || exit_with_error "usage: $0 DIRECTORY [PYTHON...]"
directory=$1
shift
venv_python=$directory/bin/python
venv_error=

if [ -d "$directory" ] && [ ! -e "$directory/pyvenv.cfg" ] && [ -n "$(ls -A "$directory")" ]; then
    exit_with_error "$directory is not empty and is not a virtual environment (no pyvenv.cfg): move or delete it."
fi

if [ $# -gt 0 ]; then
    executable=$(get_executable "$VERSIONS" "$@" || find_executable_by_name "$1") ||
        exit_with_error "PYTHON=$* is not a working CPython $RANGE: install Python $NEWEST, or omit PYTHON."
    if [ "$executable" -ef "$venv_python" ] && is_venv_usable; then exit 0; fi
    create_venv "$executable" ||
        exit_with_error "${venv_error:-PYTHON=$* has no ensurepip module: install its venv package (python3-venv).}"
    exit 0
fi

if is_venv_usable; then exit 0; fi

for version in $VERSIONS; do
    while IFS= read -r candidate; do
        [ -x "$candidate" ] || continue
        executable=$(get_executable "$version" "$candidate") || continue
        if create_venv "$executable"; then exit 0; fi
    done <<END
$(list_candidates "$version")
END
done

[ -z "$venv_error" ] || exit_with_error "$venv_error"
exit_with_error "Skytally needs Python $RANGE with venv: install Python $NEWEST" \
    "(pyenv install $NEWEST, or the packages python$NEWEST and python$NEWEST-venv)."
