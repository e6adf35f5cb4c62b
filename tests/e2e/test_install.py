"""An install as an administrator and its users meet it, and the choice of build."""

import os
import re
import shutil
import tarfile
from pathlib import Path
from shlex import split

import pytest
from harness import BUILD, ROOT, metrics, need, own_network, run, status

from slurm import LMOD, Cluster, public_folder


@pytest.mark.slurm
def test_an_unpacked_archive_runs_the_main_job_read_only_and_without_the_checkout():
    need(os.geteuid() == 0, "root, to hide the checkout")
    folder = public_folder()
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", "package")
    with tarfile.open(next(Path("package").glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    (prefix,) = folder.iterdir()
    assert not [file for file in prefix.rglob("*") if not file.resolve().is_relative_to(prefix)]
    assert re.fullmatch(r"gputrain-[\d.]+-(cpu|cuda1[23])", prefix.name)
    pins = (prefix / "share/gputrain/dependencies.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[^=/]+=[^=/]+=[^=/]+", pin) for pin in pins) and "libtorch=" in "".join(pins)
    cluster = Cluster(prefix, NODES=2)
    try:
        cluster.new_workplace()
        for node in ("n1", "n2"):
            cluster.admin("mount", "-t", "tmpfs", "none", ROOT, env={"ON": node})
        job, run_dir = cluster.submit(
            *split("--nodes 2 --ranks-per-node 2 -- gputrain-train --model cnn --data generated"),
            *split("--max-steps 3"),
        )
        assert cluster.wait_for_end(job, run_dir).items() >= {"state": "finished", "world_size": 4}.items()
        assert f"exec {prefix}/bin/gputrain run" in (run_dir / "job.sbatch").read_text()
    finally:
        cluster.close()
        shutil.rmtree(folder)


@pytest.fixture(params=["Lmod", "Environment Modules"])
def module_system(request):
    """The line that defines `module`."""
    if request.param == "Lmod":
        need(LMOD.exists(), "Lmod")
        return f"source {LMOD}"
    # Its Debian package conflicts with Lmod's, so it is only unpacked.
    need(
        shutil.which("apt-get") and run("apt-get", "download", "environment-modules", code=None).returncode == 0,
        "Environment Modules",
    )
    run("dpkg", "-x", next(Path().glob("*.deb")), "modules")
    return (
        f'module() {{ eval "$(/usr/bin/tclsh {next(Path("modules").rglob("modulecmd.tcl")).resolve()} bash "$@")"; }}'
    )


def test_modules_load_side_by_side_and_unload_cleanly(prefix, module_system):
    version = run("gputrain", "--version").stdout.split()[1]
    Path("next/modulefiles/gputrain").mkdir(parents=True)
    Path("next/bin").symlink_to(prefix / "bin")
    for file in (prefix / "modulefiles/gputrain").iterdir():
        shutil.copy(file, Path("next/modulefiles/gputrain", file.name.replace(version, "99.0")))
    script = f"""{module_system}
    show() {{ echo "$(command -v gputrain) $PATH $CMAKE_PREFIX_PATH $GPUTRAIN_ROOT $LD_LIBRARY_PATH$PYTHONPATH"; }}
    module use {prefix}/modulefiles $PWD/next/modulefiles; show
    module load gputrain/{version}; show; module help gputrain/{version}
    module switch gputrain gputrain/99.0; show
    module unload gputrain; show"""
    result = run("env", "-i", "PATH=/usr/bin:/bin", f"HOME={Path.cwd()}", "bash", "-c", script)
    before, loaded, switched, after = result.stdout.splitlines()
    assert loaded == f"{prefix}/bin/gputrain {prefix}/bin:/usr/bin:/bin {prefix} {prefix} "
    assert switched.startswith(f"{Path.cwd()}/next/bin/gputrain ") and str(prefix) not in switched
    assert after == before and "gputrain submit" in result.stderr


def test_a_modulefile_that_is_linked_into_a_site_s_tree_finds_its_install(prefix, module_system):
    for folder in ("files/modulefiles/gputrain", "folder", "copies/gputrain"):
        Path(folder).mkdir(parents=True)
    Path("folder/gputrain").symlink_to(prefix / "modulefiles/gputrain")
    for file in (prefix / "modulefiles/gputrain").iterdir():
        Path("files/modulefiles/gputrain", file.name).symlink_to(file)
        shutil.copy(file, "copies/gputrain")

    def load(tree, **options):
        script = f"{module_system}\nmodule use $PWD/{tree}; module load gputrain; command -v gputrain"
        return run("env", "-i", "PATH=/usr/bin:/bin", f"HOME={Path.cwd()}", "bash", "-c", script, **options)

    assert load("files/modulefiles").stdout == load("folder").stdout == f"{prefix}/bin/gputrain\n"
    assert "do not copy it" in " ".join(load("copies", code=1).stderr.split())


def code_block(page, language, holding=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    return next(block for block in blocks if holding in block)


@pytest.mark.slow
def test_the_manuals_program_builds_against_the_module_with_the_systems_compiler(prefix):
    need(LMOD.exists() and Path("/usr/bin/g++").exists(), "Lmod and a system compiler")
    own = """find_package(ZLIB REQUIRED)
        target_sources(mine PRIVATE own.cpp)
        target_compile_definitions(mine PRIVATE FOUND="${ZLIB_VERSION_STRING}")
        target_link_libraries(mine PRIVATE ZLIB::ZLIB)
        install(TARGETS mine)"""
    Path("CMakeLists.txt").write_text(code_block("library.md", "cmake") + own)
    Path("main.cpp").write_text(code_block("library.md", "cpp"))
    Path("own.cpp").write_text("""#include <cstdio>
        #include <zlib.h>
        #if __has_include(<catch2/catch_version.hpp>)
        #error the headers that lie beside LibTorch are in sight
        #endif
        const int printed = std::fprintf(stderr, "zlib %s %s %s\\n", FOUND, ZLIB_VERSION, zlibVersion());""")
    cmake = shutil.which("cmake")
    script = f"""source {LMOD} && module use {prefix}/modulefiles && module load gputrain &&
    {cmake} -B build && {cmake} --build build && gputrain run --ranks 2 --run-dir run -- build/mine &&
    {cmake} --install build --prefix hers && rm -r build &&
    LD_LIBRARY_PATH=$(dirname $(realpath $(g++ -print-file-name=libstdc++.so))) gputrain run -- hers/bin/mine"""
    result = run("bash", "-c", script, env={"PATH": "/usr/bin:/bin"}, timeout=900)
    assert status("run")["world_size"] == 2 and metrics("run")[-1]["val_loss"] < 0.1
    assert len(re.findall(r"zlib (\S+) \1 \1\n", result.stderr)) == 3, result.stderr


def test_the_library_exports_its_public_interface_alone(prefix):
    need(shutil.which("nm"), "binutils")
    listed = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", prefix / "lib/libgputrain.so.1")
    names = [re.sub(r".* (for|to) ", "", name) for name in listed.stdout.splitlines()]
    headers = "".join(file.read_text() for file in (prefix / "include").rglob("*.h"))
    exported = {re.match(r"gputrain::(\w+)|", name)[1] for name in names}
    declared = set(re.findall(r"^(?:class|struct) (\w+) [:{]", headers, re.M))
    functions = set(re.findall(r"^[\w:<>]+ (\w+)\(", headers, re.M))
    assert functions <= exported <= functions | declared and "run" in functions
    assert not [name for name in names if "::State::" in name]


def test_the_manuals_python_script_runs():
    Path("train.py").write_text(code_block("python.md", "python", "should_stop"))
    for _ in range(2):
        run("gputrain", "run", "--run-dir", "run", "--", "python", "train.py")
    assert [line["step"] for line in metrics("run")] == list(range(1, 101))


def variant_with(answer, code=0):
    """A stand-in for nvidia-smi gives `answer`."""
    Path("nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'\n")
    Path("nvidia-smi").chmod(0o755)
    script = (
        f'set -euo pipefail; die() {{ echo "$@"; exit 2; }}; source {ROOT}/cmake/dev/variant.sh; detect_variant build'
    )
    return run("bash", "-c", script, env={"PATH": f"{Path.cwd()}:/usr/bin:/bin"}, code=code).stdout.strip()


def test_the_driver_and_the_oldest_card_choose_the_build():
    assert variant_with(r"580.65.06, 9.0\n580.65.06, 12.0\n") == "cuda13"
    assert variant_with(r"580.65.06, 9.0\n580.65.06, 7.0\n") == "cuda12"
    assert variant_with(r"550.54, 8.0\n") == "cuda12"
    assert "too old" in variant_with(r"510.47, 8.0\n", code=2)


@pytest.mark.slurm
def test_install_on_a_login_node_asks_for_the_variant(cluster):
    need(not shutil.which("nvidia-smi"), "a machine without a driver")
    assert "--variant cuda12" in cluster.admin(ROOT / "dev", "install", "here", code=2).stderr
    assert not Path("here").exists()


def test_without_fashion_mnist_or_a_network_the_demo_says_that_it_uses_generated_data():
    script = f'say() {{ echo "$*" >&2; }}; env_root=$PWD; source {ROOT}/cmake/dev/demo.sh; demo_data'
    result = run(*own_network(), "bash", "-euc", script, env={"GPUTRAIN_DEMO_DATA": "absent"})
    assert result.stdout == "generated\n" and "trains on a built-in generated set" in result.stderr
