import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization, traverse_util

from uc_jax import InputError, networks, runs
from uc_jax.runs.weights import load_variables

GENERATOR = np.random.default_rng(0)
TREE = {
    "params": {"fc": {"kernel": np.eye(4, 3, dtype=jnp.bfloat16), "bias": np.float32([1, 2, 3])}}
}
FLAT = traverse_util.flatten_dict(TREE, sep=".")
WRITERS = {
    "checkpoint_7": lambda path: path.write_bytes(serialization.to_bytes(TREE)),
    "weights.npz": lambda path: np.savez(path, **FLAT),
    "weights.safetensors": lambda path: safetensors.numpy.save_file(FLAT, path),
}


def assert_is_the_tree(found):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, TREE)


def test_sharded_safetensors_by_their_folder_their_index_or_one_shard(tmp_path):
    files = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate(FLAT, 1)}
    for name, file in files.items():
        safetensors.numpy.save_file({name: FLAT[name]}, tmp_path / file)
    assert_is_the_tree(runs.load_weights(tmp_path))
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    for path in tmp_path, index, tmp_path / file:
        assert_is_the_tree(runs.load_weights(path))
    (tmp_path / file).unlink()
    with pytest.raises(InputError, match=f"the shard {file} is missing"):
        runs.load_weights(tmp_path)


def test_an_orbax_checkpoint_with_a_text(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "state", TREE | {"name": "first try", "step": 3})
    assert_is_the_tree({"params": runs.load_weights(tmp_path / "state", "params")})
    assert_is_the_tree(load_variables(tmp_path / "state"))


@pytest.mark.parametrize("name", WRITERS)
def test_each_file_format_whole_and_cut_short(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert_is_the_tree(runs.load_weights(path))
    assert set(runs.load_weights(path, "params/fc")) == {"kernel", "bias"}
    with pytest.raises(InputError, match="no 'state' where it has params"):
        runs.load_weights(path, "state")
    for size in -5, 0:
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(InputError, match="cut short"):
            runs.load_weights(path)


def test_an_orbax_checkpoint_from_two_devices_loads_on_the_host(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    placed = jax.device_put(TREE, jax.NamedSharding(mesh, jax.P()))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in 1, 2:
            manager.save(step, args=ocp.args.StandardSave(placed))
            manager.wait_until_finished()
            if step == 1:
                assert_is_the_tree(runs.load_weights(tmp_path))
    assert type(runs.load_weights(tmp_path / "2", "params/fc/bias")) is np.ndarray
    with pytest.raises(InputError, match="holds 1/default, 2/default"):
        runs.load_weights(tmp_path)
    (tmp_path / "2/default/manifest.ocdbt").write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        runs.load_weights(tmp_path / "2")


@pytest.mark.parametrize("name", ["model.pt", "model.msgpack", "model.npz"])
def test_a_pickle_is_never_run(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=name):
        runs.load_weights(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("names", "transposed"),
    [
        ([(f"{i}/weight", f"{i}/bias") for i in (0, 2, 4, 10)], True),
        ([(f"{n}/weight", f"{n}/bias") for n in ("fc1", "fc2", "fc3", "classifier")], True),
        ([(f"Dense_{i}/kernel", f"Dense_{i}/bias") for i in range(4)], False),
        ([(f"W{i}", f"b{i}") for i in range(4)], True),
        ([(f"{i}/0", f"{i}/1") for i in range(4)], False),
    ],
)
def test_a_plain_mlp_in_either_layout(names, transposed):
    x = expected = np.float32(GENERATOR.normal(size=(7, 3)))
    flat = {}
    for index, ((kernel, bias), width) in enumerate(zip(names, (5, 5, 5, 2), strict=True)):
        matrix, flat[bias] = GENERATOR.normal(size=(expected.shape[1], width)), np.arange(width) / 9
        flat[kernel] = matrix.T if transposed else matrix
        expected = (np.tanh(expected) if index else expected) @ matrix + flat[bias]
    params = traverse_util.unflatten_dict(flat, sep="/")
    apply_fn, description = networks.plain_mlp(params, "tanh")
    np.testing.assert_allclose(apply_fn(params, x), expected, atol=1e-4)
    assert ("(out, in)" if transposed else "(in, out)") in description


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w1": np.eye(3), "w2": np.eye(3)}, "fit both layouts"),
        ({"a": {"weight": np.eye(3, 5), "bias": np.ones(5)}}, "length of its layer"),
        ({"a": {"kernel": np.eye(3)}, "c": {"bias": np.ones(3)}}, "belongs to no kernel"),
        ({"a": {"weight": np.eye(3)}, "bn": {"weight": np.ones(3)}}, "bn/weight"),
    ],
)
def test_an_mlp_is_not_guessed(params, message):
    with pytest.raises(InputError, match=message):
        networks.plain_mlp(params, "relu")
