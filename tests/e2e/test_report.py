import json
import time
from pathlib import Path

import pytest
from browser import evaluate
from harness import metrics, read_json, run

# For each section: its text, how many lines and bars are drawn, and the data behind them.
SECTIONS = """Object.fromEntries([...document.querySelectorAll("section")].map((section) => [
    section.querySelector("h2").textContent,
    {text: section.textContent, drawn: section.querySelectorAll(".scatterlayer .js-line, .bars .point").length,
     data: section.querySelector(".js-plotly-plot")?.data}]))"""


def report(*arguments):
    return json.loads(run("gputrain", "report", "--json", *arguments).stdout)


def written_run(folder, attempts, lines, **state):
    Path(folder).mkdir()
    Path(folder, "run.json").write_text('{"format_version": 1}')
    Path(folder, "status.json").write_text(json.dumps({"state": "finished", **state}))
    Path(folder, "attempts.json").write_text(json.dumps({"attempts": attempts}))
    with Path(folder, "metrics.jsonl").open("w") as file:
        file.writelines(f"{line}\n" for line in lines)


def test_real_runs_compared_in_a_browser_where_names_stay_text():
    hostile = "<img src=x onerror=\"document.title='hit'\"><b>&amp;"
    argument = "</script><script>document.title='hit'</script><!--"
    probe = ["gputrain", "run", "--run-dir", hostile, "--", "test-probe", "steps=40", "save=10", argument]
    run(*probe, "fault=crash", "at=25", "pace=0.02", code=137)
    run(*probe)
    run("test-probe", "steps=30", "batch=20", env={"GPUTRAIN_RUN_DIR": "direct"})
    text = run("gputrain", "report", hostile, "direct").stdout
    assert "2 attempts" in text and "ask next time" in text and "30 of 30" in text
    title, markup, sections = evaluate(
        "report.html", f"[document.title, document.querySelectorAll('img, b').length, {SECTIONS}]"
    )
    assert (title, markup) == ("2 runs compared", 0)
    assert all(hostile in sections[name]["text"] for name in ("Summary", "Loss", "Where the time went"))
    assert "</script><script>" in sections["Origin"]["text"] and "batch" in sections["Settings that differ"]["text"]
    assert sections["Loss"]["data"][0]["y"] == [line["loss"] for line in metrics(hostile)]
    assert sections["Throughput (samples/s)"]["drawn"] == 2 and sections["Attempts and interruptions"]["drawn"] == 3
    assert "signal 9" in sections["Attempts and interruptions"]["text"]


def test_gpu_charts_hours_cost_and_advice():
    granted = {"ranks": 4, "gpus": 4, "cpus": 32, "memory_bytes": 128 * 2**30, "limit_seconds": 86400}
    attempts = [
        {"started": 1000, "ended": 4600, "exit_code": 75, "cpu_seconds": 6 * 3600, "peak_bytes": 8 * 2**30, **granted},
        {"started": 11800, **granted},  # killed; its last line is 1800 seconds later
        {"started": 13600 + 1, "ended": 15401, **granted},
    ]
    parts = {"compute_seconds": 5, "data_seconds": 0.5, "communication_seconds": 1, "val_seconds": 10}
    sensors = {
        f"gpu{rank}_{name}": 50 for rank in range(4) for name in ("utilization", "memory_bytes", "celsius", "watts")
    }
    points = [(500, 4000, 0.9), (750, 13600, 0.95), (1000, 15400, 0.93)]
    lines = [
        json.dumps({"step": step, "time": at, "val_accuracy": score, **parts, **sensors}) for step, at, score in points
    ]
    written_run("a", attempts, lines, step=1000)
    Path("gputrain.conf").write_text("price-running = 2\nprice-stopped = 0.5\nprice-upload = 1\n")
    (figures,) = report("a")
    assert (figures["seconds"], figures["gpu_hours"], figures["cost"]) == (7200, 8, pytest.approx(16 + 7201 / 7200))
    assert figures["time_spent"] == {
        "compute": 5000,
        "data": 500,
        "communication": 1000,
        "evaluation": 30,
        "other": 670,
    }
    assert (figures["best_val_accuracy"], figures["used"]["cpus"]) == (0.95, 6)
    assert figures["next_time"] == "--cpus-per-task 2 --mem 10G --time 02:29:00"
    sections = evaluate("report.html", SECTIONS)
    assert [section["drawn"] for name, section in sections.items() if name.startswith("GPU")] == [4] * 4
    assert sections["Validation accuracy (%)"]["data"][0]["y"] == pytest.approx([90, 95, 93])


@pytest.mark.slow
def test_a_million_lines_make_a_small_page_that_keeps_a_spike():
    lines = (f'{{"step":{step},"loss":{99 if step == 654321 else 1}}}' for step in range(1, 1000001))
    written_run("a", [], lines)
    written_run("b", [], [])
    assert report("a")[0]["loss"] == 1 and report("b", "-o", "empty.html")
    assert Path("report.html").stat().st_size - Path("empty.html").stat().st_size < 100_000
    low, high, mean = evaluate("report.html", SECTIONS)["Loss"]["data"]
    assert (min(low["y"]), max(high["y"])) == (1, 99) and 500 <= len(mean["x"]) <= 1000


def test_torn_and_damaged_lines_are_passed_over():
    damaged = [
        "\0\0\0",
        "[1]",
        '{"loss": 7}',
        '{"step": 2, "a": ' + "[" * 100000,
        '{"step": 3, "loss": null, "x": {"loss": 8}}',
    ]
    written_run("a", [], ['{"step": 1, "loss": 0.5}', *damaged])
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0.12')
    assert report("a")[0]["loss"] == 0.5


def test_a_run_that_died_and_files_that_are_not_ours():
    written_run("a", [{"started": time.time() - 60}], [], state="running", host="gone", updated=time.time() - 30)
    Path("report.html").write_text("mine")
    assert "--output" in run("gputrain", "report", "a", code=2).stderr
    (figures,) = report("--no-html", "a")
    assert figures["state"] == "failed" and figures["seconds"] == pytest.approx(30, abs=1)
    assert Path("report.html").read_text() == "mine"
    assert "not a run directory" in run("gputrain", "report", "b", code=2).stderr


@pytest.mark.slurm
def test_requested_against_used_in_a_real_job(cluster):
    job, run_dir = cluster.submit("--cpus-per-task", 8, "--mem", "12G", "--time", "5:00:00", "--", "test-probe")
    cluster.wait_for_end(job)
    cluster.shell(f"gputrain report --json {job} > figures")
    (figures,) = read_json("figures")
    assert figures["granted"] == {"cpus": 8, "memory_bytes": 12 * 2**30, "seconds": 18000}
    assert figures["run_dir"] == str(run_dir) and "--mem 1G --time 00:0" in figures["next_time"]
    assert Path("report.html").stat().st_size > 1_000_000


@pytest.mark.parametrize(
    "reason, memory", [("OutOfMemoryError: CUDA out of memory.", "--mem 5G"), ("it ran out of memory", "--mem 64G")]
)
def test_more_host_memory_is_advised_only_where_the_host_s_was_full(reason, memory):
    attempt = {"started": 1, "ended": 9, "cpus": 1, "cpu_seconds": 8, "memory_bytes": 2**35, "peak_bytes": 2**32}
    written_run("a", [attempt], [], state="failed", reason=reason)
    assert report("a")[0]["next_time"].endswith(memory)


def test_each_fit_has_its_curves_and_own_metrics_are_drawn():
    def lines(*errors):
        return [json.dumps({"step": step, "mae": 2 * mae, "val_mae": mae}) for step, mae in enumerate(errors, 1)]

    written_run("a", [], lines(3, 1, 2))
    Path("a/run.json").write_text('{"format_version": 1, "settings": {}, "best": {"metric": "mae", "goal": "min"}}')
    assert report("--no-html", "a")[0]["best_val_mae"] == 1
    Path("a/fits").mkdir()
    written_run("a/fits/tune", [], lines(0.5, 0.25))
    assert [(fit["name"], fit["val_mae"]) for fit in report("a")[0]["fits"]] == [("1", 2), ("tune", 0.25)]
    curves = {curve["name"]: curve["y"] for curve in evaluate("report.html", SECTIONS)["mae"]["data"]}
    assert (len(curves), curves["a fit 1 mae"], curves["a fit tune val_mae"]) == (4, [6, 2, 4], [0.5, 0.25])
