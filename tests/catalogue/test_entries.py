"""What holds for every entry of the catalogue."""

from pathlib import Path

from repro import catalogue, fixes
from repro.catalogue import entries
from repro.catalogue.entry import Topic
from repro.report.bugs_page import page

FOLDER = Path(entries.__file__).parent


def test_each_entry_lies_in_the_folder_of_its_topic_under_its_id():
    files = {path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*.py") if path.name != "__init__.py"}
    assert files == {f"{bug.topic.name.lower()}/{bug.id.replace('-', '_')}.py" for bug in catalogue.bugs()}


def test_every_topic_has_entries_and_every_entry_one_topic():
    groups = catalogue.by_topic(catalogue.bugs())
    assert list(groups) == list(Topic)
    assert sum(map(len, groups.values())) == len({bug.id for bug in catalogue.bugs()})


def test_the_topic_is_the_entrys_own_and_not_a_word_of_its_id():
    topics = [catalogue.find(bug).topic for bug in ("checkpoint-ready-twice", "checkpoint-file-incomplete")]
    assert topics == [Topic.CHECKPOINTING, Topic.RESUME]


def test_an_entry_names_only_bugs_that_exist():
    named = {other for bug in catalogue.bugs() for other in (*bug.overrules, *(bug.fix.brings if bug.fix else ()))}
    assert named
    assert named <= {bug.id for bug in catalogue.bugs()}


def test_every_fix_is_in_the_catalogue():
    assert set(fixes.available()) == {bug.id for bug in catalogue.bugs() if bug.fix}


def test_the_docs_page_is_current():
    written = (Path(__file__).parents[2] / "docs" / "bugs.md").read_text()
    assert written == page(catalogue.bugs()), "run: python -m repro.report.bugs_page > docs/bugs.md"
