import os
import shutil
import zipfile
from pathlib import Path

import pytest

from timm_hdarts import HdartsError, InputError
from timm_hdarts.data import archive
from timm_hdarts.data.splits import DatasetSplits


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HDARTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "archives"


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def read_contents(data):
    return {
        subset.name: [
            (Path(subset.reader.get_image_name(index)).read_bytes(), subset.classes[label])
            for index, label in zip(subset.indices, subset.labels, strict=True)
        ]
        for subset in DatasetSplits(data).load_evaluation("all")
    }


def test_archive_is_read_as_its_directory(images, tmp_path):
    path = shutil.make_archive(tmp_path / "data", "zip", images.parent, images.name)
    assert read_contents(path) == read_contents(images)


@pytest.mark.parametrize(
    "members",
    [
        {"café/1.png": "1", "dog/2.png": "2"},
        {"data\\café\\1.png": "1", "data\\dog\\2.png": "2", "__MACOSX/data/._1.png": ""},
        {"images/1.png": "1", "images/2.png": "2", "metadata.csv": "file_name,label\n1.png,café\n2.png,dog\n"},
    ],
)
def test_archive_form_is_read(members, tmp_path):
    assert read_contents(write_archive(tmp_path / "data.ZIP", members)) == {"dataset": [(b"1", "café"), (b"2", "dog")]}


def test_extraction_is_reused_until_the_archive_changes_and_then_expires(tmp_path, cache):
    path = write_archive(tmp_path / "data.zip", {"a/1.png": "1", "b/2.png": "2"})
    directory = archive.extract_archive(path)
    (directory / "marker").touch()
    assert (archive.extract_archive(path) / "marker").exists()
    os.utime(directory, (0, 0))
    write_archive(path, {"a/1.png": "changed", "b/2.png": "2"})
    assert read_contents(path)["dataset"][0] == (b"changed", "a")
    assert sum(entry.is_dir() for entry in cache.iterdir()) == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../1.png": ""}, "paths must be relative"),
        ({"a\\..\\..\\1.png": ""}, "paths must be relative"),
        ({"{root}/1.png": ""}, "paths must be relative"),
        ({"a/" * 40 + "1.png": ""}, "32 levels deep"),
        ({"a/1.png": "0" * 2**20}, "100 times its own size"),
        ({"a/1.png": "", "a/./1.png": ""}, "File exists"),
    ],
)
def test_unsafe_archive_is_refused(members, message, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(archive, "MIN_CHECKED_BYTES", 1000)
    path = write_archive(tmp_path / "data.zip", {name.format(root=tmp_path): x for name, x in members.items()})
    with pytest.raises(HdartsError, match=message):
        read_contents(path)
    assert not list(tmp_path.rglob("*.png")) and not any(entry.is_dir() for entry in cache.iterdir())


def test_damaged_archive_is_refused(tmp_path):
    path = write_archive(tmp_path / "data.zip", {"a/1.png": bytes(range(256))})
    content = path.read_bytes()
    for damaged in (content[:100], content[:100] + b"\0" + content[101:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot extract"):
            read_contents(path)
