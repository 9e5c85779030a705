"""Lays out a command's `--help`: its main flags first, and the others under headings.

Each flag's own help is beside its field, in the config that has it.
"""

from absl import flags

# The few flags that most runs of each command need.
MAIN = {
    "bounds": "model params init_params data test_data out",
    "certify": "data test_data loss model backbone out",
    "study": "data model measures seeds dry_run out",
    "reproduce": "out seeds cores",
    "surrogate": "learner label_noise decay noise trials out",
    "sweep": "sizes seeds data model measures out",
    "theory": "n delta trials out",
    "benchmark": "parts out",
}

_READING = {
    "Reading a table": "label_column header encoding classes categorical drop_columns keep_columns"
}
_WEIGHTS = "subtree mlp mlp_layout input_shape input_scale"
_DEVICES = {"Devices": "cores compile_cache"}
_RUNS = {"Devices": "cores compile_cache strategy lanes checkpoint_seconds"}
_HOSTS = {
    "Several jobs or hosts": "shard distributed coordinator num_processes process_id "
    "heartbeat_seconds"
}
_SURROGATE = {
    "The surrogate model": "signal_dim fixed_m fixed_noise_dim sample_sizes noise_dims margin_dims "
    "noise_ratios",
    "Its simulation": "trials repeats sampler epsilon",
}
_SWEEP = {
    "The grid of networks": "input_dims sizes stopping seeds vary x_axis",
    "The network and its training": "width depth optimizer learning_rate batch_size loss momentum "
    "weight_decay",
    "When training stops": "validation_fraction patience margin margin_tolerance target_loss "
    "max_epochs",
    "The data": "data test_data test_fraction test_size label_noise natural_repeats inner_radius "
    "outer_radius",
    **_READING,
}
_CHANCE = {"Confidence and random seed": "delta root_seed"}

# The other flags of each command, by heading. A main flag is not shown again.
GROUPS = {
    "bounds": {
        "What is certified": "loss loss_cap smoothing group_column text_column",
        "What is computed": "measures delta margin margin_quantile flatness root_seed",
        "Loading the network": f"{_WEIGHTS} statistics",
        "Images and texts": "image_size image_layout image_mean image_std image_channels "
        "max_tokens",
        "From logits, with no network": "logits test_logits",
        "Assumptions that you vouch for": "natural_repeats pretrained",
        **_READING,
        "Devices": "batch_size cores compile_cache",
    },
    "certify": {
        "What is certified": "loss_cap smoothing group_column text_column",
        "The network": "drawn_model trainable features hidden",
        "Images and text": "max_tokens image_size image_layout image_mean image_std image_channels",
        "The prior": "prior prior_fraction prior_steps prior_learning_rate scaling_points rotate",
        "Training the posterior": "steps batch_size learning_rate root_seed",
        "The certificate": "delta draws candidates attempt design_bits",
        "Assumptions that you vouch for": "natural_repeats pretrained",
        "Certifying a network that you trained": f"unlabelled params init_params {_WEIGHTS}",
        "Checking a stored certificate": "verify",
        "The data": "test_fraction",
        **_READING,
        "The built-in spheres": "input_dim m seed sizes seeds",
        **_DEVICES,
    },
    "study": {
        "The grid of networks": "widths depths learning_rates batch_sizes weight_decays dropouts "
        "optimizers sizes label_noises",
        "Training": "adaptive_factor cross_entropy max_epochs root_seed",
        "The data": "test_data test_fraction test_size input_dim",
        **_READING,
        "Networks that you trained": f"checkpoints hyperparameters {_WEIGHTS}",
        "Measures that you computed": "table gap",
        **_RUNS,
        **_HOSTS,
    },
    "reproduce": _SURROGATE | _SWEEP | _CHANCE | _RUNS | _HOSTS,
    "surrogate": {"The law": "k1 k2_squared test_points"}
    | _SURROGATE
    | _CHANCE
    | _DEVICES
    | _HOSTS,
    "sweep": _SWEEP | {"The bad sample": "bad_sample"} | _CHANCE | _RUNS | _HOSTS,
    "theory": {"The simulations": "sizes curve_trials root_seed", **_DEVICES},
    "benchmark": {"The timings": "rounds sizes seeds release fashion_mnist"},
}
UNLISTED = "Other flags"


def sections(command: str, values: flags.FlagValues) -> dict[str, list[str]]:
    """The names of the command's flags under each heading, in the order to show them."""
    main = MAIN[command].split()
    found = {"Main flags": main}
    for heading, names in GROUPS[command].items():
        found[heading] = [name for name in names.split() if name not in main]
    found[UNLISTED] = [name for name in values if not any(name in x for x in found.values())]
    return {heading: names for heading, names in found.items() if names}


def describe(command: str, values: flags.FlagValues) -> str:
    """Each flag with its default and its help, under its heading."""
    lines = []
    for heading, names in sections(command, values).items():
        lines.append(f"{heading}:")
        for flag in (values[name] for name in names if name in values):
            lines += [f"  {_with_default(flag)}", flags.text_wrap(flag.help, indent=" " * 6)]
        lines.append("")
    return "\n".join([*lines, "--flagfile=PATH reads flags from a file. The last value wins."])


def _with_default(flag: flags.Flag) -> str:
    if not flag.boolean:
        return flag.serialize() or f"--{flag.name}="
    default = f"on by default: --no{flag.name} turns it off" if flag.default else "off by default"
    return f"--{flag.name} ({default})"
