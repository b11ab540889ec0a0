"""The parts of `make gpu-kernels` that need no GPU compiler."""

import pytest

from benchmarks import gpu_compilers, gpu_kernels

NESTED_LOOPS = """
.LBB0_1:
\tv_fmac_f32_e32 v1, v2, v3
.LBB0_2:
\tglobal_load_dword v2, v[4:5], off
\t; a comment
\tv_fmac_f32_e32 v1, v2, v3
\tv_mad_u32_u24 v4, v4, v6, v7
\ts_cbranch_scc1 .LBB0_2
\ts_cbranch_scc0 .LBB0_3
\ts_branch .LBB0_1
.LBB0_3:
\tglobal_store_dword v[4:5], v1, off
\ts_cbranch_execnz .LBB0_3
"""


def test_the_inner_loop_is_the_innermost_that_multiplies():
    loop = gpu_compilers.inner_loop(NESTED_LOOPS, gpu_compilers._AMD)
    assert loop == gpu_compilers.Loop(multiply_adds=1, instructions=4, memory=1)


@pytest.mark.parametrize("name", gpu_kernels.FAMILIES)
def test_each_family_has_a_kernel(name):
    for gpu in gpu_kernels.GPUS.values():
        launch = gpu_kernels.family_launch(name, gpu.defaults)
        assert "kernel void measured" in gpu_kernels.source_of(launch)
