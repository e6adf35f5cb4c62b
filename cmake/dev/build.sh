# shellcheck shell=bash
# Builds and installs one variant. Sourced by ./dev.

# use_environment NAME: sets $environment, and puts its programs on PATH.
use_environment() {
  ensure_environment "$1"
  ensure_environment charts
  GPUTRAIN_PLOTLY_DIR=$(environment_path charts)/lib/python3.12/site-packages/plotly/package_data
  export GPUTRAIN_PLOTLY_DIR
  environment=$(environment_path "$1")
  export PATH=$environment/bin:$PATH
  export CCACHE_DIR=${CCACHE_DIR:-$env_root/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# use_variant NAME: also sets $build_dir, and puts its programs on PATH.
use_variant() {
  use_environment "$1"
  ensure_environment tokenizer
  GPUTRAIN_TOKENIZER_DIR=$(environment_path tokenizer)
  export GPUTRAIN_TOKENIZER_DIR
  build_dir=$root/build/$1
  # The shared libarchive would make every start load libxml2 and ICU, 35 MB that tar and zip do not need.
  local archive=(libarchive.a libcrypto.so.3 liblzma.so.5 libbz2.so.1.0 libzstd.so.1 liblz4.so.1 libiconv.so.2 libz.so.1)
  cmake_options=(-DCMAKE_C_COMPILER="$environment/bin/clang" -DCMAKE_CXX_COMPILER="$environment/bin/clang++"
    -DLibArchive_LIBRARY="$(IFS=';' && echo "${archive[*]/#/$environment/lib/}");-Wl,--gc-sections,--exclude-libs=libarchive.a")
  PATH=$build_dir/bin:$PATH
}

# use_gcc NAME [CMAKE_OPTION...]: from here on, the variant is built by GCC, in a folder of its own.
use_gcc() {
  build_dir+=-$1
  cmake_options+=(-DCMAKE_C_COMPILER="$environment/bin/gcc" -DCMAKE_CXX_COMPILER="$environment/bin/g++" "${@:2}")
  PATH=$build_dir/bin:$PATH
}

# A compiler that reads LibTorch's headers takes up to 2 GB, and login nodes are shared.
compiler_jobs() {
  local by_memory cores
  by_memory=$(awk '/^MemAvailable/ {print int($2 / 2000000)}' /proc/meminfo)
  cores=$(env -u OMP_NUM_THREADS nproc)
  cores=$((cores < 12 ? cores : 12))
  echo "${GPUTRAIN_JOBS:-$((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))}"
}

# The flags and search paths of loaded modules and of an active conda environment are not ours.
in_clean_shell() {
  env -u CFLAGS -u CXXFLAGS -u CPPFLAGS -u LDFLAGS -u CPATH -u C_INCLUDE_PATH -u CPLUS_INCLUDE_PATH -u LIBRARY_PATH \
    -u LD_LIBRARY_PATH -u CMAKE_PREFIX_PATH "$@"
}

configure() {
  local folder=$build_dir
  [[ $(cat "$folder/.environment" 2>/dev/null) != "$environment $root" ]] || return 0
  rm -rf -- "$folder"
  in_clean_shell cmake -S "$root" -B "$folder" --preset dev --log-level=WARNING -DCMAKE_PREFIX_PATH="$environment" \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$environment/bin/ccache" -DGPUTRAIN_TOOL_FOLDER="$environment/bin" "${cmake_options[@]}" >&2
  echo "$environment $root" >"$folder/.environment"
}

# build [TARGET...]
build() {
  mkdir -p "$root/build"
  (
    flock 9
    configure
    # Silent when there is nothing to do, since `./dev exec` passes through here.
    in_clean_shell cmake --build "$build_dir" --parallel "$(compiler_jobs)" --target "${@:-all}" |
      { grep --line-buffered -v -e 'Re-checking globbed' -e 'no work to do' || true; } >&2
  ) 9>"$build_dir.lock"
}

install_to() {
  local prefix
  prefix=$(realpath -m -- "$1")
  mkdir -p "$prefix" || die "cannot create $prefix" "choose a folder that you can write to"
  build gputrain_launcher gputrain-train gputrain-finetune gputrain-check
  (umask 022 && cmake --install "$build_dir" --prefix "$prefix" >/dev/null)
  say "installed in $prefix; it needs $environment and $GPUTRAIN_TOKENIZER_DIR, which its users must be able to read on every node"
  say "to use it: module use $prefix/modulefiles && module load gputrain"
}
