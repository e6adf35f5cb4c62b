#!/usr/bin/env bash
# The ways to build that take too long for CI. Each has a folder of its own, and tries the result.
set -euo pipefail

usage() {
  cat <<'TEXT'
Usage: tests/builds.sh KIND [FOLDER]

  cuda      the CUDA and NCCL path, built by GCC in this checkout, and tried on the CPU
  clone     ./dev install from a clone by URL, with no conda tool on PATH; the clone is then deleted
  wheel     ./dev wheel and `pip install git+file://...`, each tried with pip's PyTorch (needs root, and Slurm's daemons)
  cmake     plain CMake against pip's PyTorch 2.11 and Debian's compiler and libraries (installs them, as root)
  launcher  the same for the launcher alone
  bundle    ./dev bundle, tried with only PyTorch's wheel and no network (needs root, and a Python 3.12 in PYTHON)
  fetch     an outside project with FetchContent, without MPI
  address   the unit tests and a long fuzz under the address and undefined-behaviour sanitizers
  thread    the loader, checkpoint writer and supervisor under the thread sanitizer

The last three start with ./dev exec.
TEXT
  exit 2
}

root=$(realpath -- "$(dirname -- "$0")/..")
(($#)) || usage
kind=$1
mkdir -p "${2:-$root/build/$kind}"
cd "${2:-$root/build/$kind}"
export CUDA_VISIBLE_DEVICES='' XDG_STATE_HOME=$PWD/state CMAKE_BUILD_PARALLEL_LEVEL=${GPUTRAIN_JOBS:-2}

train() {
  rm -rf run mirror
  "$1/bin/gputrain" run --ranks 2 --run-dir run --mirror "$PWD/mirror" -- \
    "$1/bin/gputrain-train" --model cnn --data generated --max-steps 30 "${@:2}"
}

system_packages() {
  apt-get install -qq --yes --no-install-recommends g++ cmake make python3-venv libboost-program-options-dev libfmt-dev \
    nlohmann-json3-dev libxxhash-dev zlib1g-dev libarchive-dev libjpeg-dev libpng-dev libtiff-dev libleptonica-dev \
    libgif-dev libutf8proc-dev libopenmpi-dev >/dev/null
  export PATH=/usr/bin:/bin
  python3 -m venv venv
  venv/bin/pip install --quiet nvidia-nvml-dev-cu12 "$@"
  site=$(venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
  nvml=-DGPUTRAIN_NVML_INCLUDE_DIR=$(dirname "$(find "$site/nvidia" -name nvml.h | head -n 1)")
}

# With the compiler and libraries that ./dev exec has put on PATH. Each part is one batch, which shows any clash of names.
configure_as_dev() {
  cmake -B build -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
    -DCMAKE_PREFIX_PATH="$(dirname "$(dirname "$(command -v clang)")")" "$@"
}

sanitized() {
  configure_as_dev -S "$root" -DGPUTRAIN_TESTS=ON -DGPUTRAIN_WITH_MPI=OFF -DGPUTRAIN_SANITIZE="$1" -DCMAKE_CXX_FLAGS_RELEASE=-O1
  cmake --build build --target "${@:2}" -- -k 0
}

case $kind in
  cuda)
    cd "$root"
    ./dev --variant cuda13 --gcc build gputrain_launcher gputrain-train gputrain-finetune rank-tests
    GPUTRAIN_BUILD=$root/build/cuda13-gcc ./dev exec python -m pytest --quiet -m any_build
    ;;
  clone)
    git clone --quiet "file://$root" checkout
    PATH=/usr/bin:/bin checkout/dev install --variant cpu prefix
    rm -rf checkout
    train prefix
    ;;
  wheel)
    apt-get install -qq --yes --no-install-recommends python3-venv rsync >/dev/null
    "$root/dev" wheel
    # shellcheck source=cmake/dev/environment.sh
    source "$root/cmake/dev/environment.sh"
    "$root/tests/wheel/check.sh" "$root" "$env_root"
    ;;
  cmake)
    system_packages torch==2.11.0
    cmake -S "$root" -B build --preset release -DCMAKE_PREFIX_PATH="$site/torch" "$nvml"
    cmake --build build
    cmake --install build --prefix prefix >/dev/null
    train prefix
    ;;
  launcher)
    system_packages
    cmake -S "$root" -B build --preset launcher "$nvml"
    cmake --build build
    cmake --install build --prefix prefix >/dev/null
    prefix/bin/gputrain run --ranks 2 -- python3 -c 'import gputrain; print(gputrain.run_directory())'
    ;;
  bundle)
    "$root/dev" bundle simulator
    wheel=$(<"$root/build/bundle/.wheel")
    "$root/tests/bundle/rehearse.sh" "$root/build" "$wheel" "$root" "$(dirname "$(dirname "$wheel")")"
    ;;
  fetch)
    cp "$root/apps/examples/plain_loop.cpp" .
    cat >CMakeLists.txt <<TEXT
cmake_minimum_required(VERSION 3.24)
project(mine CXX)
include(FetchContent)
FetchContent_Declare(gputrain GIT_REPOSITORY "file://$root" GIT_TAG $(git -C "$root" rev-parse HEAD))
FetchContent_MakeAvailable(gputrain)
add_executable(mine plain_loop.cpp)
target_link_libraries(mine PRIVATE gputrain::gputrain)
TEXT
    configure_as_dev -DGPUTRAIN_WITH_MPI=OFF
    cmake --build build --target mine
    gputrain run --ranks 2 -- build/mine
    ;;
  address)
    sanitized address,undefined plain-tests torch-tests
    export ASAN_OPTIONS=detect_leaks=0 # LibTorch never frees its registries
    GPUTRAIN_FUZZ_ROUNDS=50000 build/bin/plain-tests
    GPUTRAIN_MUTATIONS=1500 build/bin/torch-tests
    ;;
  thread)
    sanitized thread gputrain_launcher gputrain-train
    # LibTorch is not instrumented, so its own locks and counts are invisible.
    export TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1' OMP_NUM_THREADS=1
    train build --workers 3 --checkpoint-every 3 --augment crop
    ;;
  *) usage ;;
esac
echo "$kind: passed"
