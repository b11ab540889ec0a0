"""What to compute: types, values, workloads, graphs and the op classes. Knows no device."""
