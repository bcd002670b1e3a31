"""A patch that only changes a setting is called a workaround, beside that setting."""

import json

from repro import catalogue, fixes
from repro.report import html

SETTINGS = {
    "checkpoint-ready-twice": "use_reentrant=False",
    "multi-optimizer-unused-parameters": "find_unused_parameters=True",
    "static-graph-changed": "find_unused_parameters=True in place of static_graph=True",
    "unused-parameters": "find_unused_parameters=True",
}


def one_line(text):
    return " ".join(text.split())


def test_the_catalogue_and_the_ranks_name_the_same_settings(spawn):
    (in_ranks,) = spawn(lambda: {bug: fixes.setting(bug) for bug in fixes.available()}, world_size=1)
    assert catalogue.workarounds(fixes.available()) == SETTINGS
    assert {bug: setting for bug, setting in in_ranks.items() if setting} == SETTINGS


def test_bugs_tells_a_workaround_from_a_fix(cli):
    for bug, setting in SETTINGS.items():
        assert f"workaround sets {setting};" in one_line(cli("bugs", bug)[1])
    assert "workaround" not in cli("bugs", "static-graph-accumulation")[1]


def test_explain_names_the_setting(cli, tmp_path):
    (tmp_path / "log").write_text("RuntimeError: Expected to mark a variable ready only once.\n")
    _, output, _ = cli("explain", tmp_path / "log", "--json", tmp_path / "out.json")
    assert "a workaround: it sets use_reentrant=False" in one_line(output)
    assert json.loads((tmp_path / "out.json").read_text())["workarounds"] == {
        "checkpoint-ready-twice": "use_reentrant=False"
    }


def test_the_page_of_a_check_names_the_setting():
    page = html.page({"verdict": "crash", "findings": [], "verified_fix": "unused-parameters from-a-later-release"})
    assert "unused-parameters (a workaround: find_unused_parameters=True) and from-a-later-release" in page
