"""Under jit, vmap and grad, a public function either works or says in one line that it cannot."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import uc_jax
from uc_jax import InputError, bounds, data, networks, pac_bayes, surrogate

KEY, EYE = jax.random.key(0), np.eye(2, dtype=np.float32)
MLP, POINTS = networks.MLP(2), data.Dataset(np.diag(np.float32([1, 2])), np.int32([0, 1]))
# These take paths, configs, results and modules, and no array.
OF_NO_ARRAY = ("experiments", "figures", "runs")
ALSO_OF_NO_ARRAY = {
    *(data.load_data, data.load_unlabelled, networks.from_module, networks.inference_fn),
    *(uc_jax.study.to_latex, surrogate.choose_sampler, surrogate.gradient_descent),
}
PUBLIC = {
    f"{package}.{name}": function
    for package in uc_jax.__all__
    if package.islower() and package not in OF_NO_ARRAY
    for module in [getattr(uc_jax, package)]
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name)) and function not in ALSO_OF_NO_ARRAY
}
ON_HOST = {name: x for name, x in PUBLIC.items() if hasattr(x, "host_only")}
TRANSFORMS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda s: jax.vmap(f)(jnp.stack([s, s])),
    "grad": jax.grad,
}


def arguments(name, s):
    """A value for each required argument, by its name. Each number and key depends on `s`."""
    params = networks.mlp.from_layers([(s * EYE, s * EYE[0])] * 2)
    x = s * POINTS.x
    setting = surrogate.Setting(m=2, noise_dim=1, k1=2.0, k2_squared=9.0)
    known = {
        **dict.fromkeys(["params", "init_params"], params),
        "gaussian": pac_bayes.Gaussian(s * EYE, s * EYE),
        **dict.fromkeys(["x", "predictions"], x),
        **dict.fromkeys(["logits", "samples", "probabilities", "weights", "class_errors"], x[0]),
        **dict.fromkeys(["sample", "data"], data.Dataset(x, POINTS.y)),
        **dict.fromkeys(["phi", "function", "log_mgf"], jnp.square),
        "losses": x[0],
        "key": jax.random.fold_in(KEY, s.astype("int32")),
        **{"y": POINTS.y, "label": 1, "m": 2, "trials": 2, "input_dim": 2, "activation": "relu"},
        **{"model": MLP, "apply_fn": MLP.apply, "optimizer": optax.sgd(0.1), "setting": setting},
        **{"opt_state": optax.sgd(0.1).init(params), "tail": lambda z: jnp.exp(-s * z)},
    }
    known |= {
        "theory.cauchy_schwarz_gap": {"x": x[0], "y": x[1]},
        "theory.bias_variance": {
            "learner": lambda key, x, y, z: y.mean() + 0 * z,
            "sample_x": lambda key, n: jax.random.normal(key, (n,)),
            "sample_y": lambda key, x: s * x,
            **{"x": x[0], "n": 2},
        },
    }.get(name, {})
    if name.startswith("surrogate"):
        drawn, y = surrogate.sample(KEY, setting)
        known |= {"x": s * drawn, "y": y, "w": s * drawn[0]}
    required = inspect.signature(PUBLIC[name]).parameters.values()
    return {p.name: known.get(p.name, s) for p in required if p.default is p.empty}


def traced(name):
    def total(s):
        leaves = jax.tree.leaves(PUBLIC[name](**arguments(name, s)))
        return s + sum(z.astype(float).sum() for z in leaves if isinstance(z, jax.Array))

    return total


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - ON_HOST.keys()))
def test_a_function_that_is_not_of_the_host_is_traced(name):
    assert jax.eval_shape(traced(name), 0.5).shape == ()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - ON_HOST.keys()))
def test_it_also_vmaps_and_differentiates(name):
    assert jax.eval_shape(jax.vmap(jax.grad(traced(name))), np.float32([0.5, 0.5])).shape == (2,)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_function_of_the_host_names_itself_in_one_line(transform):
    methods = pac_bayes.Certified.predict, pac_bayes.Certified.verify, uc_jax.measures.Context
    for function in *ON_HOST.values(), *methods:
        line = rf"^{function.__qualname__} runs on the host, and cannot be traced: "
        with pytest.raises(InputError, match=line) as caught:
            transform(function)(0.5)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_hidden_tracer_is_refused_and_concrete_arguments_are_not(transform):
    def margin(scale):
        table = bounds.report(lambda w, x: scale * x @ w, EYE, *POINTS, measures=["margin_q00"])
        return table["margin_q00"].value

    with pytest.raises(InputError, match=r"report runs on the host.* use bounds\.margins"):
        transform(margin)(1.0)
    with pytest.raises(InputError, match="p cannot be traced"):
        transform(lambda p: uc_jax.theory.linear_rademacher(KEY, EYE, p=p).value)(1.5)
    assert np.all(transform(lambda s: s * margin(3.0))(1.0) == 3)
