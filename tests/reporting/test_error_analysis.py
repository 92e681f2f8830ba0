import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timm_hdarts.reporting.accuracy_text import format_accuracy
from timm_hdarts.reporting.error_analysis import ErrorAnalysis, Mistake, compute_wilson_interval, summarize_predictions
from timm_hdarts.reporting.report import write_evaluation_report


def summarize(labels, predicted, classes):
    return summarize_predictions(np.array(labels), np.array(predicted), len(labels), classes, "test", 0)


def render_page(directory, accuracy, mistakes=()):
    write_evaluation_report(directory / "r.html", {}, ErrorAnalysis(accuracy, list(mistakes)))
    return (directory / "r.html").read_text()


def parse_matrix(page):
    table = re.search(r'<table class="matrix">.*?</table>', page, re.DOTALL)[0]
    rows = re.findall(r'<th scope="row"><span class="name" title="(.*?)">(.*)', table)
    return {name: [int(count or 0) for count in re.findall(r">(\d*)</td>", cells)] for name, cells in rows}


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_wilson_bounds_solve_the_score_equation(image_count, fraction):
    correct_count = round(fraction * image_count)
    observed = correct_count / image_count
    # (observed - p)^2 = z^2 p (1 - p) / n, as a polynomial in p.
    scale = 1.959963984540054**2 / image_count
    expected = np.sort(np.roots([1 + scale, -2 * observed - scale, observed**2]).real)
    lower, upper = compute_wilson_interval(correct_count, image_count)
    assert (lower, upper) == pytest.approx(100 * expected, abs=1e-6)
    assert 0 <= lower <= 100 * observed <= upper <= 100


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_statistics_match_direct_counts(pairs):
    labels, predicted = zip(*pairs, strict=True)
    accuracy, counts = summarize(labels, predicted, "abcde"), Counter(pairs)
    present = sorted(set(labels))
    assert accuracy.confusion_matrix == [[counts[row, column] for column in present] for row in present]
    assert accuracy.top1 == pytest.approx(100 * np.equal(labels, predicted).mean())
    for index, entry in zip(present, accuracy.per_class, strict=True):
        correct_count = counts[index, index]
        assert (entry.name, entry.top1) == ("abcde"[index], 100 * correct_count / labels.count(index))
        assert entry.precision == (100 * correct_count / predicted.count(index) if index in predicted else None)
        assert [entry.count_predictions(name) for name in "abcde"] == [counts[index, column] for column in range(5)]
        assert list(entry.confusions.values()) == sorted(entry.confusions.values(), reverse=True)


def test_page_shows_the_matrix_and_escapes_names(tmp_path):
    accuracy = summarize([0, 0, 0, 1], [0, 1, 1, 1], ['"><b>', "\x1b[2J", "absent"])
    page = render_page(tmp_path, accuracy, [Mistake('"><b>.png', '"><b>', '"><b>', 0.5, b"jpeg")])
    assert list(parse_matrix(page).values()) == [[1, 2], [0, 1]]
    assert "<b>" not in page and "absent" not in page
    assert "\x1b" not in format_accuracy(accuracy)


def test_page_sums_the_predicted_classes_without_images(tmp_path):
    page = render_page(tmp_path, summarize([0, 0, 0, 3], [0, 1, 2, 3], "abcd"))
    assert parse_matrix(page) == {"a": [1, 0, 2], "d": [0, 1, 0]}


def test_output_is_bounded_with_20000_classes(tmp_path):
    labels = np.r_[np.arange(20_000), [7] * 5]
    predicted = np.r_[np.arange(19_900), [0] * 100, [12_345] * 5]
    tracemalloc.start()
    accuracy = summarize(labels, predicted, [f"c{index}" for index in range(20_000)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6 and accuracy.confusion_matrix is None
    assert accuracy.per_class[7].confusions == {"c12345": 5}
    page = render_page(tmp_path, accuracy)
    matrix = parse_matrix(page)
    assert len(page) < 1.5e6 and len(matrix) == 24 and matrix["c7"] == [1, 5] + [0] * 23
    assert len(format_accuracy(accuracy).splitlines()) == 25
