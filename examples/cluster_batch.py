"""Runs a model over a table on a Ray cluster, with one engine in each actor.

The table is Parquet, with a column for each of the model's inputs. The result has the outputs in
their place, and all the other columns. Every node must be able to read MODEL: give a shared path,
or hf://owner/repo/path. Ray starts a local cluster, unless RAY_ADDRESS names one.
"""

import argparse
import math

import ray

import flowengine as fe


def predict(
    rows: ray.data.Dataset, model: str, actors: int, cores: float, batch_size: int
) -> ray.data.Dataset:
    """If an actor dies, Ray starts another, and gives it the batches that were lost."""
    return rows.map_batches(
        fe.BatchPredictor,
        fn_constructor_args=[model],
        fn_constructor_kwargs={"threads": math.ceil(cores)},
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=cores,
        batch_size=batch_size,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", help="a Parquet file, or a folder of them")
    parser.add_argument("result", help="a folder")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cores", type=float, default=0.5, help="each. Leave some for reading.")
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()

    rows = ray.data.read_parquet(options.table)
    results = predict(rows, options.model, options.actors, options.cores, options.batch_size)
    results.write_parquet(options.result)


if __name__ == "__main__":
    main()
