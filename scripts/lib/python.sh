# Sourced, after rocm.sh, by the scripts that need Python's tools. Installs them in the user's cache.

python_tools=$tools/python-$(cat "$root/tests/requirements.txt" <(python3 --version) | sha256sum | cut -c1-12)

fetch_python_tools() {
  python3 -m venv "$1"
  "$1/bin/pip" -q --disable-pip-version-check install --no-compile -r "$root/tests/requirements.txt"
}

# Puts them first on the PATH.
use_python_tools() {
  once "$python_tools" fetch_python_tools
  export PATH=$python_tools/bin:$PATH
}

torchrec=$tools/torchrec-$(cat "$root/tests/requirements-torchrec.txt" <(python3 --version) | sha256sum | cut -c1-12)

fetch_torchrec() {
  pip -q --disable-pip-version-check install --no-deps --target "$1" -r "$root/tests/requirements-torchrec.txt"
}

# build_wheel FOLDER
build_wheel() {
  rm -f "$1"/longshore-*.whl
  (cd "$root" && maturin build --quiet --release --locked --out "$1")
}
