import itertools
import random
from pathlib import Path

import pytest
from PIL import Image

from tests import runners
from tests.helpers import assert_same_run
from timm_hdarts import InputError
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.search.data_location import load_data_location, save_data_location
from timm_hdarts.training.config import RunOptions

LABELS = ["blue", "green", "red"] * 2


def format_table(header, row, indices=range(6)):
    """`row` is formatted with the image's `index`, its `label` and its class `number`."""
    rows = [row.format(index=index, label=LABELS[index], number=index % 3) for index in indices]
    return "\n".join([header, *rows]) + "\n"


def write_files(root, images, tables):
    """`images` maps a pattern to its indices. No image is decoded, so the files are empty."""
    for name, content in ({x.format(i, LABELS[i]): "" for x in images for i in images[x]} | tables).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_labels(root, subset):
    paths = [Path(subset.reader.get_image_name(index)).relative_to(root).as_posix() for index in subset.indices]
    return {path: subset.classes[label] for path, label in zip(paths, subset.labels, strict=True)}


def get_expected(pattern, indices=range(6)):
    return {pattern.format(index, LABELS[index]): LABELS[index] for index in indices}


TABLE = format_table("file,label", "{index}.png,{label}")


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        format_table("id\tspecies", "{index}\t{label}"),
        format_table("", "{index}.png {label}"),
        format_table("", "{label},{index}"),
        "\ufeffMy photos;;\r\n;;\r\n" + format_table("Datei;Farbe;Notiz\r", '"{index}.PNG"; {label} ;\r'),
        format_table(",photo,kind,width", "{index},train_images/{index}.png,{label},64"),
        format_table("class_id,class_name,path", "{number},{label},C:\\old\\train_images\\{index}.png"),
        format_table("image,label,note", './train_images/{index}.png,{label},"a, b\nc\nd e\nf g\nh i"'),
        format_table("image,kind,kfold", "00{index},{label},{number}"),
        "image,red,green,blue\n" + "".join(f"{x}.png,{x % 3 // 2},{x % 3 % 2},{int(x % 3 == 0)}.0\n" for x in range(6)),
        "id,red,green,blue\n" + "".join(f"{x},{x % 3 == 2},{x % 3 == 1},{x % 3 == 0}\n" for x in range(6)),
        format_table("name,path,label", "{index}.png,train_images/{index}.png,{label}"),
        format_table("V1,V2", "{index}.png,{label}"),
        "Exported,2024\nSite,Lab 3,a,b\n" + format_table("label,file", "{label},{index}.png"),
        format_table("id,label", "{index}.0,{label}"),
        TABLE + TABLE,
    ],
)
def test_table_form_is_read(table, tmp_path, caplog):
    submission = format_table("file,label", "{index}.png,blue", range(3))
    tables = {"train.csv": table, "sample_submission.csv": submission, "classes.csv": "name\nblue\n"}
    write_files(tmp_path, {"train_images/{}.png": range(6), "test_images/{}.png": range(3)}, tables)
    for data in (tmp_path / "train.csv", tmp_path):
        (subset,) = DatasetSplits(data).load_evaluation("all")
        assert read_labels(tmp_path, subset) == get_expected("train_images/{}.png")
        assert subset.classes == LABELS[:3]
    assert "test_images has no class directories, so its images have no labels" in caplog.text


@pytest.mark.parametrize(
    ("training", "validation", "tables"),
    [
        (
            "train/{}.png",
            "val/{}.png",
            {"train.csv": TABLE, "val.csv": format_table("file,label", "{index},{label}", range(3))},
        ),
        (
            "train/{}.png",
            "valid/{}.png",
            {"train/metadata.csv": TABLE, "valid/metadata.csv": TABLE[: TABLE.index("3")]},
        ),
        (
            "train/{1}/images/{0}.png",
            "val/images/val_{}.png",
            {"val/val_annotations.txt": format_table("", "val_{index}.png\t{label}\t0\t{number}\t7\t7", range(3))},
        ),
        ("train/{1}/{0}.png", "test/{}.png", {"test.csv": TABLE[: TABLE.index("3")]}),
        ("train/{}.png", "test/{1}/{0}.png", {"annotations/labels.csv": TABLE}),
        ("train/{}.png", "test/t{}.png", {"labels.csv": TABLE + format_table("", "t{index}.png,{label}", range(3))}),
        (
            "images/{}.png",
            "images/v{}.png",
            {
                "a.csv": format_table("id,y,set", "{index},{label},Training")
                + format_table("", "v{index},{label},dev", range(3))
            },
        ),
    ],
    ids=["two tables", "tables in splits", "Tiny-ImageNet", "test table", "train table", "directories", "column"],
)
def test_splits_are_found(training, validation, tables, tmp_path):
    write_files(tmp_path, {training: range(6), validation: range(3)}, tables)
    dataset = DatasetSplits(tmp_path)
    subsets = dataset.load_training_and_validation()
    assert [read_labels(tmp_path, x) for x in subsets] == [get_expected(training), get_expected(validation, range(3))]
    assert [read_labels(tmp_path, dataset.load_evaluation(x.name)[0]) for x in subsets] == [
        read_labels(tmp_path, x) for x in subsets
    ]


@pytest.mark.parametrize(
    "table", [format_table("file,age", "t{index}.png,{number}"), format_table("file,label", "t{index}.png,-1")]
)
def test_split_without_labels_is_named_and_skipped(table, tmp_path, caplog):
    images = {"part_1/{}.png": range(3), "part_2/{}.png": range(3, 6), "part_3/t{}.png": range(6)}
    (subset,) = DatasetSplits(write_files(tmp_path, images, {"train.csv": TABLE, "test.csv": table})).load_evaluation(
        "all"
    )
    assert read_labels(tmp_path, subset) == get_expected("part_1/{}.png", range(3)) | get_expected(
        "part_2/{}.png", range(3, 6)
    )
    assert "test.csv, line 2: 6 row(s) give no label" in caplog.text


@pytest.mark.parametrize("test_table", ["test.csv", "test/metadata.csv"])
@pytest.mark.parametrize(("pattern", "tables"), [("train/{}.png", {"train.csv": TABLE}), ("train/{1}/{0}.png", {})])
def test_metadata_of_unlabeled_split_is_not_a_label(pattern, tables, test_table, tmp_path):
    tables = tables | {test_table: format_table("file,age,site", "{index}.png,{number},x") + "5.png,2,y"}
    write_files(tmp_path, {pattern: range(6), "test/{}.png": range(6)}, tables)
    assert [subset.name for subset in DatasetSplits(tmp_path).load_evaluation("all")] == ["train"]


def test_numeric_labels_with_gaps(tmp_path, caplog):
    table = "id,target\n0,10.0\n1,2.0\n2,\n3,NA\n4,1.000e+01\n5,2\n"
    (subset,) = DatasetSplits(write_files(tmp_path, {"{}.png": range(6)}, {"a.csv": table})).load_evaluation()
    assert read_labels(tmp_path, subset) == {"0.png": "10", "1.png": "2", "4.png": "10", "5.png": "2"}
    assert subset.classes == ["2", "10"] and "2 row(s)" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (format_table("file,color,size", "{index}.png,{label},1") + "5.png,red,2", "'color', 'size'.*--label-column"),
        (format_table("before,after,label", "{index}.png,{number}.png,{label}", range(4)), "--image-column"),
        (format_table("file,note", "{index}.png,note {index}"), "no label column among 'file', 'note'"),
        (
            format_table("file,grade,site", "{index}.png,{number}.5,a") + "5.png,2.5,b",
            "'grade', 'site'.*--label-column",
        ),
        (format_table("file,fold", "{index}.png,{number}"), "no label column"),
        ("file,target\n" + "".join(f"0.png,{x}.5\n" for x in range(30)), "holds measurements"),
        (format_table("file,label", "{index}.png,{number}") + "1.png,01", "'01' is another spelling of '1'"),
        ("file,cat,dog\n0.png,1,0\n1.png,1,1\n", "line 3: 'cat', 'dog' are all set; multi-label"),
        ("file,cat,dog\n0.png,1,0\n1.png,0,1\n2.png,0,0\n", "'cat', 'dog'.*--label-column"),
        *(
            (TABLE.replace("4.png,green", f"4.png,{tags}"), "line 6: .* combines other labels, and multi-label")
            for tags in ("red blue", "red|blue", '"red, blue"', "\"['red', 'blue']\"")
        ),
        ("file,tags\n0.png,a b\n1.png,b a\n2.png,a b\n", "multi-label"),
        (format_table("file,age,label", "{index}.png,{number},"), "no class directories"),
        (TABLE + "9.png,red\n", r"line 8: 1 image\(s\) are not found.*'9.png'"),
        (format_table("9.png,red", "{index}.png,{label}"), r"line 1: 1 image\(s\) are not found"),
        (format_table("absent,red", "{index},{label}"), r"line 1: 1 image\(s\) are not found"),
        (format_table("absent,1", "{index},{number}"), r"line 1: 1 image\(s\) are not found"),
        (format_table("id,y\nabsent 9,1", "{index},{number}"), r"line 2: 1 image\(s\) are not found"),
        (TABLE + "only_test.png,red\n", "not found.*only_test"),
        (TABLE + "0.png,red\n", "line 8: 'train/0.png' has the labels 'blue' and 'red'; multi-label"),
        (TABLE + "twice,red\n", "'twice' could be any of"),
        (TABLE.replace("3.png,blue", "3.png,Blue"), "line 5: the label 'Blue' is another spelling of 'blue'"),
        (TABLE.replace("3.png,blue", "3.png,blue, light"), "line 5: 3 cells, but the header has 2"),
        (TABLE.replace("3.png,blue", '3.png,"blue'), "line 5: invalid CSV"),
        (TABLE.replace("red", "café").encode("cp1252"), "line 4: .* is not UTF-8"),
        (TABLE.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_ambiguous_table_is_refused(table, message, tmp_path):
    files = {"train.csv": table, "test/only_test.png": "", "train/twice.png": "", "train/twice.jpg": ""}
    with pytest.raises(InputError, match=message):
        DatasetSplits(write_files(tmp_path, {"train/{}.png": range(6)}, files)).load_training()


def read_splits(data, root=None, **columns):
    subsets = DatasetSplits(data, columns=ColumnNames(**columns)).load_evaluation("all")
    return {subset.name: read_labels(root or data, subset) for subset in subsets}


def write_column_table(root, header, cells):
    """Writes one image for each of `cells`, which follow the column `image`."""
    table = f"image,{header}\n" + "".join(f"{index}.png,{cell}\n" for index, cell in enumerate(cells))
    return write_files(root, {}, {f"{index}.png": "" for index in range(len(cells))} | {"labels.csv": table})


def read_split_indices(root, header, cells, **columns):
    splits = read_splits(write_column_table(root, f"label,{header}", [f"x,{cell}" for cell in cells]), **columns)
    return {name: sorted(int(Path(path).stem) for path in split) for name, split in splits.items()}


@pytest.mark.parametrize(
    ("header", "cells", "option", "expected"),
    [
        ("is_valid", ["False", "TRUE"], None, {"train": [0], "val": [1]}),
        ("Is Test", ["1.0", "0.0"], None, {"train": [1], "test": [0]}),
        ("is_training_image", [1, 0], None, {"train": [0], "val": [1]}),
        ("is_train,is_test", ["1,0", "0,0", "0,1"], None, {"train": [0], "val": [1], "test": [2]}),
        ("split,is_valid", ["train,0", "train,1", "test,0"], None, {"train": [0], "val": [1], "test": [2]}),
        ("split", ["trainval", "test"], None, {"train": [0], "test": [1]}),
        ("split", ["train", "\uff54\uff52\uff41\uff49\uff4e", "Test."], None, {"train": [0, 1], "test": [2]}),
        ("Usage", ["Training", "PublicTest"], None, {"train": [0], "test": [1]}),
        ("type", ["train", "", "test"], None, {"train": [0], "test": [2]}),
        ("split", ["train", "query", "not_train"], None, {"train": [0], "query": [1], "not_train": [2]}),
        ("part", [0, 1, 2], "Part", {"train": [0], "val": [1], "test": [2]}),
        ("type", ["train", "holdout"], "type", {"train": [0], "holdout": [1]}),
        ("a,b", ["train,test", "test,train"], "b", {"train": [1], "test": [0]}),
        ("split", [0, 1], "none", {"dataset": [0, 1]}),
        ("is_valid", [0, 1], "none", {"dataset": [0, 1]}),
        ("fold", [0, 1], None, {"dataset": [0, 1]}),
        ("dataset", ["vienna", "rosendahl"], None, {"dataset": [0, 1]}),
    ],
)
def test_split_column_is_read(header, cells, option, expected, tmp_path):
    assert read_split_indices(tmp_path, header, cells, split=option) == expected


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("split", [0, 1]),
        ("subset", ["A", "B"]),
        ("holdout", [0, 1]),
        ("valid", [0, 1]),
        ("in_test", [0, 1]),
        ("kfold", [0, 1, -1]),
        ("type", ["train", "holdout"]),
        ("type", ["fit", "test"]),
        ("a,b", ["train,test", "test,train"]),
    ],
)
def test_unsettled_split_column_is_named_with_its_option(header, cells, tmp_path):
    with pytest.raises(InputError, match=f"'{header.split(',')[0]}'.*--split-column"):
        read_split_indices(tmp_path, header, cells)


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("grade,fold", ["1,0", "1.5,1", "1,1", "1.5,0"], ["1", "1.5", "1", "1.5"]),
        ("label", ["cat", "NA", "#N/A", "None"], ["cat", None, None, "None"]),
        ("country", ["DE", "NA", "DE"], ["DE", "NA", "DE"]),
        ("vehicle", ["car", "train", "car"], ["car", "train", "car"]),
        ("car,train", ["1,0", "0,1"], ["car", "train"]),
        ("label", ["apple", "rotten apple", "pear", "rotten pear"], ["apple", "rotten apple", "pear", "rotten pear"]),
        ("label", ["01", "02"], ["01", "02"]),
    ],
)
def test_labels_are_read(header, cells, expected, tmp_path, caplog):
    (labels,) = read_splits(write_column_table(tmp_path, header, cells)).values()
    assert [labels.get(f"{index}.png") for index in range(len(cells))] == expected
    assert ("2 row(s) give no label" in caplog.text) == (None in expected)


def test_named_label_column_accepts_a_rare_compound_class(tmp_path):
    write_column_table(tmp_path, "label", [*"abcdefghijk", "a b"])
    with pytest.raises(InputError, match="multi-label"):
        read_splits(tmp_path)
    assert read_splits(tmp_path, label="label")["dataset"]["11.png"] == "a b"


def test_many_combinations_of_few_tags_are_refused(tmp_path):
    tags = [" ".join(["primary", *others]) for count in (1, 2, 3) for others in itertools.combinations("abcd", count)]
    with pytest.raises(InputError, match="multi-label"):
        read_splits(write_column_table(tmp_path, "tags", tags * 2), label="tags")


@pytest.mark.parametrize(
    ("pattern", "cell", "other_pattern"),
    [
        ("images/{}.jpg", "{index}.jpg", "masks/{}.png"),
        ("images/{}.jpg", "{index}", "masks/{}.png"),
        ("images/{}.jpg", "images/{index}.jpg", "images/{}.png"),
        ("images/{}.jpg", "images/{index}.jpg", "{}.jpg"),
        ("images/{}.jpg", "images/{index}.jpg", "images/0{}.jpg"),
        ("{}.jpg", "{index}.jpg", "thumbnails/{}.jpg"),
        ("train/{}.jpg", "{index}", "test/{}.jpg"),
    ],
)
def test_missing_image_is_not_substituted(pattern, cell, other_pattern, tmp_path):
    table = format_table("file,label", cell + ",{label}")
    write_files(tmp_path, {pattern: range(6), other_pattern: range(6)}, {"train.csv": table})
    assert read_splits(tmp_path / "train.csv", tmp_path) == {"dataset": get_expected(pattern)}
    (tmp_path / pattern.format(5)).unlink()
    with pytest.raises(InputError, match=r"line 7: 1 image\(s\) are not found"):
        read_splits(tmp_path / "train.csv")


def test_file_named_like_the_image_column_leaves_the_header(tmp_path):
    write_files(tmp_path, {"{}.png": range(6)}, {"file.png": "", "labels.csv": TABLE})
    assert read_splits(tmp_path) == {"dataset": get_expected("{}.png")}


def test_unlabeled_test_table_without_its_images_takes_no_training_images(tmp_path):
    write_files(tmp_path, {"train/{}.png": range(6)}, {"train.csv": TABLE, "test.csv": "file\n0.png\n1.png\n"})
    assert read_splits(tmp_path) == {"train": get_expected("train/{}.png")}


def test_table_whose_images_are_absent_is_counted(tmp_path, caplog):
    read_splits(write_files(tmp_path, {"{}.png": range(6)}, {"train.csv": TABLE, "val.csv": "7.png,red\n8.png,red\n"}))
    assert "val.csv names no image below" in caplog.text and "its 2 line(s)" in caplog.text


def test_split_column_beside_class_directories_is_settled_by_the_option(tmp_path):
    table = format_table("file,split", "{index}.png,0", range(3)) + format_table("", "{index}.png,1", range(3, 6))
    write_files(tmp_path, {"{1}/{0}.png": range(6)}, {"table.csv": table})
    with pytest.raises(InputError, match=r"'split'.*--split-column"):
        read_splits(tmp_path)
    assert read_splits(tmp_path, split="none") == {"dataset": get_expected("{1}/{0}.png")}
    expected = {"train": get_expected("{1}/{0}.png", range(3)), "val": get_expected("{1}/{0}.png", range(3, 6))}
    assert read_splits(tmp_path, split="split") == expected


@pytest.mark.parametrize(("header", "cells"), [("is_valid", "010"), ("split", "312")])
def test_directories_settle_what_a_column_leaves_open(header, cells, tmp_path):
    names = ("train", "val", "test")
    table = f"file,label,{header}\n" + "".join(f"{x}/0.png,a,{cell}\n" for x, cell in zip(names, cells, strict=True))
    write_files(tmp_path, {f"{name}/0.png": [0] for name in names}, {"labels.csv": table})
    assert read_splits(tmp_path) == {name: {f"{name}/0.png": "a"} for name in names}


def test_absent_split_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no column 'part'"):
        read_split_indices(tmp_path, "split", ["train", "test"], split="part")


def test_split_column_of_hugging_face_dataset_is_read():
    datasets = pytest.importorskip("datasets")
    columns = {"image": [Image.new("RGB", (4, 4))] * 6, "label": LABELS, "is_valid": [False] * 4 + [True] * 2}
    dataset = datasets.Dataset.from_dict(columns)
    for option, expected in ((None, {"train": 4, "val": 2}), ("none", {"dataset": 6})):
        subsets = DatasetSplits(dataset, columns=ColumnNames(split=option)).load_evaluation("all")
        assert {subset.name: len(subset) for subset in subsets} == expected


def test_search_records_its_split_column(tmp_path):
    save_data_location(tmp_path, "torch/cifar10", RunOptions(split_column="part"))
    assert load_data_location(tmp_path, RunOptions())[1].open_dataset(tmp_path).columns.split == "part"


def test_two_tables_for_one_split_are_refused(tmp_path):
    write_files(tmp_path, {"{}.png": range(6)}, {"a.csv": TABLE, "b.csv": TABLE})
    with pytest.raises(InputError, match=r"a\.csv and .*b\.csv could both"):
        DatasetSplits(tmp_path).load_training()


def test_named_columns_override_content_and_directories(tmp_path):
    table = format_table("file,other,label,Color", "{number}.png,{index}.png,x,{label}")
    write_files(tmp_path, {"a/{}.png": range(3), "b/{}.png": range(3, 6)}, {"t.csv": table})
    (subset,) = DatasetSplits(tmp_path, columns=ColumnNames("other", "color")).load_evaluation()
    assert read_labels(tmp_path, subset) == get_expected("a/{}.png", range(3)) | get_expected("b/{}.png", range(3, 6))
    with pytest.raises(InputError, match="has no column 'kind'; its columns are 'file', 'other'"):
        DatasetSplits(tmp_path, columns=ColumnNames("other", "kind")).load_evaluation()


def test_run_of_data_version_2_keeps_ignoring_the_table(tmp_path):
    write_files(tmp_path, {"train/{1}/{0}.png": range(6), "val/{}.png": range(6)}, {"val.csv": TABLE})
    assert [len(DatasetSplits(tmp_path, data_version=x).load_evaluation("all")) for x in (2, 3)] == [1, 2]


def test_shuffled_table_trains_as_class_directories_do(images, tmp_path):
    rows = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in images.glob("*/*/*.png")]
    random.Random(0).shuffle(rows)
    (tmp_path / "table.csv").write_text("\n".join(["x,y,split", *rows]))
    runners.run_command("train", tmp_path / "table.csv", tmp_path / "table", {"epochs": 1}, label_column="y")
    runners.run_command("train", images, tmp_path / "directory", {"epochs": 1})
    assert_same_run(tmp_path / "table", tmp_path / "directory")
