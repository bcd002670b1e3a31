"""Files pass from one node to another over a link."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import pytest

from repro.launch import connections


def test_the_chosen_files_arrive_whole_and_the_link_stays_usable(tmp_path):
    files = {"0.trace": bytes(range(256)) * 10_000, "1.trace": b""}
    for name, content in {**files, "notes": b"left behind"}.items():
        (tmp_path / name).write_bytes(content)
    with ThreadPoolExecutor() as pool:
        ours, theirs = Pipe()
        with ours, theirs:
            (tmp_path / "2.trace").mkdir()
            sending = pool.submit(connections.send_files, theirs, tmp_path, r"\d\.trace")
            connections.receive_files(ours, tmp_path / "2.trace")
            sending.result()
            theirs.send("next")
            assert ours.recv() == "next"
    assert {path.name: path.read_bytes() for path in (tmp_path / "2.trace").iterdir()} == files


def test_a_name_that_leads_out_of_the_folder_is_refused(tmp_path):
    ours, theirs = Pipe()
    with ours, theirs:
        theirs.send_bytes(b"../outside")
        with pytest.raises(ConnectionError, match="none of the job's files"):
            connections.receive_files(ours, tmp_path / "received")
    assert not (tmp_path / "outside").exists()
