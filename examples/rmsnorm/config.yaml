# An RMSNorm with its own backward pass. From the repository's root:
#   snakemake --cores 1 --directory examples/rmsnorm all

experiments:
  - kernel: rmsnorm
    shapes: [[4096, 4096], [16384, 1024]]
    dtypes: [bfloat16]
    blocks: [1, 2]            # rows per program
    tuning: {num_warps: 8}
    backward: [false, true]   # the forward pass alone, and both passes

  - kernel: rmsnorm           # ragged, and small enough for the interpreter
    shapes: [[7, 96], [3, 3, 41]]
    dtypes: [float32]
    blocks: [2]
    backward: [false, true]
