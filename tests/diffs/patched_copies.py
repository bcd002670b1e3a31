"""Copies of the installed torch that a diff can be applied to. Nothing here writes through a link."""

import os
import shutil
import subprocess

from repro import catalogue, diffs


def change_of(bug_id):
    return diffs.change_for(catalogue.find(bug_id))


def diff_of(bug_id):
    return diffs.diff_for(catalogue.find(bug_id))


def link_torch(folder):
    """A package that can be imported, made of links. torch's libraries find each other only in their own folder."""
    source = diffs.torch_folder() / "torch"
    whole = [name for name in ("lib", "include") if (source / name).is_dir()]
    shutil.copytree(
        source, folder / "torch", copy_function=os.symlink, ignore=lambda at, _: whole if at == str(source) else ()
    )
    for name in whole:
        (folder / "torch" / name).symlink_to(source / name)


def copy_files(bug_id, folder):
    """Put real copies of the files that the bug's diff changes in the place of links, or of nothing."""
    for path in change_of(bug_id).edits:
        file = folder / path
        if file.is_symlink() or not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            shutil.copyfile(diffs.torch_folder() / path, file)


def apply(diff, folder, *options):
    command = ["patch", "-p1", "--fuzz=0", "--force", "--no-backup-if-mismatch", *options]
    done = subprocess.run(command, input=diff, cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def patched(bug_ids, folder):
    """Makes ``folder`` an entry for PYTHONPATH, with each diff applied as it is printed for the installed package."""
    link_torch(folder)
    for bug_id in bug_ids:
        copy_files(bug_id, folder)
        apply(diff_of(bug_id), folder)
    return folder
