"""When and where to compute: placement, segments, memory plans, executors and traces."""
