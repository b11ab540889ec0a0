"""Decides which device runs each workload, from the measured costs."""
