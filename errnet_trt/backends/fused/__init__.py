"""A compiler from an FP16 or INT8 ONNX graph to Triton kernels. Its stages, in order:

prepare -> match (with folding) -> fusions -> candidates (with costs) -> launches (with kernels) -> binaries -> tune ->
schedule -> engine
"""
