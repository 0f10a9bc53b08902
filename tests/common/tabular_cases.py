"""Small tables and modules for the estimators' tests."""

import numpy as np
from torch import nn

QUICK = {"cv": 2, "max_epochs": 3, "batch_size": 16, "random_state": 0}


def perceptron(n_inputs, n_outputs, width=16, dropout=0.0):
    layers = nn.Linear(n_inputs, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, n_outputs)
    return nn.Sequential(*layers)


def blobs(rows=72, classes=3):
    y = np.arange(rows) % classes
    return np.random.default_rng(0).normal(size=(rows, 4)) + 4 * np.eye(4)[y], y
