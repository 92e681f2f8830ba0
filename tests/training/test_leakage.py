"""No accuracy counts an image that the model was trained on."""

import shutil

import pytest
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tests import runners
from tests.data.test_identity import write_png_copies
from tests.helpers import write_images
from timm_hdarts import InputError, api
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.models.io import TRAINING_RECORD_NAME, load_model_metadata
from timm_hdarts.training.leakage import is_copy_of_training

SETTINGS = {"recipe": "fast", "epochs": 1}


def read_contents(subset):
    return {subset.reader.open_image(index)[1] for index in subset.indices}


def fine_tune(model, data, output_directory, **settings):
    return api.train(model, data, output_directory, api.TrainSettings(pretrained=True, epochs=1, **settings))


@pytest.fixture
def unsplit_run(tmp_path):
    data = write_images(tmp_path / "data", {"a": 40, "b": 40}, suffix="jpg")
    return data, runners.run_command("train", data, tmp_path / "run", SETTINGS)


def test_training_image_never_moves_into_holdout(tmp_path):
    write_images(tmp_path, {"a": 40, "b": 40})
    training, validation = map(read_contents, DatasetSplits(tmp_path).load_training())
    write_images(tmp_path, {"a/new": 1, "another_class": 5}, seed=1)
    (tmp_path / "b/000.png").unlink()
    for index, path in enumerate(sorted(tmp_path.glob("a/*.png"), reverse=True)):
        path.rename(path.with_name(f"renamed {index}.png"))
    new_training, new_validation = map(read_contents, DatasetSplits(tmp_path).load_training())
    assert validation and new_validation.isdisjoint(training) and new_training.isdisjoint(validation)


@pytest.mark.parametrize("has_record", [True, False])
def test_eval_on_training_directory_scores_the_holdout(has_record, unsplit_run, caplog):
    data, outcome = unsplit_run
    if not has_record:  # as after a download from the Hub
        (outcome.result / TRAINING_RECORD_NAME).unlink()
    accuracy, metrics = api.evaluate(outcome.result, data), outcome.metrics[-1]
    assert (accuracy.top1, accuracy.images) == (metrics["val_top1"], metrics["val_images"])
    assert accuracy.excluded_images == 80 - accuracy.images and f"{accuracy.excluded_images} of the 80" in caplog.text
    assert api.evaluate(outcome.result, data, split="all").images == 80


def test_training_images_are_excluded_through_other_readers(unsplit_run, tmp_path):
    data, outcome = unsplit_run
    for other in (ImageFolder(data, transforms.Resize(10)), write_png_copies(data, tmp_path / "copies")):
        assert api.evaluate(outcome.result, other).images == outcome.metrics[-1]["val_images"]


def test_png_copy_of_jpeg_split_is_a_copy_from_data_version_4_on(tmp_path):
    write_png_copies(write_images(tmp_path / "train", {"a": 2, "b": 2}, suffix="jpg"), tmp_path / "val")
    splits = DatasetSplits(tmp_path).load_training_and_validation()
    training, validation = (preprocess_dataset(subset, DataConfig((3, 4, 4)), False) for subset in splits)
    assert [is_copy_of_training(validation, training, version) for version in (1, 3, 4)] == [False, False, True]


def test_fine_tuning_excludes_images_of_all_earlier_runs(unsplit_run, tmp_path):
    data, outcome = unsplit_run
    unseen_count = outcome.metrics[-1]["val_images"]
    other = fine_tune(outcome.result, write_images(tmp_path / "other", {"a": 4, "b": 4}, seed=1), tmp_path / "second")
    assert api.evaluate(other.result, data).images == unseen_count
    assert fine_tune(other.result, data, tmp_path / "third", holdout=0.5).metrics[-1]["val_images"] == unseen_count


def test_duplicates_across_splits_are_excluded(images, tmp_path, caplog):
    data = shutil.copytree(images, tmp_path / "data")
    shutil.copy(data / "train/red/003.png", data / "test/red/copy.png")
    outcome = runners.run_command("train", data, tmp_path / "run", SETTINGS)
    assert outcome.metrics[-1]["val_images"] == 13 and "1 of the 14 test images" in caplog.text
    sizes = [api.evaluate(outcome.result, data, split=split).images for split in (None, "train", "all")]
    assert sizes == [13, 48, 62]


def test_copy_of_training_split_is_not_a_validation_split(images, trained_run_directory, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(images / "train", tmp_path / "data" / split)
    model = runners.run_command("train", tmp_path / "data", tmp_path / "run", SETTINGS).result
    evaluation = load_model_metadata(model).evaluation
    assert evaluation["split"] == "held-out" and evaluation["images"] + evaluation["training_images"] == 48
    with pytest.raises(InputError, match=r"trained on all 48 val images.*--split all"):
        api.evaluate(trained_run_directory, tmp_path / "data")
    tuned = fine_tune(trained_run_directory, tmp_path / "data", tmp_path / "tuned").result
    assert load_model_metadata(tuned).evaluation["split"] == "previously trained-on"
