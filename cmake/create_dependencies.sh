#!/usr/bin/env bash
# Installs the packages that this gputrain was built against, in the folder `dependencies` of its install.
set -euo pipefail
here=$(dirname -- "$(realpath -- "$0")")
prefix=$(realpath -- "$here/../..")/dependencies
tool=$(type -P micromamba mamba conda | head -n 1) || true
if [[ -z $tool ]]; then
  printf 'none of micromamba, mamba and conda is on PATH\n  install one of them, or load its module\n' >&2
  exit 2
fi
if [[ -e $prefix ]]; then
  printf '%s exists already\n  remove it if you want to make it again\n' "$prefix" >&2
  exit 2
fi
# The solver would look for a driver, which a login node lacks.
CONDA_OVERRIDE_CUDA=$(sed -n 's/^cuda-version=\([^=]*\).*/\1/p' "$here/dependencies.txt")
export CONDA_OVERRIDE_CUDA
trap 'rm -rf -- "$prefix"' EXIT
"$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge --file "$here/dependencies.txt"
if [[ -e $here/tokenizer-dependencies.txt ]]; then
  "$tool" create --yes --quiet --prefix "$prefix/envs/tokenizer" --override-channels --channel conda-forge \
    --file "$here/tokenizer-dependencies.txt"
fi
trap - EXIT
echo "the dependencies are in $prefix"
