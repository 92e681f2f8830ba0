"""The output guard: no sequence of writes loses a file that the user wrote or edited."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timm_hdarts import HdartsError, InputError
from timm_hdarts.utils import outputs
from timm_hdarts.utils.outputs import (
    EVALUATION_REPORT,
    PREDICTIONS,
    RUN_FILE,
    check_output_directory,
    check_output_file,
    create_output_file,
    write_output_file,
)

HEADER = "path,label,probability\n"
PAGE = "<title>hdarts eval</title>"


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["write", "write other kind", "edit", "replace", "delete", "lose record"]), max_size=7))
def test_write_succeeds_only_over_own_unchanged_output(actions):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "out.csv")
        owner = None
        for index, action in enumerate(actions):
            if action.startswith("write"):
                kind = PREDICTIONS if action == "write" else RUN_FILE
                content = f"{HEADER}{index}"
                expected = content if owner in (None, kind) else path.read_text()
                with suppress(InputError):
                    write_output_file(path, content, kind)
                assert path.read_text() == expected
                owner = owner or kind
            elif action == "delete":
                path.unlink(missing_ok=True)
                owner = None
            elif action == "lose record":
                Path(directory, ".out.csv.hdarts").unlink(missing_ok=True)
                owner = owner and "user"
            else:
                path.write_text(f"{HEADER if action == 'edit' else ''}corrected {index}")
                owner = "user"


def test_unrecorded_predictions_are_replaced_only_by_identical_ones(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text(f"{HEADER}a.png,cat,1\n")
    with pytest.raises(InputError, match="no record shows"):
        write_output_file(path, f"{HEADER}a.png,dog,1\n", PREDICTIONS)
    write_output_file(path, f"{HEADER}a.png,cat,1\n", PREDICTIONS)
    write_output_file(path, f"{HEADER}a.png,dog,1\n", PREDICTIONS)
    assert "dog" in path.read_text()


def test_unrecorded_report_is_kept_under_an_unused_name(tmp_path):
    (tmp_path / "r.html").write_text(f"{PAGE}old")
    (tmp_path / "r.html.bak").write_text("mine")
    write_output_file(tmp_path / "r.html", f"{PAGE}new", EVALUATION_REPORT)
    contents = {path.name: path.read_text() for path in tmp_path.glob("r*")}
    assert contents == {"r.html": f"{PAGE}new", "r.html.bak": "mine", "r.html.bak1": f"{PAGE}old"}


def test_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(InputError, match="not written by"), create_output_file(tmp_path / "a.csv", PREDICTIONS) as temp:
        temp.write_text(HEADER)
        (tmp_path / "a.csv").write_text("mine")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "mine"}


def test_failure_between_record_and_rename_leaves_a_replaceable_file(tmp_path, monkeypatch):
    path = tmp_path / "out.csv"
    write_output_file(path, "first", PREDICTIONS)
    write_record = outputs._write_record

    def fail_after_record(*arguments):
        write_record(*arguments)
        raise OSError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(HdartsError, match="interrupted"):
        patch.setattr(outputs, "_write_record", fail_after_record)
        write_output_file(path, "second", PREDICTIONS)
    assert path.read_text() == "first"
    write_output_file(path, "third", PREDICTIONS)
    assert path.read_text() == "third"


def test_symlink_is_judged_by_its_target(tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\n")
    (tmp_path / "link.csv").symlink_to("labels.csv")
    with pytest.raises(InputError, match="not written by"):
        check_output_file(tmp_path / "link.csv", PREDICTIONS)
    (tmp_path / "labels.csv").write_text("")  # as mktemp leaves it
    write_output_file(tmp_path / "link.csv", "first", PREDICTIONS)
    write_output_file(tmp_path / "labels.csv", "second", PREDICTIONS)
    assert (tmp_path / "link.csv").read_text() == "second"


def test_unwritable_path_is_refused_by_the_check(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    messages = {"file/a/b.csv": "is not a directory", "directory.csv": "not a regular file", "loop.csv": "cannot write"}
    for name, message in (messages | {"a" * 300 + ".csv": "too long"}).items():
        with pytest.raises(InputError, match=message):
            check_output_file(tmp_path / name, PREDICTIONS)
    with pytest.raises(InputError, match="is not a directory"):
        check_output_directory(tmp_path / "file")
    monkeypatch.setattr(os, "access", lambda *_: False)  # the superuser may write anywhere
    with pytest.raises(InputError, match="no permission"):
        check_output_directory(tmp_path / "new")
