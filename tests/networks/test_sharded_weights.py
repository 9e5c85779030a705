"""Weights on a mesh of devices give what plain arrays give."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from uc_jax.networks.function import Classifier


def test_weights_that_are_sharded_along_their_products():
    generator = np.random.default_rng(0)
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",))
    x, w, order = *np.float32(generator.normal(size=(2, 4, 4))), np.int32([1, 0, 3, 2])
    params = jax.device_put((w, order), NamedSharding(mesh, PartitionSpec("model")))
    classifier = Classifier(lambda p, x: (x @ p[0].T @ p[0])[:, p[1]], params, x)
    np.testing.assert_allclose(classifier.logits(x), (x @ w.T @ w)[:, order], atol=1e-5)
