"""Runs a saved model on each of some .npy files, spread over several daemons.

    python serve_with_ray.py model.json --daemon /run/uopd/uopd.sock \\
        --daemon 10.0.0.2:/run/uopd/uopd.sock first.npy second.npy
"""

import argparse

import numpy as np

from uopd.cluster import Cluster

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a model with one input, as `step.save` wrote it")
parser.add_argument("files", nargs="+")
parser.add_argument("--daemon", action="append", required=True, metavar="[ADDRESS:]SOCKET")
parser.add_argument("--input", default="x", help="the input's name (default: x)")
options = parser.parse_intermixed_args()

# This joins the Ray cluster that `ray start` made, or else starts one on this machine.
cluster = Cluster(options.model, options.daemon)
results = cluster.map({options.input: np.load(file)} for file in options.files)
for file, result in zip(options.files, results, strict=True):
    print(file, result)
