# Sourced by the scripts beside it, and by CI. `setup [EXTRA]` makes .venv if it is missing, and installs
# this checkout into it unless nothing has changed since the last time. PYTHON picks the interpreter.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

setup() {
    local extra=${1:-} python=${PYTHON:-python3}
    local stamp=$root/.venv/installed${extra:+-$extra} wanted
    # With the path, since an editable install points at it.
    wanted="$root $(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum)"
    if [[ -x $bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
        return
    fi
    local minor=10 advice="set PYTHON to one that is"
    [[ -z $extra ]] || minor=11 # each extra has peft, which needs it
    if "$bin/python" -m pip --version >/dev/null 2>&1; then
        python=$bin/python advice="remove $root/.venv, and $advice"
    fi
    if ! "$python" -c "import sys; sys.exit(sys.version_info < (3, $minor))"; then
        echo "error: $python is not Python 3.$minor or newer: $advice" >&2
        exit 1
    fi
    [[ $python == "$bin/python" ]] || "$python" -m venv "$root/.venv" >&2
    echo "Installing into $root/.venv. The first time takes a few minutes." >&2
    (cd "$root" && "$bin/python" -m pip install --quiet --no-compile --constraint scripts/constraints.txt \
        --editable ".${extra:+[$extra]}" >&2)
    # pip would use one core. Like pip, ignore files that are meant for another version of Python.
    # Over half of the source is seldom imported, and Python compiles what it needs of that by itself.
    local seldom='.*/tests|transformers/models|torch/(_inductor|testing|onnx)|scipy/(io|signal|stats)|sympy/(physics|stats)|networkx'
    seldom+='|matplotlib|fontTools|mypyc?|openai|pandas|pygments/lexers|selenium|setuptools|torchmetrics|trl'
    "$bin/python" -W ignore -m compileall -qq -j 0 -x "/site-packages/($seldom)/" "$root/.venv/lib" >&2 || true
    echo "$wanted" >"$stamp"
    if [[ $extra == dev ]]; then # it includes the test extra
        echo "$wanted" >"$root/.venv/installed-test"
    fi
}
