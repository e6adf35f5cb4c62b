"""`gputrain show`."""

import json
from pathlib import Path

from harness import ROOT, run
from small_runs import failed_run, fixture


def show(folder):
    return run("gputrain", "show", folder).stdout


def test_one_screen_has_the_command_code_attempts_error_best_metric_and_files():
    run("sh", "-c", "git init -q && git -c user.name=t -c user.email=t@t commit -q --allow-empty -m t")
    failed_run("runs/a", "--best-early", "--note", "two words", options=["--ranks=1"])
    run("gputrain", "rerun", "a")
    Path("t.py").write_text("")
    text = show("a")
    for expected in (
        "finished",
        "python t.py --best-early --note 'two words'",
        run("git", "rev-parse", "HEAD").stdout.strip(),
        "changed or removed since: t.py",
        "from step 3: finished",
        "in attempt 1:",
        "ValueError: the data has a",
        "val_loss 0.25 at step 2",
        "checkpoints/ 4",
    ):
        assert expected in text
    assert "\x1b" not in text and len(text.splitlines()) <= 24
    facts = json.loads(run("gputrain", "show", "a", "--json").stdout)
    assert facts["best"] == {"metric": "val_loss", "goal": "min", "value": 0.25, "step": 2}
    assert [attempt["from_step"] for attempt in facts["attempts"]] == [0, 3]


def test_the_runs_of_the_first_release_are_shown():
    assert "lr=0.001" in show(fixture("run-1", "a"))
    assert "test-probe steps=10" in show("a") and "libtorch 2.13.0" in show("a")
    fits = show(fixture("fits-1", "b"))
    assert "fit 1: val_mae" in fits and "fit 2: 1 checkpoint" in fits and "/project/far" in fits
    assert "command     not recorded" in show(ROOT / "tests/fixtures/own-loop-1")
    assert "name one run" in run("gputrain", "show", ".", code=2).stderr
