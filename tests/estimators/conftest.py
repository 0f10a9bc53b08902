import pytest

import covey


@pytest.fixture
def fleets(monkeypatch):
    """Each call of `Fleet.fit` that an estimator makes: its fleet, its data and its options."""
    calls, real = [], covey.Fleet.fit

    def fit(fleet, data, **options):
        calls.append((fleet, data, options))
        return real(fleet, data, **options)

    monkeypatch.setattr(covey.Fleet, "fit", fit)
    return calls
