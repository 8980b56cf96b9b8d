# The bundled operators at a transformer's sizes. From the repository's root:
#   snakemake --cores 8 --directory examples/transformer all
# Without a GPU, the same command checks them on shrunken cases. search.yaml made dispatcher.py.

baselines: [eager, peers]   # cuBLAS, cuDNN and flash, which torch.compile would only call

experiments:
  - &rows
    kernel: cross_entropy
    dims: {M: 8192, N: [128256, 50257]}
    dtypes: [bfloat16]
    backward: true
  - kernel: softmax
    dims: {M: 16384, N: 4096}
    dtypes: [bfloat16]
    backward: true
  - kernel: rms_norm
    dims: {M: 16384, N: 4096}
    dtypes: [bfloat16]
    backward: true
  - kernel: decode_attention
    dims: {B: 16, H: 32, H_kv: 8, S: 4096, D: 128}
    dtypes: [bfloat16]

  # One step of Llama-3-8B, from the tables that make_tables.py wrote. The plain product is there to compare.
  - &step
    kernel: linear
    name: prefill   # one prompt of 1,024 tokens
    table: tables/prefill/linear.csv
    variants: [kernel, tiled]
    blocks:         # only `tiled` takes these
      - {block_m: 16, block_n: 64, block_k: 128, splits: 4, num_warps: 4, num_stages: 4}
      - {block_m: 128, block_n: 128, block_k: 64, splits: 1, num_warps: 8, num_stages: 4}
    where: variant == 'kernel' or (block_m == 16) == (M <= 16)
  - <<: *step
    name: decode    # the next token for each of 16 users
    table: tables/decode/linear.csv
  - kernel: attention
    name: prefill
    table: tables/prefill/attention.csv
