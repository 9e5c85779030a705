"""The next-token loss and its certificate, on language models written in JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from uc_jax import InputError, bounds, losses, measures
from uc_jax.measures import sequences
from uc_jax.theory.betting import fixed_bets_bound

V, WIDTH = 50, 40
GENERATOR = np.random.default_rng(0)
TABLE = np.float32(2 * GENERATOR.normal(size=(V, V)))
UPPER = math.log2(V / 0.01)


def drawn(count, seed):
    """Documents of 6 to 40 tokens from the chain whose logits are `TABLE`."""
    generator = np.random.default_rng(seed)
    tokens = generator.integers(V, size=(count, WIDTH))
    for t in range(1, WIDTH):
        tokens[:, t] = (TABLE[tokens[:, t - 1]] + generator.gumbel(size=(count, V))).argmax(axis=1)
    return [row[: generator.integers(6, WIDTH + 1)].tolist() for row in tokens]


DOCUMENTS = drawn(120, 1)


def bigram(table, x):
    return table[x]


def oracle(documents, smoothing=0.01):
    p = (1 - smoothing) * special.softmax(np.float64(TABLE), axis=1) + smoothing / V
    return np.array([-np.log2(p[x[:-1], x[1:]]).mean() for x in documents])


def padded(documents, fill=-1):
    return np.array([x + [fill] * (WIDTH - len(x)) for x in documents])


def report(documents=DOCUMENTS, model=bigram, **options):
    return bounds.report(model, TABLE, x_test=documents, **{"loss": "next_token"} | options)


def test_the_loss_is_a_documents_mean_and_stays_within_its_limit():
    loss, tokens = losses.next_token(0.01, V), padded([*DOCUMENTS[:4], [3], []])
    found = loss.evaluate(TABLE[tokens], tokens)
    np.testing.assert_allclose(found, [*oracle(DOCUMENTS[:4]), UPPER, UPPER], rtol=1e-12)
    for logit in np.nan, 1e30, -np.inf:
        assert (
            0 <= loss(np.float32([[[logit] + [0] * (V - 1)] * 2]), np.array([[1, 1]]))[0] <= UPPER
        )
    assert losses.rebuild(losses.describe(loss)) == loss


def test_the_certificate_is_the_bound_on_each_documents_bits():
    found, expected = report([*DOCUMENTS, [7], []]), oracle(DOCUMENTS)
    np.testing.assert_allclose(found.test_losses, expected, rtol=1e-5)
    assert (found.n, found.loss.upper) == (120, UPPER)
    limit = fixed_bets_bound(expected, 0.05, UPPER)
    assert found["holdout_certificate"].value == pytest.approx(limit, rel=1e-5)
    assert "without 2 of under two" in found.facts["documents"]
    for words in (
        "bits per token",
        "not the corpus's mean",
        "never saw",
        "uniform model takes 5.644",
    ):
        assert words in found.headline()
    shares = sum(np.bincount(x[1:], minlength=V) / (len(x) - 1) for x in DOCUMENTS) / 120
    assert found.baseline == pytest.approx(special.entr(shares).sum() / math.log(2), rel=1e-3)


def test_padding_is_never_counted_in_any_form_or_bucket(monkeypatch):
    monkeypatch.setattr(sequences, "_COMPILATION", 0)
    monkeypatch.setattr(sequences, "_COMPILATION_ON_ACCELERATOR", 0)
    widths, expected = set(), oracle(DOCUMENTS)

    def of_dict(table, x):
        widths.add(x["attention_mask"].shape[1])
        return table[x["input_ids"]]

    given = {"input_ids": padded(DOCUMENTS, 9), "attention_mask": padded(DOCUMENTS) >= 0}
    np.testing.assert_allclose(report(given, of_dict).test_losses, expected, rtol=1e-5)
    assert {16, 24, 32, 40} <= widths
    fixed = report(padded(DOCUMENTS, -100), lambda table, x: table[x] + jnp.zeros((1, WIDTH, 1)))
    np.testing.assert_allclose(fixed.test_losses, expected, rtol=1e-5)
    cut = report(max_tokens=16, smoothing=0.2).test_losses
    np.testing.assert_allclose(cut, oracle([x[:16] for x in DOCUMENTS], 0.2), rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda table, x: 20 * jax.nn.one_hot(jnp.roll(x, -1, axis=1), V),
        lambda table, x: table[x] + table[x].mean(axis=1, keepdims=True) / 100,
        lambda table, x: table[x].at[:, 4].add(table[x[:, 5]]),
    ],
    ids=["shifted", "no mask", "at one position"],
)
def test_a_model_that_looks_ahead_is_refused(model):
    with pytest.raises(InputError, match="looks ahead"):
        report(model=model)


def test_a_model_that_sees_a_documents_length_is_refused():
    def masked(table, x):
        return table[x["input_ids"]] * jnp.float32(x["attention_mask"].sum(axis=1))[:, None, None]

    given = {"input_ids": padded(DOCUMENTS, 0), "attention_mask": padded(DOCUMENTS) >= 0}
    with pytest.raises(InputError, match="looks ahead"):
        report(given, masked)
    with pytest.raises(InputError, match="padded on the right"):
        report(model=lambda table, x: table[x] * x.shape[1] / WIDTH)


def test_twins_copies_and_groups_count_as_for_any_loss():
    expected = oracle(DOCUMENTS)
    training = [x[:30] for x in drawn(50, 2)] + [x for x in DOCUMENTS if len(x) <= 30][:10]
    twins = np.array([x in training for x in DOCUMENTS])
    found = report(x=training)
    limit = fixed_bets_bound(np.where(twins, UPPER, expected), 0.05, UPPER)
    assert found["holdout_certificate"].value == pytest.approx(limit, rel=1e-5)
    assert found["train_error"].value == pytest.approx(oracle(training).mean(), rel=1e-5)
    copied = report(DOCUMENTS[:40] * 3)
    limit = fixed_bets_bound(expected[:40], 0.05, UPPER)
    assert (copied.n, copied["holdout_certificate"].value) == (40, pytest.approx(limit, rel=1e-5))
    grouped = report([[1], *DOCUMENTS], groups_test=[99, *np.arange(120) // 4])
    limit = fixed_bets_bound(expected.reshape(30, 4).mean(axis=1), 0.05, UPPER)
    assert (grouped.n, grouped["holdout_certificate"].value) == (30, pytest.approx(limit, rel=1e-5))


def test_every_measure_gives_a_value_or_a_reason():
    found = report(x=drawn(120, 2), measures=[*measures.ALL, "vc_certificate"])
    valued = {row.name for row in found.rows if not math.isnan(row.value)}
    assert {"train_error", "parameter_norm"} <= valued
    assert all(
        row.note.startswith("does not apply") for row in found.rows if row.name not in valued
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": [[1, 2, V]]}, "own tokenizer"),
        ({"documents": [[1], [2]]}, "no document has two"),
        ({"documents": [[-1, 2, 3]]}, "pad on the right"),
        ({"documents": [[0.5, 2.0]]}, "whole numbers"),
        ({"documents": ["a text"]}, "brings a tokenizer"),
        ({"y_test": np.roll(padded(DOCUMENTS), -1, axis=1)}, "leave out its targets"),
        ({"model": lambda table, x: table[x[:, -1]]}, "tokens, vocabulary"),
        ({"model": lambda table, x: table[x[:, :-1]]}, "a row at each position"),
        ({"model": lambda table, x: jnp.log(table[x])}, "NaN"),
    ],
)
def test_unusable_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        report(**options)


def test_the_bets_suit_a_loss_whose_spread_is_small_beside_its_limit():
    bits = np.random.default_rng(0).normal(6.4, 1, 3000)
    slack = fixed_bets_bound(bits, 0.035, math.log2(50257 / 0.01)) - bits.mean()
    # The central limit theorem's slack is 1.81 standard errors.
    assert 1.81 < slack * math.sqrt(3000) / bits.std() < 4
