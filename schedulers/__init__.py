"""When and where to compute: placement, segments, memory plans, requests and traces."""
