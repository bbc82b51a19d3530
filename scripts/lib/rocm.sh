# Sourced by the scripts that need ROCm. Installs it in the user's cache, with no root and no GPU.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/longshore-dev
rocm_6=$tools/rocm-6.3
hip_5=$tools/hip-5.2

# skip WHAT WHY: ends the script, as a failure in CI.
skip() {
  echo "SKIPPED: $1: $2" >&2
  if [[ ${CI:-} == true ]]; then
    echo "In CI a skip is a failure." >&2
    exit 1
  fi
  exit 0
}

# require WHAT PROGRAM...
require() {
  local what=$1 program
  shift
  for program; do
    command -v "$program" >/dev/null || skip "$what" "$program is not on the PATH"
  done
}

# once FOLDER FUNCTION: has the function fill the folder, unless that has been done. Several
# processes may ask at once, and one that was interrupted leaves nothing that counts.
once() {
  [[ -e $1/.complete ]] && return
  mkdir -p "$(dirname "$1")"
  (
    flock 9
    [[ -e $1/.complete ]] && exit
    rm -rf "$1"
    mkdir "$1"
    "$2" "$1" >&2
    touch "$1/.complete"
  ) 9>"$1.lock"
}

fetch_rocm_6() {
  rmdir "$1"
  micromamba create -q -y -p "$1" --override-channels -c conda-forge hip-runtime-amd=6.3.3
}

# install_rocm_6 WHAT: skips WHAT if it cannot.
install_rocm_6() {
  [[ -e $rocm_6/.complete ]] || require "$1" micromamba
  once "$rocm_6" fetch_rocm_6
}

# unpack_debian FOLDER PACKAGE...
unpack_debian() (
  cd "$1"
  shift
  apt-get -qq download "$@"
  for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
)

fetch_hip_5() {
  unpack_debian "$1" libamdhip64-5 libamdhip64-dev libhiprtc-builtins5 libamd-comgr2 \
    libamd-comgr-dev libhsa-runtime-dev libllvm15 libnuma1 libz3-4 libedit2 libxml2
}

# install_hip_5 WHAT: skips WHAT if it cannot.
install_hip_5() {
  if [[ ! -e $hip_5/.complete && $(apt-cache show libamdhip64-5 2>&1) != *"Version: 5.2."* ]]; then
    skip "$1" "apt does not offer HIP 5.2 (it needs Debian 12, and apt-get update)"
  fi
  once "$hip_5" fetch_hip_5
}
