"""How examples are divided into folds."""

import numpy as np
import pytest

from muster import DataError
from muster.data.holdout.folds import assign_folds
from muster.data.holdout.identity import ClassPairs, hash_all


def assign(names, labels, folds=5, seed=0):
    pairs = ClassPairs(np.arange(len(labels)), np.asarray(labels))
    return assign_folds(hash_all(map(str, names)), pairs, folds, seed)


@pytest.mark.parametrize("seed", range(20))
def test_every_class_is_divided_evenly_and_an_added_example_moves_few(seed):
    rng = np.random.default_rng(seed)
    folds, count = int(rng.integers(2, 11)), int(rng.integers(50, 400))
    labels = rng.choice(6, count + 1, p=rng.dirichlet(np.ones(6)))
    before = assign(range(count), labels[:-1], folds, seed)
    for label in np.unique(labels[:-1]):
        assert np.ptp(np.bincount(before[labels[:-1] == label], minlength=folds)) <= 1
    moved = before != assign(range(count + 1), labels, folds, seed)[:-1]
    assert moved.sum() < folds and (labels[:-1][moved] == labels[-1]).all()
    order = rng.permutation(count)
    np.testing.assert_array_equal(assign(order, labels[order], folds, seed), before[order])


def test_a_tenth_more_data_leaves_nearly_all_examples_in_their_folds():
    labels = np.arange(11_000) % 5
    before, after = assign(range(10_000), labels[:10_000]), assign(range(11_000), labels)
    assert (before == after[:10_000]).mean() > 0.98
    assert (before != assign(range(10_000), labels[:10_000], seed=1)).mean() > 0.7


def test_groups_stay_whole_and_the_folds_about_equal():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), rng.integers(1, 20, 100))
    found = assign(groups, groups % 2)
    assert len({*zip(groups, found, strict=True)}) == 100
    assert np.ptp(np.bincount(found)) < 0.2 * len(groups) / 5


def test_rare_classes_spread_over_the_folds_and_unlabelled_examples_too():
    assert np.ptp(np.bincount(assign(range(50), range(50)))) <= 2
    assert np.bincount(assign_folds(hash_all(map(str, range(50))), None, 5, 0)).tolist() == [10] * 5


def test_as_many_groups_as_folds_get_one_each_and_fewer_are_refused():
    groups = np.repeat(np.arange(5), [90, 1, 2, 3, 4])
    assert len(np.unique(assign(groups, groups % 2))) == 5
    with pytest.raises(DataError, match="only 5 different examples or groups"):
        assign(groups, groups % 2, folds=6)
