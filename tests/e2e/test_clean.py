"""`gputrain clean`."""

import json
import os
import shutil
from pathlib import Path

from harness import read_json, run, started, status, wait_until
from small_runs import contents, failed_run, fixture, script_run, steps
from terminal import Terminal


def clean(*words, **options):
    return run("gputrain", "clean", *words, **options)


def rows(*words):
    return {Path(row["run_dir"]).name: row for row in json.loads(clean("--json", "--dry-run", *words).stdout)}


def test_only_old_checkpoints_of_finished_runs_go_and_only_with_consent():
    script_run("runs/done")
    script_run("runs/early", "--best-early")
    failed_run("runs/failed")
    before = contents("runs")
    assert "add --yes" in clean(input="y\n").stderr
    assert "3 old checkpoints" in clean("--dry-run", "--yes").stdout
    with Terminal("gputrain", "clean") as terminal:
        terminal.expect(r"\[y/N\]")
        terminal.type("\n")
        terminal.expect("nothing was deleted")
    assert contents("runs") == before
    with Terminal("gputrain", "clean", "runs") as terminal:  # a folder does not name its runs
        terminal.expect(r"\[y/N\]")
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert [steps(f"runs/{name}") for name in ("done", "early", "failed")] == [[4], [2, 4], [1, 2, 3]]
    assert "only copy of its result" in clean("--yes", "done", code=1).stdout
    run("gputrain", "checkpoints", "done", "--verify")
    assert "1 checkpoint, the newest of step 4" in run("gputrain", "show", "done").stdout
    clean("--yes", "--checkpoints-only", "failed")
    assert steps("runs/failed") == [1, 2, 3]
    clean("--yes", "failed")
    assert sorted(os.listdir("runs")) == ["done", "early"] and "failed" not in run("gputrain", "status").stdout


def test_a_result_goes_only_if_its_mirror_reads_back():
    script_run("a", options=["--mirror=far"])
    for damage in ("far/checkpoints/step-00000004/weights", "a/figure.png"):
        file = Path(damage)
        sound = file.read_bytes() if file.exists() else None
        file.write_bytes(bytes(100_000))
        assert "mirror does not have all" in clean("--yes", "a", code=1).stdout
        file.write_bytes(sound) if sound else file.unlink()
    assert "is the mirror of a run" in clean("--yes", "far", code=1).stdout
    before = contents("far")
    assert "read back" in clean("--yes", "../a", cwd="home").stdout
    assert not Path("a").exists() and contents("far") == before


def test_a_run_that_is_live_or_may_be_is_kept_also_if_it_starts_during_the_question():
    failed_run("a")
    Path("hold").touch()
    with Terminal("gputrain", "clean", "a") as terminal:
        terminal.expect(r"1 whole run.*\[y/N\]")
        with started("gputrain", "rerun", "a") as process:
            wait_until(lambda: steps("a")[-1] == 4)
            terminal.type("y\n")
            assert terminal.exit_code() == 1
            assert "has not ended" in clean("--yes", "a", code=1).stdout
            Path("hold").unlink()
            assert process.wait() == 0
    elsewhere = {"state": "running", "host": "another-host"}
    for change, why in (elsewhere, "running on another-host"), ({"state": "napping"}, "not known"):
        Path("a/status.json").write_text(json.dumps({**status("a"), **change}))
        assert why in clean("--yes", "a", code=1).stdout
    assert steps("a") == [1, 2, 3, 4]


def test_what_is_linked_shared_damaged_or_in_use_is_respected():
    script_run("runs/a")
    for name in ("linked", "damaged", "used", "pointed"):
        shutil.copytree("runs/a", f"runs/{name}")
    shutil.move("runs/linked/checkpoints", "outside")
    Path("runs/linked/checkpoints").symlink_to("../../outside")
    Path("runs/damaged/checkpoints/step-00000004/weights").write_text("")
    Path("runs/pointed/best").symlink_to("checkpoints/step-00000002")
    Path("runs/a/checkpoints/step-00000001/data").symlink_to(Path("outside").resolve())
    run("gputrain", "run", "--run-dir=b", "--", "true", "--weights=runs/used/checkpoints/step-00000001/weights")
    plain = rows("runs")["a"]
    assert plain["bytes"] == int(run("du", "-sB1", "runs/a").stdout.split()[0])
    os.link("runs/a/checkpoints/step-00000001/weights", "runs/a/copy")
    shared = rows("runs")["a"]
    assert shared["bytes"] == plain["bytes"] and 100_000 <= plain["frees_bytes"] - shared["frees_bytes"] < 110_000
    before = contents("outside")
    clean("--yes", "runs")
    kept = {path.name: steps(path) for path in Path("runs").iterdir()}
    assert kept == {"a": [4], "linked": [1, 2, 3, 4], "damaged": [1, 2, 3, 4], "used": [1, 4], "pointed": [2, 4]}
    Path("runs/linked/status.json").write_text('{"state": "failed"}')
    clean("--yes", "runs/linked")
    assert not Path("runs/linked").exists() and contents("outside") == before


def test_a_name_must_mean_one_run_that_holds_nothing_else():
    for folder in ("x/a", "y/a", "outer", "outer/inner", "code"):
        run("gputrain", "run", "--run-dir", folder, "--", "false", code=1)
    assert "may be" in clean("--yes", "a", code=2).stderr
    assert "inner/run.json" in clean("--yes", "outer", code=1).stdout
    run("gputrain", "run", "--run-dir=.", "--", "false", code=1, cwd="code")
    assert "folder of its code" in clean("--yes", "code", code=1).stdout
    Path("x/a/snapshot").mkdir()
    record = read_json("y/a/run.json")
    record["launch"] = {"format_version": 1, "snapshot": str(Path("x/a/snapshot").resolve())}
    Path("y/a/run.json").write_text(json.dumps(record))
    assert "y/a uses it" in clean("--yes", "x/a", code=1).stdout


def test_stored_runs_keep_the_result_of_each_fit_and_of_fine_tuning():
    clean("--yes", "--checkpoints-only", fixture("run-1", "a"))
    assert steps("a") == [10] and Path("a/model.safetensors").exists() and Path("a/best.safetensors").exists()
    fits = fixture("fits-1", "fits")
    (fits / "mirror.json").unlink()
    assert "only copy" in clean("--yes", fits, code=1).stdout  # its first fit has finished
    assert "one fit of a run" in clean("--yes", fits / "fits/2", code=2).stderr
    shutil.copytree(fits / "fits/2/checkpoints/step-00000003", fits / "fits/2/checkpoints/step-00000001")
    (fits / "status.json").write_text('{"state": "finished"}')
    clean("--yes", "--checkpoints-only", fits)
    assert (steps(fits), steps(fits / "fits/2")) == ([5], [3])
    for result in ("adapter", "model"):
        run("gputrain", "run", f"--run-dir=tuned-{result}", "--", "false", code=1)
        Path(f"tuned-{result}/{result}").mkdir()
        assert "only copy" in clean("--yes", f"tuned-{result}", code=1).stdout


def test_a_kill_half_way_leaves_a_run_that_opens_and_says_so():
    failed_run("a")
    for number in range(20_000):
        Path(f"a/part-{number}").touch()
    with started("gputrain", "clean", "--yes", "a"):
        wait_until(lambda: status("a")["state"] == "stopped", pause=0.001)
    assert "partly deleted" in run("gputrain", "show", "a").stdout
    run("gputrain", "checkpoints", "a", "--verify")
    assert "partly deleted" in run("gputrain", "rerun", "a", code=2).stderr
    clean("--yes", "a")
    assert not Path("a").exists()


def test_the_runs_of_a_running_sweep_are_kept():
    Path("hold").touch()
    program = ["sh", "-c", 'while test "$0" = 2 -a -e hold; do sleep 0.05; done; false', "{n}"]
    with started("gputrain", "sweep", "--run-dir=s", "--set=n=1,2", "--", *program) as sweep:
        wait_until(lambda: status("s/n=1").get("state") == "failed")
        assert "its sweep is running" in clean("--yes", "s/n=1", code=1).stdout
        Path("hold").unlink()
        sweep.wait()
    clean("--yes", "s/n=1")
    assert "n=2" in run("gputrain", "status", "s").stdout and not Path("s/n=1").exists()
