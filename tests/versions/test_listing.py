"""What is read from an index, in each form that one may answer in."""

import base64
import datetime
from pathlib import Path

import pytest

from repro.core.errors import CannotRun
from repro.versions.index import Index
from repro.versions.sources import Sources

PAGE = b"""
<a href="/toy-1%2Bcpu-py3-none-any.whl#sha256=00" data-upload-time="2024-05-06T07:08:09Z">download</a>
<a href="/toy-2.tar.gz" data-requires-python="&gt;=3.9" data-yanked>toy-2.tar.gz</a>
<a href="/toy-3-py2.7.egg">toy-3-py2.7.egg</a>
"""


def releases(*urls):
    return Index(Sources(urls, ())).releases("toy")


def answers(index, *replies):
    waiting = list(replies)
    index.answer = lambda path, login: waiting.pop(0)


def test_an_html_page_gives_dates_pythons_and_what_is_yanked(index):
    answers(index, (200, "text/html", PAGE))
    first, second = releases(index.url)
    assert (first.pin, first.date, first.yanked) == ("toy==1", datetime.date(2024, 5, 6), False)
    assert (second.date, second.yanked, str(second.files[0].requires_python)) == (None, True, ">=3.9")


def test_a_hiccup_is_outlasted(index):
    answers(index, (503, "text/plain", b""), (200, "text/html", PAGE))
    assert len(releases(index.url)) == 2


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"files": 1}'])
def test_an_answer_that_is_no_list_of_files_is_an_outage(index, body):
    answers(index, (200, "application/json", body))
    with pytest.raises(CannotRun, match="its answer is not a list of files"):
        releases(index.url)


def test_only_an_extra_index_may_refuse(index):
    index.publish("toy", "1")
    index.status["/extra/toy/"] = 403
    assert len(releases(f"{index.url}/extra", index.url)) == 1
    with pytest.raises(CannotRun, match="403"):
        releases(index.url, f"{index.url}/extra")


@pytest.mark.parametrize(("in_url", "login"), [("", b"me:old"), ("me:new@", b"me:new"), ("token@", b"token:")])
def test_a_login_in_the_url_comes_before_that_in_netrc(index, monkeypatch, in_url, login):
    Path("netrc").write_text("machine 127.0.0.1 login me password old\n")
    monkeypatch.setenv("NETRC", "netrc")
    index.publish("toy", "1")
    index.login = "Basic " + base64.b64encode(login).decode()
    assert len(releases(index.url.replace("//", f"//{in_url}"))) == 1
