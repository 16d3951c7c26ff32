"""Read and write compressed-tensors. Each group of layers has one of these formats:

- `pack-quantized` packs integer codes along each row, and zero points down each column.
- `int-quantized`, which vLLM wants for 8-bit layers with int8 inputs, has a signed byte for each.
- `float-quantized` has an FP8 code for each. The library calls it `naive-quantized` if the inputs stay in float.
- `nvfp4-pack-quantized` and `mxfp4-pack-quantized` have two FP4 codes a byte.
"""

WORDS, BYTES, MIXED = "pack-quantized", "int-quantized", "mixed-precision"
FP8, NAIVE, MXFP8 = "float-quantized", "naive-quantized", "mxfp8-quantized"
NVFP4, MXFP4 = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
DENSE_SINCE = (0, 18)  # before this version, a word held a whole number of codes
