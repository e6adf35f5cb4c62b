"""The manual's options and links."""

import re
import shlex

import pytest
from harness import ROOT, run
from manual import PAGES, commands_of


def our_commands(page):
    for words in (shlex.split(line, comments=True) for line in commands_of(page)):
        while words and words[0].startswith("gputrain"):
            end = words.index("--") if "--" in words else len(words)
            yield words[:end]
            words = words[end + 1 :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_option_shown_exists_and_every_link_leads_somewhere(page):
    for words in our_commands(page):
        known = run(*words[: 2 if words[0] == "gputrain" else 1], "--help").stdout
        assert not [word for word in words if word.startswith("--") and word.split("=")[0] not in known], words
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"[^[]\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = (
            [re.sub(r"[^\w -]", "", line.lower()).strip().replace(" ", "-") for line in file.read_text().splitlines()]
            if anchor
            else [""]
        )
        assert anchor in headings, anchor


def test_the_page_of_options_is_current():
    written = run("python", ROOT / "cmake/dev/options_page.py").stdout
    assert written == (ROOT / "docs/options.md").read_text(), "run ./dev options"
    assert "## gputrain submit" in written and "--gpus-per-node" in written
