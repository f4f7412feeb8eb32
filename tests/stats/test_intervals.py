"""The intervals and tests, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from muster.per_example import Ratio
from muster.stats import bootstrap, t_tests

A, B = [0.71, 0.74, 0.69, 0.73, 0.72], [0.75, 0.76, 0.70, 0.79, 0.74]


@pytest.mark.parametrize("alpha", [0.05, 0.01])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda alpha: t_tests.one_sample(A, alpha), stats.ttest_1samp(A, 0)),
        (lambda alpha: t_tests.one_sample(list(np.subtract(B, A)), alpha), stats.ttest_rel(B, A)),
        (
            lambda alpha: t_tests.two_samples(A, B[:3], alpha),
            stats.ttest_ind(B[:3], A, equal_var=False),
        ),
        (lambda alpha: t_tests.two_samples(A, B[:1], alpha), stats.ttest_ind(B[:1], A)),
    ],
)
def test_a_t_test_equals_scipys(ours, theirs, alpha):
    assert ours(alpha) == pytest.approx((*theirs.confidence_interval(1 - alpha), theirs.pvalue))


def test_the_corrected_resampled_t_test_follows_nadeau_and_bengio():
    differences = np.subtract(B, A)
    error = np.sqrt((1 / 5 + 20 / 80) * differences.var(ddof=1))
    expected = stats.t.interval(0.95, 4, differences.mean(), error)
    p_value = 2 * stats.t.sf(differences.mean() / error, 4)
    found = t_tests.one_sample(list(differences), test_to_train=0.25)
    assert found == pytest.approx((*expected, p_value))


def test_scores_that_do_not_vary_give_no_interval():
    assert t_tests.one_sample([0.3 - 0.2, 0.2 - 0.1, 0.8 - 0.7]) is None
    assert t_tests.two_samples([0.5, 0.5], [0.6, 0.6]) is None
    assert t_tests.one_sample([0.1]) is t_tests.two_samples([0.1], [0.2]) is None


@pytest.mark.parametrize("count", [12, 400])
def test_the_bootstrap_equals_scipys_on_the_same_resamples(count):
    values = np.random.default_rng(1).gamma(2, size=count)
    statistic, batches = (
        Ratio.of_values("x", values),
        bootstrap.draw_weights(np.arange(count), 1000),
    )
    means = np.concatenate([statistic.score(weights)["x"] for weights in batches])
    widened = np.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1)
    options = {"n_resamples": 1000, "method": "percentile", "rng": np.random.default_rng(0)}
    level = 2 * stats.norm.cdf(widened) - 1
    theirs = stats.bootstrap([values], np.mean, confidence_level=level, **options)
    np.testing.assert_allclose(means, theirs.bootstrap_distribution)
    assert bootstrap.percentile_interval(means, count)[:2] == pytest.approx(
        theirs.confidence_interval
    )


def test_the_examples_of_a_group_are_drawn_together():
    (weights,) = bootstrap.draw_weights(np.array([0, 1, 0, 2, 1]), 20)
    np.testing.assert_array_equal(weights[:, [0, 1]], weights[:, [2, 4]])
    assert (weights[:, [0, 1, 3]].sum(axis=1) == 3).all() and weights.std() > 0


@pytest.mark.parametrize("differing", range(1, 10))
def test_the_fewest_differing_examples_follow_the_sign_test(differing):
    assert bootstrap.can_tell_apart(differing) == (stats.binomtest(0, differing).pvalue <= 0.05)
