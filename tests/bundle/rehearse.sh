#!/usr/bin/env bash
# Tries the bundle as a machine would that has only Python 3.12 and PyTorch's wheel: no network, checkout or environment.
# Usage: rehearse.sh BUILD_FOLDER WHEEL_FOLDER HIDDEN_FOLDER...    `tests/builds.sh bundle` runs it, as root.
set -euo pipefail

fail() {
  echo "rehearse: $*" >&2
  exit 1
}

if [[ ${1:-} != --inside ]]; then
  ((EUID == 0)) || fail "it needs root, to hide folders and to change user"
  python=$("${PYTHON:-python3.12}" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.base_prefix)') ||
    fail "it needs a Python 3.12 from outside gputrain's environments: name it with PYTHON="
  machine=$(mktemp -d /tmp/gpu-machine.XXXXXX)
  trap 'rm -rf -- "$machine"' EXIT
  chmod 755 "$machine"
  tar -xzf "$1/gpu-check.tar.gz" -C "$machine"
  mkdir "$machine/gpu"
  cp "$1"/bundle/{simulator/libsimulator.so,nvml-stand-in/libnvidia-ml.so.1} "$machine/gpu"
  echo '{"gpus": [{"uuid": "GPU-rehearsal"}]}' >"$machine/gpu/machine.json"
  cp "$0" "$machine/rehearse.sh"
  # The mounts end with the namespace, so the trap never meets them.
  unshare --net --mount --propagation private bash "$machine/rehearse.sh" --inside "$machine" "$python" "${@:2}"
  exit
fi

machine=$2 python=$3 wheel=$4
shift 4
ip link set lo up
cd "$machine"
mkdir python home
chown nobody home
# Under another path, since the Python may be in a home folder that is closed to others.
mount --bind -o ro "$python" python
LD_LIBRARY_PATH=$machine/python/lib python/bin/python3.12 -m venv --without-pip "some venv"
mount --bind -o ro "$wheel" "some venv/lib/python3.12/site-packages"
for folder in "$@"; do mount -t tmpfs -o ro,size=4k none "$folder"; done
cd home

# The wheel is read-only, so its bytecode is kept elsewhere, or each import would compile it again.
hardware=(CUDA_VISIBLE_DEVICES=)
check() {
  setpriv --reuid=nobody --regid=nogroup --clear-groups env -i HOME="$PWD" PATH="$machine/some venv/bin:/usr/bin:/bin" \
    LD_LIBRARY_PATH="$machine/python/lib" PYTHONPYCACHEPREFIX="$PWD/bytecode" OMP_WAIT_POLICY=passive \
    "${hardware[@]}" "$machine/gpu-check/check" "$@"
}

echo "== every library is the bundle's, the wheel's or glibc's"
# shellcheck disable=SC2016
libraries=$(check exec sh -c 'ldd "$GPUTRAIN_BUILD"/lib/* $(grep -lr ELF "$GPUTRAIN_BUILD"/bin)')
! grep '=>' <<<"$libraries" | grep -Ev '=> /tmp/gpu-check-|^\s*lib(c|m|dl|rt|pthread|util|resolv)\.so' || fail "these are not"

echo "== the programs train on the CPU"
train=(gputrain-train --model cnn --data generated --precision fp32 --optimizer sgd --max-steps 5 --no-eval)
check exec gputrain run --gpus 0 --ranks 2 --run-dir ranks -- "${train[@]}"
# The bundle's OpenMP and the wheel's are both loaded, and must act as one.
check exec gputrain run --gpus 0 --cpus-per-task 2 --run-dir threads -- "${train[@]}"
check exec env PYTHONPATH="$machine/gpu-check/python:$machine/gpu-check/tests/support" python -c '
from harness import largest_difference, weights
assert largest_difference(weights("ranks"), weights("threads")) < 1e-5'
check exec gputrain run --gpus 0 --ranks 2 --run-dir suite -- rank-tests

if [[ ! -e /proc/driver/nvidia/version ]]; then
  echo "== without a GPU it says so"
  ! said=$(check 2>&1) || fail "it passed"
  grep 'no NVIDIA GPU' <<<"$said" || fail "$said"
fi

hardware=(GPUTRAIN_ACCELERATOR="$machine/gpu/libsimulator.so" NVML_STAND_IN="$machine/gpu/machine.json"
  LD_LIBRARY_PATH="$machine/python/lib:$machine/gpu")

echo "== the tests pass on one simulated GPU, which the ranks share"
check tests --numprocesses 2

echo "== the benchmark's code runs there"
check bench --rehearse --gpus 1

echo "== so does the benchmark of fine-tuning"
check language --rehearse --gpus 1
