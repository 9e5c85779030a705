"""Certifies a linear classifier on a CSV file whose columns are in unlike units."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from uc_jax import data, pac_bayes

generator = np.random.default_rng(0)
ripe = generator.random(2000) < 0.5
table = pd.DataFrame(
    {
        "grams": generator.normal(120 + 40 * ripe, 15),
        "metres": generator.normal(0.06 + 0.01 * ripe, 0.005),
        "colour": np.where(generator.random(2000) < 0.2 + 0.6 * ripe, "red", "green"),
        "state": np.where(ripe, "ripe", "unripe"),
    }
)
with tempfile.TemporaryDirectory() as folder:
    table.to_csv(path := Path(folder) / "fruit.csv", index=False)
    points = data.load_data(path, label_column="state", categorical=["colour"])

settings = pac_bayes.Settings(steps=1000, draws=100_000)
result = pac_bayes.certify(jax.random.key(0), x=points.x, y=points.y, hidden=0, settings=settings)
print(result.summary())
assert result.summary().certificate < 0.2

# The certified network has fixed weights, and takes a table's columns by name.
print(result.predict(table[:5]), points.y[:5])
