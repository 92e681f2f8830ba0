import random
from pathlib import Path

import pytest

from tests import runners
from tests.helpers import assert_same_run
from timm_hdarts import InputError
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.splits import DatasetSplits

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
        format_table("image,label,note", './train_images/00{index}.png,{label},"a, b\nc"'),
        "image,red,green,blue\n" + "".join(f"{x}.png,{x % 3 // 2},{x % 3 % 2},{int(x % 3 == 0)}.0\n" for x in range(6)),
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
    assert "test.csv ha" in caplog.text and "its images are not used" in caplog.text.replace("their", "its")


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
        (format_table("file,weight", "{index}.png,{number}.5").replace("\n", ",x\n"), "no label column"),
        (format_table("file,age,label", "{index}.png,{number},"), "no class directories"),
        (TABLE + "9.png,red\n", r"line 8: 1 image\(s\) are not found.*'9.png'"),
        (format_table("9.png,red", "{index}.png,{label}"), r"line 1: 1 image\(s\) are not found"),
        (TABLE + "only_test.png,red\n", "not found.*only_test"),
        (TABLE + "0.png,red\n", "line 8: '0.png' has the labels 'blue' and 'red'"),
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
