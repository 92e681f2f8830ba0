import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from timm_hdarts.data.sampler import DistributedBatchSampler
from timm_hdarts.data.sampling import (
    compute_holdout_mask,
    sample_stratified,
    sample_stratified_holdout,
    split_stratified_halves,
)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=8), st.integers(0, 99))
def test_splits_keep_class_proportions(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)

    def count_by_class(indices):
        return np.bincount(labels[indices], minlength=len(counts))

    first, second = split_stratified_halves(labels, seed)
    assert sorted([*first, *second]) == list(range(len(labels)))
    assert abs(count_by_class(first) - count_by_class(second)).max() <= 1
    sample = sample_stratified(labels, size := 1 + seed % len(labels), seed)
    assert len(set(sample)) == size and abs(count_by_class(sample) - np.array(counts) * size / len(labels)).max() <= 1
    holdout_counts = count_by_class(sample_stratified_holdout(labels, 0.1))
    assert (holdout_counts < counts).all() and ((holdout_counts > 0) == (np.array(counts) > 1)).all()


def test_halves_depend_on_the_seed_alone():
    labels = np.arange(100) // 10
    assert split_stratified_halves(labels, 1)[0].tolist() == split_stratified_halves(labels, 1)[0].tolist()
    assert split_stratified_halves(labels, 1)[0].tolist() != split_stratified_halves(labels, 2)[0].tolist()


def test_processes_partition_each_batch():
    expected = DistributedBatchSampler(100, 24).get_epoch_batches(np.arange(100), 7)
    parts = [DistributedBatchSampler(100, 24, rank, 2).get_epoch_batches(np.arange(100), 7) for rank in range(2)]
    assert [sorted([*a, *b]) for a, b in zip(*parts, strict=True)] == [sorted(batch) for batch in expected]
    assert DistributedBatchSampler(25_000, 64).steps_per_epoch == 391


@given(st.integers(0, 2**32))
def test_holdout_of_an_image_is_independent_of_the_others(seed):
    rng = np.random.default_rng(seed)
    fingerprints, labels = rng.integers(0, 2**64, 2000, np.uint64), rng.integers(0, 5, 2000)
    mask, indices = compute_holdout_mask(fingerprints, labels, 0.1), rng.permutation(2000)[:300]
    assert 140 < mask.sum() < 260
    assert (compute_holdout_mask(fingerprints[indices], labels[indices], 0.1) == mask[indices]).all()


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 99), st.sampled_from([0.01, 0.1, 0.99]))
def test_holdout_of_tiny_dataset_leaves_every_class_an_image(counts, seed, fraction):
    labels = np.repeat(np.arange(len(counts)), counts)
    mask = compute_holdout_mask(
        np.random.default_rng(seed).integers(0, 2**64, len(labels), np.uint64), labels, fraction
    )
    assert set(labels[~mask]) == set(labels) and mask.any() == (max(counts) > 1)
