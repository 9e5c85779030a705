"""Test error against the width of a ReLU network that is trained on noisy labels."""

from uc_jax import experiments, figures

config = experiments.SweepConfig(
    vary={"width": (1, 2, 4, 8, 12, 16, 32, 64, 256)},
    sizes=(256,),
    input_dims=(20,),
    outer_radius=3.0,
    label_noise=0.15,
    loss="squared",
    optimizer="adam",
    learning_rate=0.01,
    batch_size=0,
    stopping=("epochs",),
    max_epochs=3000,
    seeds=4,
)
results = experiments.run_sweep(config, "double-descent")
print(experiments.sweep_means(results, y=["train_error", "test_error"]).to_string())
figures.figures_of(results)["errors"].savefig("double_descent.png", dpi=150)
