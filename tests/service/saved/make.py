"""Saves a model with the release that is installed, and notes what that release then computes.

    DEV=UOPD python make.py COMMIT

It was run once with each release. The files that it wrote stand for users' own: never update them.
"""

import json
import sys
from pathlib import Path

import numpy as np
from tinygrad import Context, Tensor, Variable, nn

import uopd

X = [[1.0, 2.0], [-3.0, 0.5]]

Tensor.manual_seed(1)
weight = Tensor([[0.5, -1.0], [2.0, 0.25]]).realize()
optimizer = nn.optim.SGD([weight], 0.01, momentum=0.9)


def evaluate(x, rows):
    return (x @ weight)[:rows].square().sum()


@Context(TRAINING=1)
def train(x, rows):
    optimizer.zero_grad()
    loss = (x @ weight).dropout(0.25).square().sum().backward()
    return (loss + evaluate(x, rows)).realize(*optimizer.schedule_step())


examples = {"x": np.float32(X), "rows": Variable("rows", 1, 2).bind(1)}
model = uopd.freeze(train, **examples)
if hasattr(uopd, "bundle"):
    model = uopd.bundle(main=model, evaluate=uopd.freeze(evaluate, **examples))
    model.name({"weight": weight, "tied": weight, "row": weight[1]})
path = Path(__file__).with_name(f"{sys.argv[1]}.json")
model.save(path)
step = model["main"] if hasattr(uopd, "bundle") else model
losses = [float(step(x=X, rows=1 + turn % 2)) for turn in range(6)]
path.with_suffix(".expected").write_text(json.dumps({"x": X, "losses": losses}) + "\n")
