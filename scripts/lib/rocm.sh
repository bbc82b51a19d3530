# Sourced by the scripts that need ROCm. Installs it in the user's cache, with no root and no GPU.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/longshore-dev
rocm_6=$tools/rocm-6.3
hip_5=$tools/hip-5.2
hip_7=$tools/hip-7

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

# HIP 7 is in Debian's experimental suite, and needs the C library of sid. Both come from the mirror that apt already
# uses, with lists of their own, so the system's packages stay as they are. Debian keeps only its latest build, and
# any release but the one that is known to work counts as gone.
fetch_hip_7() {
  local state=$1/apt mirror suite options
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  mkdir -p "$state"/{lists/partial,archives/partial}
  touch "$state/status"
  for suite in sid experimental; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
  done >"$state/sources.list"
  options=(-qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$state"
    -o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status" -o Acquire::Languages=none
    -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)")
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --no-install-recommends -t experimental \
    {libamdhip64-7,libhiprtc7,libhiprtc-builtins7,libamd-comgr3}='7.2.4*'
  for package in "$state"/archives/*.deb; do dpkg -x "$package" "$1"; done
  rm -r "$state"
}

# without_hip_7 WHAT WHY: ends the script, and not as a failure even in CI, since Debian may drop that release any day.
without_hip_7() {
  echo "SKIPPED: $1: $2. Debian may have withdrawn or changed its HIP 7." >&2
  exit 0
}

# install_hip_7 WHAT: skips WHAT if it cannot.
install_hip_7() {
  # Within a condition no failing command would end the function, so it gets a shell of its own.
  bash -euo pipefail -c "$(declare -f once fetch_hip_7); once \"\$0\" fetch_hip_7" "$hip_7" ||
    without_hip_7 "$1" "HIP 7.2.4 does not install (it needs Debian, and apt-get update)"
}
