"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from torch import nn

from covey.sklearn import FleetClassifier, FleetRegressor

pytestmark = pytest.mark.slow
OPTIONS = {"cv": 2, "lr": 0.1, "max_epochs": 12}
ESTIMATORS = [FleetClassifier(nn.Linear, **OPTIONS), FleetRegressor(nn.Linear, **OPTIONS)]
# test_estimator_weights.py checks the same with full batches, to float32's precision.
UNLIKE = "a repeated row lands in several batches, where a weighted row lands in one"
EXPECTED = {
    f"check_sample_weight_equivalence_on_{kind}_data": UNLIKE for kind in ("dense", "sparse")
}
CHECKS = parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda _: EXPECTED)


# An older scikit-learn gives a generator, of which pytest warns.
@pytest.mark.parametrize(CHECKS.args[0], list(CHECKS.args[1]), **CHECKS.kwargs)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_check_of_column_names(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
