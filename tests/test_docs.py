"""The manual's commands and links are real, and its two worked examples end as their pages show."""

import argparse
import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from repro import catalogue, fixes
from repro.check.acceptance import Acceptance
from repro.cli import COMMANDS, TAKE_A_COMMAND
from repro.core.errors import ReproError
from repro.matrix import suites
from repro.matrix.choices import parse_filters

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# What the pages write where the reader puts in a value, and a value that will do.
PLACEHOLDERS = {"BUG": "static-graph-accumulation", "ID": "static-graph-accumulation", "NAME": "core"}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """The page's fenced blocks, as (language, text)."""
    return FENCED.findall(page.read_text())


def commands_in(text):
    """The arguments of each ``ddp-repro`` command in a block of code or between backticks."""
    prose = FENCED.sub("", text)
    lines = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    lines += re.findall(r"^    \S.*", prose, re.M)
    for language, block in FENCED.findall(text):
        if language != "text":  # that is output
            lines += block.replace("\\\n", " ").splitlines()
    for line in lines:
        found = re.search(r"(?:^|\s)ddp-repro +([a-z].*?)(?: +[#>|&].*)?$", line)
        if found:
            rest = found[1]
            if rest.count('"') % 2:  # the command ends a quoted one, as in bash -c "..."
                rest = rest.removesuffix('"')
            yield [PLACEHOLDERS.get(word, word) for word in shlex.split(rest)]


def accept(words):
    """Raises unless the command's own parser takes these arguments, and what they name exists."""
    name, *rest = words
    assert name in COMMANDS
    if not rest:  # a sentence names the command
        return
    if name in TAKE_A_COMMAND and "--" in rest:
        rest = rest[: rest.index("--")]
    parser = argparse.ArgumentParser(prog=f"ddp-repro {name}", allow_abbrev=False)
    importlib.import_module(f"repro.cli.{name.replace('-', '_')}").configure(parser)
    options = parser.parse_args(rest)

    bugs = getattr(options, "bug", None) or []
    for bug in [bugs] if isinstance(bugs, str) else bugs:
        catalogue.find(bug)
    if name == "fix":
        assert set(options.bugs) <= set(fixes.available())
    if name in ("check", "check-resume"):
        Acceptance.of(options.allow, options.strict)
    if name == "matrix":
        assert suites.load_suite(options.matrix and ROOT / options.matrix, options.suite).cells(options.only)
    elif getattr(options, "only", None):
        parse_filters(options.only)


@pytest.mark.parametrize(
    "command", sorted({shlex.join(words) for page in PAGES for words in commands_in(page.read_text())})
)
def test_each_command_is_accepted_and_names_what_exists(command):
    accept(shlex.split(command))


def test_commands_are_found_wherever_a_page_puts_them():
    page = """Run `ddp-repro bugs
BUG`.

    ddp-repro cache

```sh
tail log | ddp-repro explain > out  # why
srun bash -c "torchrun --no-python ddp-repro matrix \\
  --suite join"
```
"""
    assert list(commands_in(page)) == [
        ["bugs", "static-graph-accumulation"],
        ["cache"],
        ["explain"],
        ["matrix", "--suite", "join"],
    ]


@pytest.mark.parametrize(
    "command",
    [
        "chek",
        "check --step 3 -- python train.py",
        "check --allow no-such-gap -- python train.py",
        "run no-such-bug",
        "fix forward-bypasses-ddp -- python train.py",
        "matrix --suite no-such-suite",
        "export --only static_grpah=true",
    ],
)
def test_a_wrong_command_would_be_noticed(command):
    with pytest.raises((AssertionError, SystemExit, ReproError)):
        accept(command.split())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, folder, page=None):
    file, _, anchor = link.partition("#")
    target = folder / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_each_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text()))
    assert [link for link in links if not resolves(link, page.parent, page)] == []


def test_each_page_that_the_source_names_exists():
    files = [ROOT / "matrix.yaml", *(path for kind in ("py", "js", "html") for path in ROOT.glob(f"repro/**/*.{kind}"))]
    links = {link for path in files for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert "docs/hunt.md" in links
    assert [link for link in links if not resolves(link, ROOT)] == []


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [name_of(page) for page in PAGES[1:] if f"]({name_of(page)})" not in readme] == []


@pytest.mark.parametrize(("page", "score"), [("check", "10 of 12"), ("check", "9 of 15"), ("check-resume", "23 of 24")])
def test_the_readme_gives_the_first_try_score_that_the_page_explains(page, score):
    (claim,) = [point for point in PAGES[0].read_text().split("\n- ") if "first try" in point]
    for text in (claim, (ROOT / "docs" / f"{page}.md").read_text()):
        assert score in text
        assert "model-labelled" in text


def assert_shows(shown, output):
    """All that a page shows between its ``...`` is in the output, apart from what differs from run to run."""

    def steady(text):
        text = re.sub(r"rank ?\d", "rank N", " ".join(text.split()))
        return re.sub(r"(error|difference) [\d.e-]+", r"\1 N", text)

    for part in shown.split("..."):
        assert steady(part) in steady(output), output


@pytest.fixture
def shell(tmp_path):
    """Runs a page's commands as they are written. torchrun gets a free port, so that tests can run side by side."""
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "127.0.0.1:0",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def run(commands):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 1800}
        return subprocess.run(["bash", "-c", commands], cwd=tmp_path, env={**os.environ, **variables}, **options)

    return run


@pytest.mark.launches
def test_the_example_of_check_is_a_mismatch_until_it_is_repaired(shell, tmp_path):
    script, command, before, repair, after = (text for _, text in blocks(ROOT / "docs" / "check.md")[:5])
    (tmp_path / "train.py").write_text(script)
    done = shell(command)
    assert (done.returncode, before.split(":")[0]) == (1, "mismatch"), done.stdout
    assert "forward-bypasses-ddp" in before
    assert_shows(before, done.stdout)

    faulty, repaired = (line[1:] for line in repair.splitlines())
    (tmp_path / "train.py").write_text(script.replace(faulty, repaired))
    done = shell(command)
    assert (done.returncode, after.split(":")[0]) == (0, "match"), done.stdout
    assert_shows(after, done.stdout)


def walkthrough_steps():
    """Each block of commands, with the output that the page shows after it, if it shows any."""
    found = blocks(ROOT / "docs" / "walkthrough.md")
    for (language, text), (next_language, next_text) in zip(found, [*found[1:], ("", "")], strict=True):
        if language == "sh":
            yield text, next_text if next_language == "text" else ""


def builds_a_stack(commands):
    return "history" in commands or "--original" in commands


@pytest.mark.launches
@pytest.mark.suites
def test_the_walkthrough_goes_as_the_page_shows(shell, tmp_path):
    (tmp_path / "train.py").write_text(blocks(ROOT / "docs" / "walkthrough.md")[0][1])
    statuses = []
    for commands, shown in walkthrough_steps():
        if not builds_a_stack(commands):
            done = shell(commands)
            assert_shows(shown, done.stdout)
            statuses.append(done.returncode)
    assert statuses == [0, 0, 0, 0, 0, 0, 1]
    assert "expect_autograd_hooks_" in shell("python cell.py").stdout


@pytest.mark.launches
@pytest.mark.stacks
def test_the_walkthroughs_other_releases_end_as_the_page_shows(shell):
    steps = [step for step in walkthrough_steps() if builds_a_stack(step[0])]
    assert len(steps) == 2
    for commands, shown in steps:
        done = shell(commands)
        assert done.returncode == 0, done.stdout
        assert_shows(shown, done.stdout)
