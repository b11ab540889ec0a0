"""`flowengine serve`: the Open Inference Protocol over HTTP. It needs the `serve` extra."""
