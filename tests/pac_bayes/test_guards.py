"""`certify` where the data or the model breaks an assumption. Labels are from a fair coin."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from uc_jax import InputError, data, pac_bayes
from uc_jax.bounds.fixed_arrays import require_untrained_features

GENERATOR = np.random.default_rng(0)
X, FRESH = np.float32(GENERATOR.random((2, 100, 200)))
Y = GENERATOR.integers(2, size=100)
W = np.float32(np.linalg.lstsq(X, np.eye(2)[Y] - 0.5)[0])
QUANTISED = np.int8(W / abs(W).max() * 127)
HEAD, KERNEL = np.zeros((2, 2), np.float32), np.zeros((200, 2), np.float32)
QUICK = {"steps": 20, "batch_size": 32, "draws": 100, "candidates": 2, "prior_steps": 5}


def linear(w, x):
    return x @ w


def certify(apply_fn=linear, params=KERNEL, x=X, y=Y, settings=None, **options):
    settings = pac_bayes.Settings(**QUICK | (settings or {}))
    return pac_bayes.certify(jax.random.key(0), apply_fn, params, x, y, settings, **options)


class Closing(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x @ W)


def in_a_branch(p, x):
    product = jax.jit(lambda x: x @ W)
    return jax.lax.cond(p[0, 0] < 1e9, product, lambda x: x[:, :2], x) @ p


def through_a_callback(p, x):
    shape = jax.ShapeDtypeStruct((len(x), 2), x.dtype)
    return jax.pure_callback(lambda x: x @ W, shape, x, vmap_method="expand_dims") @ p


def written_out(p, x):
    return sum(x[:, [i]] * float(w) for i, w in enumerate(W[:40, 0])) * p[:1]


HIDDEN = {
    "closure": (lambda p, x: (x @ W) @ p, HEAD),
    "closure in jit": (jax.jit(lambda p, x: (x @ jnp.asarray(W)) @ p), HEAD),
    "closure before ones of its shape": (lambda p, x: (x @ W + x @ np.ones_like(W)) @ p, HEAD),
    "closure after ones of its shape": (lambda p, x: (x @ np.ones_like(W) + x @ W) @ p, HEAD),
    "closure in a branch": (in_a_branch, HEAD),
    "callback": (through_a_callback, HEAD),
    "numbers": (written_out, HEAD),
    "linen": (Closing(), {"params": {"Dense_0": {"kernel": HEAD, "bias": HEAD[0]}}}),
    "int8 leaf": (lambda p, x: x @ p[0].astype("float32") @ p[1], [QUANTISED, HEAD]),
    "mask": (lambda p, x: jnp.where(p[0], x[..., None], 0).sum(1) @ p[1], [W > 0, HEAD]),
    "chosen columns": (lambda p, x: x[:, np.argsort(W[:, 0])[:20]] @ p, KERNEL[:20]),
    "buffer": (lambda p, x: x @ p["batch_stats"] @ p["w"], {"batch_stats": W, "w": HEAD}),
    "optimizer's state": (lambda p, x: x @ p["opt_state"] @ p["w"], {"opt_state": W, "w": HEAD}),
}


@pytest.mark.parametrize("form", HIDDEN)
@pytest.mark.parametrize("prior", ["data_free", "learnt"])
def test_an_array_with_no_posterior_is_refused(form, prior):
    with pytest.raises(InputError, match=r"may have been trained.*--pretrained"):
        certify(*HIDDEN[form], settings={"prior": prior})


def test_the_user_may_vouch_for_it():
    assert certify(*HIDDEN["closure"], settings={"pretrained": True}).drawn.train_error < 0.1


def test_what_is_written_by_hand_or_unused_needs_no_vouching():
    def model(p, x):
        masked = (x[:, :4] - 0.286) / 0.353 @ np.tril(np.ones((4, 4), np.float32))
        noise = jax.random.normal(p["key"], (4, 4))
        return nn.gelu(masked @ noise + jnp.sin(jnp.arange(4.0))[None]) @ p["w"]

    params = {"w": KERNEL[:4], "key": jax.random.key(1), "opt_state": W, "step": QUANTISED}
    assert certify(model, params).drawn.certificate >= 0.5


def projected(x, matrix=W):
    return x @ matrix


class Projecting:
    def __call__(self, x):
        return x @ W


@pytest.mark.parametrize(
    "features",
    [
        lambda x: x @ W,
        lambda x: np.stack([row @ W for row in x]),
        lambda x: x @ np.load("fitted.npy"),
        jax.jit(projected),
        Projecting(),
        DecisionTreeClassifier().fit(X, Y).predict_proba,
        projected,
        lambda x, first=W, second=0 * W: x @ first + x @ second,
        lambda x, first=0 * W, second=W: x @ first + x @ second,
        lambda x: projected(x),
        functools.partial(np.dot, b=W),
        make_pipeline(LinearDiscriminantAnalysis()).fit(X, Y).transform,
    ],
)
def test_features_that_hold_an_array_are_refused(features):
    with pytest.raises(InputError, match=r"the features'.*--pretrained"):
        certify(params=HEAD, features=features)


@pytest.mark.parametrize(
    "features",
    [
        data.scattering_features,
        np.log1p,
        jnp.tanh,
        lambda x: np.c_[x, x**2] / 255,
        *(
            lambda x, fixed=fixed: x * fixed
            for fixed in (np.float32([0.485, 0.456, 0.406]), np.linspace(-2, 2, 50), np.eye(50))
        ),
    ],
)
def test_fixed_features_pass(features):
    assert require_untrained_features(features) is None


def always_one(w, x):
    return jnp.broadcast_to(w, (len(x), 2))


@pytest.mark.parametrize(
    ("unlabelled", "cause"),
    [
        (np.uint8(255 * FRESH), "another law"),
        (X + np.float32(GENERATOR.normal(0, 0.02, X.shape)), "lie nearer"),
        (X[:, ::-1], "in another place"),
    ],
)
def test_unlabelled_points_that_are_not_exchangeable_are_refused(unlabelled, cause):
    with pytest.raises(InputError, match=f"unlabelled points.*{cause}"):
        certify(own_network=(always_one, np.float32([[0, 1]])), unlabelled=unlabelled)


def test_rows_that_were_made_from_others_are_refused():
    with pytest.raises(InputError, match=r"not independent.*as they were"):
        certify(x=np.r_[X, X[:, ::-1]], y=np.r_[Y, Y])


def test_a_split_into_points_and_their_noisy_copies_is_refused():
    x = np.r_[X, X + np.float32(GENERATOR.normal(0, 0.02, X.shape))]
    split = pac_bayes.Split(np.arange(100), np.arange(100, 200))
    with pytest.raises(InputError, match="noisy copies"):
        certify(x=x, y=np.r_[Y, Y], settings={"prior": "learnt"}, split=split)


def test_near_test_points_give_no_hold_out_bound_and_others_one_for_their_own_law():
    near = certify(x_test=X + np.float32(GENERATOR.normal(0, 0.02, X.shape)), y_test=Y)
    other = certify(x_test=255 * FRESH, y_test=Y, settings={"design_bits": 50})
    for found in near.drawn, near.certificate:
        assert found.holdout_certificate is None
        assert any("no hold-out bound" in note for note in found.notes)
    for found in other.drawn, other.certificate:
        assert 0.5 <= found.holdout_certificate < found.certificate
        assert any("for their law" in note for note in found.notes)
        assert not any("tighter" in note for note in found.notes)


def test_the_constant_predictor_stands_beside_each_figure():
    y = np.arange(100) < 5
    own = {"own_network": (always_one, np.float32([[0, 1]])), "unlabelled": FRESH}
    result = certify(y=y, settings={"steps": 100})
    assert result.drawn.baseline == result.certificate.baseline == pytest.approx(0.05)
    assert "NO BETTER than always giving the commonest class" in repr(result)
    assert "0.0500" in result.summary().headline
    assert len(repr(result)) < 500
    summary = certify(y=y, **own).summary()
    assert summary.headline.startswith("THE TRAINING ERROR OF 0.95 IS NO BETTER THAN CHANCE")
    assert all("0.0500" in dict(lines)["baseline"] for lines in summary.sections.values())


def test_random_streams_are_the_same_with_64_bit_types():
    gaussian = pac_bayes.Gaussian(KERNEL, KERNEL + 1)

    def drawn():
        key = jax.random.key(3)
        return pac_bayes.split_points(key, 50, 0.5).prior, pac_bayes.sample_weights(key, gaussian)

    plain = drawn()
    with jax.enable_x64(True):
        jax.tree.map(np.testing.assert_array_equal, drawn(), plain)


@pytest.mark.parametrize("inputs", [np.float32, np.float64])
@pytest.mark.slow
def test_float64_weights_give_the_posterior_that_float32_ones_do(inputs, numpy_semantics):
    def model(p, x):
        return nn.relu(x * p["gain"] @ p["hidden"]) @ p["last"]

    shapes = {"gain": (1, 200), "hidden": (200, 4), "last": (4, 3)}
    params = {name: GENERATOR.normal(0, 0.3, shape) for name, shape in shapes.items()}
    y = np.arange(100) % 3
    narrow = certify(model, jax.tree.map(np.float32, params), y=y)
    with jax.enable_x64(True):
        wide = certify(model, params, inputs(X), y)
        errors = np.sum(wide.drawn_network.predict(inputs(X)) != y)
    assert wide.certificate.kl == pytest.approx(narrow.certificate.kl, rel=1e-2)
    assert wide.certificate.errors == pytest.approx(narrow.certificate.errors, abs=1)
    assert wide.drawn.errors == errors
