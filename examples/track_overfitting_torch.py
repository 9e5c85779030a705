"""Tracks a PyTorch network that learns two classes, and then memorises its wrong labels."""

import numpy as np
import torch
from torch import nn

from uc_jax import bounds, figures

# A network this small is faster on one thread.
torch.set_num_threads(1)

# The class is the sign of the first input, and a fifth of all labels are flipped.
torch.manual_seed(0)
inputs = torch.randn(4500, 10)
labels = ((inputs[:, 0] > 0) ^ (torch.rand(4500) < 0.2)).long()
x, y, x_test, y_test = inputs[:500], labels[:500], inputs[500:], labels[500:]

model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)

measures = ["holdout_certificate", "train_error", "test_error", "covering_term", "spectral"]
# The tracker copies the module's weights now, as the initial ones.
tracker = bounds.Tracker(model, x, y, model, x_test, y_test, measures)
# The steps to log are fixed beforehand, so the certificates hold at all of them together.
logged = set(np.geomspace(1, 2000, 30).astype(int))
for step in range(1, 2001):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    if step in logged:
        tracker.log(model, step)  # a dict of floats, as wandb.log takes

curves = tracker.to_frame()[["train_error", "test_error", "holdout_certificate"]]
print(curves.iloc[::3].round(3))
print("The least certificate is at step", curves["holdout_certificate"].idxmin())
figures.figures_of(tracker)["errors_by_step"].savefig("errors_by_step.png", dpi=150)
