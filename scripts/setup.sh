# shellcheck shell=bash
# Sourced by the other scripts. `set_up FILE...` sets $python to an interpreter that has what those
# requirements files list: $PYTHON if it has MindSpore, or else that of .venv, which is made when needed.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

is_supported() {
    "$1" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null
}

# Prints those of the modules $2... that the interpreter $1 lacks. It imports none of them.
lacking() {
    "$1" -c 'import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))' "${@:2}"
}

refuse_python() {
    command -v "$1" >/dev/null || fail "$1 was not found. Install Python 3.10, 3.11 or 3.12, or name one with PYTHON=."
    fail "MindSpore needs Python 3.10, 3.11 or 3.12, and $1 is $("$1" --version 2>&1). Name another with PYTHON=."
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { printf '%s\n' "$output" >&2 && return 1; }
}

make_venv() {
    local base
    for base in "${PYTHON:-python3}" python3.12 python3.11 python3.10; do
        if is_supported "$base"; then
            printf 'Making a virtual environment in %s\n' "$venv"
            # The pip that comes with Python 3.10 backtracks without end on the tests' requirements.
            quietly "$base" -m venv --clear "$venv" --upgrade-deps ||
                fail "$base cannot make a virtual environment; see above. On Debian and Ubuntu, install python3-venv."
            return
        fi
    done
    refuse_python python3
}

# An installation is out of date when this differs. The folder counts, since a checkout can be moved.
fingerprint() {
    { printf '%s\n' "$root"; cat "$root/$1" "$root/pyproject.toml"; } | cksum
}

is_installed() {
    local file
    for file; do
        [[ -f $venv/.installed-$file && $(<"$venv/.installed-$file") == "$(fingerprint "$file")" ]] || return 1
    done
    is_supported "$python"
}

# A stamp is written last, so an interrupted installation is done again.
install_into_venv() {
    local file arguments=()
    if ! is_supported "$python" || ! "$python" -m pip --version >/dev/null 2>&1; then
        make_venv
    fi
    for file; do
        rm -f "$venv/.installed-$file"
        arguments+=(--requirement "$file")
    done
    printf 'Installing %s. The first time takes a few minutes.\n' "$*"
    (cd "$root" && quietly "$python" -m pip install --disable-pip-version-check "${arguments[@]}" --editable .) ||
        fail "The installation failed; pip's reason is above. Run this script again to retry."
    for file; do
        fingerprint "$file" >"$venv/.installed-$file"
    done
}

set_up() {
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
    if [[ -n ${PYTHON:-} ]]; then
        is_supported "$PYTHON" || refuse_python "$PYTHON"
        if [[ -z $(lacking "$PYTHON" mindspore) ]]; then
            python=$(command -v "$PYTHON")
            [[ $python == /* ]] || python=$PWD/$python
            local missing
            missing=$(lacking "$python" gymnasium yaml pydantic typer rich platformdirs filelock psutil scipy tensorboardX)
            [[ -z $missing ]] ||
                fail "$PYTHON lacks $missing. Add them with: $(printf '%q ' "$PYTHON" -m pip install "$root")"
            return
        fi
    fi
    [[ $OSTYPE != msys* && $OSTYPE != cygwin* ]] ||
        fail "On Windows, run this script in WSL. Or install with 'pip install .' and use the msrl command."
    python=$venv/bin/python
    if ! is_installed "$@"; then
        {
            # Jobs that start together take turns, where there is flock.
            if command -v flock >/dev/null; then flock 9 || true; fi
            is_installed "$@" || install_into_venv "$@"
        } 9<"$root/pyproject.toml"
    fi
}
