# shellcheck shell=bash
# Builds the archive that checks gputrain on a GPU machine with PyTorch's wheel and no network. Sourced by ./dev.

# What the GPU tests and the benchmark start. The archive holds these programs and no others.
bundle_targets=(gputrain_launcher gputrain-train gputrain-finetune gputrain-check rank-tests test-probe
  test-gpu_probe test-images test-decoder example-plain_loop example-language_model)

# Wheels for the oldest glibc that the programs run on, whichever this machine has.
portable_wheels=(--no-deps --platform manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64 --platform manylinux2014_x86_64)

# ensure_wheels NAME [PIP_OPTION...]: installs cmake/env/NAME.pip in a folder of its own if need be, and prints it.
ensure_wheels() {
  local list=$root/cmake/env/$1.pip folder
  folder=$env_root/envs/$1-$(grep -v '^#' "$list" | sha256sum | cut -c1-8)
  (
    flock 9
    [[ ! -e $folder/.complete ]] || exit 0
    say "installing $1 in $folder"
    rm -rf -- "$folder" # left by an interrupted attempt
    TMPDIR=$env_root/envs python -m pip install --quiet --no-cache-dir --no-compile --only-binary :all: \
      --root-user-action ignore --target "$folder" --requirement "$list" "${@:2}" >&2 ||
      die "could not install the packages of $list" "check the network and the free space in $env_root (PyTorch needs 8 GB)"
    touch "$folder/.complete"
  ) 9>"$folder.lock" || return
  echo "$folder"
}

# configure_bundle WHEEL_FOLDER: leaves the mark by which `build` knows that the folder is configured.
configure_bundle() {
  local folder=$build_dir
  [[ $(cat "$folder/.environment" "$folder/.wheel" 2>/dev/null) != "$environment $root"$'\n'"$1" ]] || return 0
  rm -rf -- "$folder"
  in_clean_shell cmake -S "$root" -B "$folder" --preset dev --log-level=WARNING -DCMAKE_PREFIX_PATH="$1/torch;$environment" \
    "${cmake_options[@]}" -DCMAKE_CXX_COMPILER_LAUNCHER="$environment/bin/ccache" -DGPUTRAIN_WITH_MPI=OFF -DGPUTRAIN_WERROR=OFF \
    -DLibTorch_crt_host_config_h_DIR="$environment/targets/x86_64-linux/include" >&2
  echo "$1" >"$folder/.wheel"
  echo "$environment $root" >"$folder/.environment"
}

# make_bundle [TARGET...]: the targets are built too, but not packed.
make_bundle() {
  local wheel carried peer
  use_variant bundle
  wheel=$(ensure_wheels bundle-torch)
  carried=$(ensure_wheels bundle-carried "${portable_wheels[@]}")
  peer=$(ensure_wheels language-peer "${portable_wheels[@]}")
  configure_bundle "$wheel"
  build "${bundle_targets[@]}" "$@"
  in_clean_shell python "$root/tests/bundle/pack.py" --build "$build_dir" --environment "$environment" --wheel "$wheel" \
    --carried "$carried" --peer "$peer" --archive "$root/build/gpu-check.tar.gz" "${bundle_targets[@]/%gputrain_launcher/gputrain}"
}
