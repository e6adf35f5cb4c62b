# shellcheck shell=bash
# The tests, the benchmark and the linters. Sourced by ./dev.

# Tests that lack one of these say so. Where one cannot be installed they are skipped, which CI counts as a failure.
install_test_services() {
  local wanted=(slurm-wlm munge libpmix-dev lmod iproute2 gdb openssh-server openssh-client dataset-fashion-mnist
    chromium slurmdbd mariadb-server patchelf g++ zlib1g-dev fortunes) name
  local missing=() as_root=()
  command -v apt-get >/dev/null || return 0
  for name in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if [[ -z ${CI:-} ]]; then
      say "some tests need root and these packages: ${missing[*]}"
      return 0
    fi
    as_root=(sudo -n)
  fi
  say "installing ${missing[*]}"
  { "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}"; } >/dev/null ||
    say "could not install them"
}

# Debian's own Slurm is 22.05. The tests of what differs between releases also run on two later ones.
unpack_newer_slurms() {
  local suite folder
  ((EUID == 0)) && command -v patchelf >/dev/null || return 0
  for suite in trixie forky; do
    folder=$env_root/slurm/$suite
    [[ ! -e $folder/.complete ]] || continue
    say "unpacking the Slurm of Debian $suite in $folder"
    rm -rf -- "$folder" # left by an interrupted attempt
    { "$root/tests/support/get_slurm.sh" "$suite" "$folder" >/dev/null && touch "$folder/.complete"; } ||
      say "could not unpack it"
  done
}

run_tests() {
  install_test_services
  unpack_newer_slurms
  ensure_environment test
  build
  # The PyTorch that the tests compare with is the CPU one, whichever build they test.
  ensure_environment cpu
  PATH=$build_dir/bin:$(environment_path cpu)/bin:$PATH
  cd "$root" || return
  # Many tests mostly wait, so three run at a time even on two cores.
  export GPUTRAIN_TEST_SLURMS=$env_root/slurm
  GPUTRAIN_BUILD=$build_dir GPUTRAIN_TEST_TOOLS=$(environment_path test)/bin exec python -m pytest --numprocesses 3 --dist loadgroup "$@"
}

# The parts without LibTorch, whose parsers read what users and other machines send.
run_sanitized() {
  use_gcc sanitized -DGPUTRAIN_WITH_TORCH=OFF -DGPUTRAIN_SANITIZE=address,undefined -DCMAKE_CXX_FLAGS_RELEASE=-O0
  build plain-tests
  GPUTRAIN_FUZZ_ROUNDS=2000 "$build_dir/bin/plain-tests" --rng-seed=1 "$@"
}

run_coverage() {
  local code=0
  ensure_environment coverage
  use_gcc coverage -DCMAKE_CXX_FLAGS_RELEASE='-O1 --coverage' -DGPUTRAIN_WERROR=OFF
  [[ ! -d $build_dir ]] || find "$build_dir" -name '*.gcda' -delete
  (run_tests "$@") || code=$?
  mkdir -p "$build_dir/report"
  "$(environment_path coverage)/bin/gcovr" --root "$root" --filter "$root/(lib|apps)/" -j "$(compiler_jobs)" \
    --gcov-executable "$environment/bin/x86_64-conda-linux-gnu-gcov" --gcov-ignore-parse-errors all \
    --merge-mode-functions merge-use-line-min --html-details "$build_dir/report/index.html" --print-summary "$build_dir"
  say "the report is $build_dir/report/index.html"
  return "$code"
}

write_options_page() {
  build gputrain_launcher gputrain-train gputrain-finetune
  python "$root/cmake/dev/options_page.py" >"$root/docs/options.md"
}

simulate() {
  build gputrain_launcher gputrain-train gputrain-finetune gputrain-check simulator
  say "the GPUs are simulated: the CPU does their work, so times say nothing about a GPU"
  exec env -u CUDA_VISIBLE_DEVICES GPUTRAIN_ACCELERATOR="$build_dir/simulator/libsimulator.so" \
    NVML_STAND_IN="$root/tests/simulator/machine.json" \
    LD_LIBRARY_PATH="$build_dir/nvml-stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$@"
}

run_benchmark() {
  local peer=$env_root/peer-2.10.0
  build
  if [[ $variant != cpu ]]; then
    # conda-forge has no torchvision for this CUDA build, so the peer is PyTorch's own wheel of the same version.
    # It is built for CUDA 12.8 with cuDNN 9.10, so it runs on every driver and card of both variants from V100 on.
    if [[ ! -e $peer/.complete ]]; then
      python -m venv --clear "$peer"
      "$peer/bin/pip" install --quiet --no-cache-dir torch==2.10.0 torchvision==0.25.0 safetensors pytest
      touch "$peer/.complete"
    fi
    PATH=$build_dir/bin:$peer/bin:$PATH
  fi
  PYTHONPATH=$(ensure_wheels language-peer "${portable_wheels[@]}")
  export PYTHONPATH
  GPUTRAIN_BUILD=$build_dir exec python "$root/tests/bench/bench.py" "$@"
}

run_linters() {
  local fix='' files cpp=() python=() shell=() workflows=() file
  [[ ${1:-} != --fix ]] || { fix=1 && shift; }
  ensure_environment lint
  PATH=$(environment_path lint)/bin:$PATH
  cd "$root" || return
  mapfile -t files < <(git ls-files --cached --others --exclude-standard -- "$@")
  for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
      *.cpp | *.h) cpp+=("$file") ;;
      .github/workflows/*) workflows+=("$file") ;;
      *.py) python+=("$file") ;;
      cmake/dev/*.sh) shell+=(dev) ;; # they share its variables, so they are checked as part of it
      *.sh | dev | .ci/run) shell+=("$file") ;;
    esac
  done
  if [[ -n $fix ]]; then
    ((${#cpp[@]} == 0)) || clang-format -i "${cpp[@]}"
    ((${#python[@]} == 0)) || { ruff check --silent --fix --exit-zero "${python[@]}" && ruff format --quiet "${python[@]}"; }
    return 0
  fi
  ((${#shell[@]} == 0)) || shellcheck --external-sources --check-sourced "${shell[@]}"
  ((${#workflows[@]} == 0)) || actionlint "${workflows[@]}"
  if ((${#python[@]})); then
    ruff check --quiet "${python[@]}"
    ruff format --quiet --check "${python[@]}"
    mypy
  fi
  if ((${#cpp[@]})); then
    clang-format --dry-run --Werror "${cpp[@]}"
    # clang-tidy reads the precompiled headers. Only a CUDA build has cuda.cpp, which uses none.
    local builds=("--build=$root/build/cpu")
    (use_variant cpu && build gputrain_pch_plain gputrain_pch_torch)
    if [[ " ${cpp[*]} " == *"/cuda.cpp "* ]]; then
      (use_variant cuda13 && configure)
      builds+=("--build=$root/build/cuda13")
    fi
    python "$root/cmake/dev/tidy.py" --jobs "$(compiler_jobs)" "${builds[@]}" "${cpp[@]}"
  fi
  say "lint passed"
}
