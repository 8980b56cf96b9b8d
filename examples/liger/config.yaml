# A kernel of the Liger-Kernel library, unchanged. From the repository's root:
#   pip install --no-deps liger-kernel==0.8.7
#   snakemake --cores 1 --directory examples/liger all

experiments:
  - kernel: liger_swiglu      # no `blocks`: Liger chooses its own
    shapes: [[4096, 4096], [2048, 11008]]
    dtypes: [bfloat16]
    backward: [false, true]

  - kernel: liger_swiglu      # small enough for the interpreter
    shapes: [[5, 200], [2, 3, 64]]
    dtypes: [bfloat16, float32]
    backward: [false, true]
