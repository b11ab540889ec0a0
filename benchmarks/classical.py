"""How fast models exported from scikit-learn run beside ONNX Runtime, on one thread."""

import argparse
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, neural_network, preprocessing, svm
from sklearn.pipeline import make_pipeline

import flowengine as fe
from benchmarks import peers
from benchmarks.loops import beside_peer, run_once

SAMPLES, FEATURES, CLASSES = 3000, 30, 3
BATCHES = 1, 1000
MODELS = {
    "forest": ensemble.RandomForestClassifier(100, max_depth=12, random_state=0),
    "boosting": ensemble.HistGradientBoostingClassifier(random_state=0),
    "SVC": svm.SVC(probability=True, random_state=0),
    "logistic": linear_model.LogisticRegression(),
    "MLP": neural_network.MLPClassifier(max_iter=20, random_state=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classical", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on names")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    x, y = datasets.make_classification(
        SAMPLES + max(BATCHES), FEATURES, n_informative=15, n_classes=CLASSES, random_state=0
    )
    x = x.astype(np.float32)
    for name in filter(re.compile(options.pattern).search, MODELS):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            pipeline = make_pipeline(preprocessing.StandardScaler(), MODELS[name])
            pipeline.fit(x[:SAMPLES], y[:SAMPLES])
            # With ZipMap, both engines would mostly be timed at making dicts.
            model = to_onnx(pipeline, x[:1], options={"zipmap": False})
            (path := Path(folder, "model.onnx")).write_bytes(model.SerializeToString())
            with fe.Engine(["cpu"], threads=1) as engine:
                runs = engine.load(path).run, peers.onnx_runtime_at_any_shape(path, 1)
                for batch in BATCHES:
                    ours, theirs = (partial(run_once, {"X": x[-batch:]}, run) for run in runs)
                    beside_peer(f"{name}, batch {batch}", ours, theirs, 1, options.rounds)


if __name__ == "__main__":
    main()
