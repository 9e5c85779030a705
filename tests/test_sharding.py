"""`Spread` computes on each device what one device computes for that batch."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax._sharding import Spread

SPREAD = Spread(min(jax.local_device_count(), 2))
TABLE = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


def batch(shared, rows):
    """Has loops, a branch, a closed-over array and random numbers, and mixes its rows."""
    key, scale = shared
    x, counters = rows
    x, _ = jax.lax.scan(
        lambda x, _: (jax.nn.relu(jax.checkpoint(jnp.dot)(x, TABLE)), 0), x, None, 2
    )
    x = jax.lax.cond(x.sum() > 0, jax.nn.softmax, jnp.zeros_like, x * scale)
    return x.cumsum(0) + jax.random.normal(jax.random.fold_in(key, counters[0]), x.shape)


@pytest.mark.parametrize("is_traced_before", [False, True])
def test_each_device_computes_its_own_batch(is_traced_before):
    shared = jax.random.key(0, impl="philox4x32"), np.float32(2)
    x = np.random.default_rng(1).normal(size=(SPREAD.devices, 4, 3)).astype(np.float32)
    counters = np.arange(SPREAD.devices, dtype=np.uint32)
    each = list(zip(x, counters[:, None], strict=True))
    closed = jax.make_jaxpr(batch)(shared, each[0])

    def replayed(*given):
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(given))[0]

    run = SPREAD.jit(replayed if is_traced_before else batch)
    found = run(SPREAD.shared(shared), SPREAD.rows((np.concatenate(x), counters)))
    assert len(found.sharding.device_set) == SPREAD.devices
    expected = np.concatenate([Spread().jit(batch)(shared, rows) for rows in each])
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_chosen_device_or_mesh_is_kept():
    assert Spread.available() == Spread(jax.local_device_count())
    with jax.default_device(jax.local_devices()[-1]):
        assert Spread.available() == Spread()
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        assert Spread.available() == Spread()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_batches_keep_their_order_and_a_lone_one_stays_on_one_device(count):
    rows = np.arange(3 * count, dtype=np.int32)
    spread, calls = SPREAD.over(rows.reshape(count, 3))
    assert spread == (SPREAD if count > 1 else Spread())
    np.testing.assert_array_equal(np.concatenate([*calls])[: len(rows)], rows)


COUNTS = """
import sys
import jax
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
from uc_jax import _sharding, bounds, data, networks, pac_bayes
used, compiled = set(), _sharding.Spread.jit
_sharding.Spread.jit = lambda own, *x, **z: used.add(own.devices) or compiled(own, *x, **z)
x, y = data.sample_spheres(key := jax.random.key(0), 9001, 3, radii=(1.0, 1.1))
model, settings = networks.MLP(width=16), pac_bayes.Settings(steps=100, draws=50_000, candidates=8)
found = pac_bayes.certify(key, model.apply, model.init(key, x), x, y, settings)
print(found.certificate.errors, found.drawn.errors, found.drawn.certificate)
print(max(used), file=sys.stderr), used.clear()
table = bounds.report(model.apply, found.drawn_params, x, y, flatness=False)
print(table["train_error"].value, table["margin_q10"].value, table["frobenius_certificate"].log10)
print(max(used), file=sys.stderr)
"""


@pytest.mark.whole
def test_certify_and_report_count_the_same_on_one_and_on_eight_devices():
    def run(devices):
        # XLA's sums round by its number of threads, and a head that rounds otherwise is redrawn.
        on_cpu = {"JAX_PLATFORMS": "cpu", "NPROC": "8", "PJRT_NPROC": "8"}
        command = [sys.executable, "-c", COUNTS, devices]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | on_cpu)
        assert done.stderr.split()[-2:] == [devices] * 2, done.stderr
        return np.array(done.stdout.split(), float)

    one, eight = run("1"), run("8")
    assert one[:2].min() > 0
    np.testing.assert_array_equal(one[[0, 1, 3]], eight[[0, 1, 3]])
    np.testing.assert_allclose(one, eight, rtol=1e-6)
