"""`flowengine serve`: the Open Inference Protocol over HTTP and gRPC. It needs the `serve` extra.

`service.py` is the core, which knows neither transport. The `http_` modules call it under trio, and
the `grpc_` modules under asyncio on a thread of their own. So the core's state has locks, and it
waits only in ways that suit both loops.
"""
