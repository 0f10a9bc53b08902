"""Estimators for scikit-learn, which train folds by configurations as one fleet."""

from covey._base import extras as _extras

with _extras.importing("sklearn", "sklearn", "sklearn"):
    from covey.sklearn._estimators import FleetClassifier, FleetRegressor

__all__ = ["FleetClassifier", "FleetRegressor"]
