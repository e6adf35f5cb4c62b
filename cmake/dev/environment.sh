# shellcheck shell=bash
# Creates the conda-forge environments that cmake/env describes. Sourced by ./dev.

# Root's home is closed to the users who will run what root installs.
if [[ -n ${GPUTRAIN_ENV_DIR:-} ]]; then
  env_root=$(realpath -m -- "$GPUTRAIN_ENV_DIR")
elif ((EUID == 0)); then
  env_root=/opt/gputrain
else
  env_root=${XDG_DATA_HOME:-$HOME/.local/share}/gputrain
fi

# packages_of NAME: one package specification a line.
packages_of() {
  local files=("$root/cmake/env/$1.txt")
  [[ $1 =~ ^(lint|test|charts|tokenizer|coverage|wheel.*)$ ]] || files+=("$root/cmake/env/common.txt")
  grep -hv -e '^#' -e '^$' "${files[@]}"
}

# The path holds a digest of the pins, so new pins never alter an environment that an install uses.
environment_path() {
  echo "$env_root/envs/$1-$(packages_of "$1" | sha256sum | cut -c1-8)"
}

# A build by pip brings its own.
rattler_python=python3 rattler_folder=$env_root/rattler

create_with_rattler() {
  local prefix=$1 python=$rattler_python tools=$rattler_folder
  shift
  command -v "$python" >/dev/null ||
    die "none of micromamba, mamba, conda and python3 is on PATH" "install one of them, or load its module"
  if [[ ! -d $tools/rattler ]]; then
    "$python" -m pip install --quiet --no-cache-dir --target "$tools" 'py-rattler==0.30.0' ||
      die "found no micromamba, mamba or conda, and pip could not install py-rattler" \
        "install one of the three, or use a Python of version 3.10 or later that has pip"
  fi
  PYTHONPATH=$tools "$python" "$root/cmake/dev/create_environment.py" "$prefix" "$env_root/packages" "$@"
}

create_environment() {
  local name=$1 prefix=$2 packages tool
  mapfile -t packages < <(packages_of "$name")
  # The solver would look for a driver, which a login node lacks.
  case $name in
    cuda12) export CONDA_OVERRIDE_CUDA=12.9 ;;
    cuda13) export CONDA_OVERRIDE_CUDA=13.1 ;;
  esac
  # Downloads stay beside the environments: off the home quota, and hard-linked instead of copied.
  export CONDA_PKGS_DIRS=$env_root/packages MAMBA_ROOT_PREFIX=$env_root/mamba
  for tool in micromamba mamba conda; do
    if type -P "$tool" >/dev/null; then
      "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
      return
    fi
  done
  create_with_rattler "$prefix" "${packages[@]}"
}

# ensure_environment NAME: creates it if need be. Prints nothing on standard output.
ensure_environment() {
  local prefix
  prefix=$(environment_path "$1")
  [[ ! -e $prefix/.complete ]] || return 0
  [[ $prefix != *[[:space:]]* ]] ||
    die "conda packages cannot live under '$env_root', which contains a space" "set GPUTRAIN_ENV_DIR to another folder"
  mkdir -p "$env_root/envs" || die "cannot create $env_root" "set GPUTRAIN_ENV_DIR to a folder that you can write to"
  (
    flock 9
    [[ ! -e $prefix/.complete ]] || exit 0
    say "creating the $1 environment in $prefix (set GPUTRAIN_ENV_DIR to keep it elsewhere)"
    rm -rf -- "$prefix" # left by an interrupted attempt
    create_environment "$1" "$prefix" >&2 ||
      die "could not create the $1 environment" \
        "check the network and the free space in $env_root (wheel needs 2 GB, cpu 4 GB, cuda 12 GB), or set GPUTRAIN_ENV_DIR"
    touch "$prefix/.complete"
  ) 9>"$prefix.lock"
}
