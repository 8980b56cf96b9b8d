# The bundled operators at a transformer's sizes. From the repository's root:
#   snakemake --cores all --directory examples/transformer all export
# Without a GPU, the same command checks them on shrunken cases. dispatcher.py is an H200's export.
# The tuning `none` leaves every choice to the kernel.

baselines: [eager, peers]   # cuBLAS, cuDNN and flash, which torch.compile only calls unless it may autotune

experiments:
  - &loss
    kernel: cross_entropy
    dims: {M: 8192, N: [128256, 50257]}
    dtypes: &half [bfloat16]
    backward: true
    blocks: [none, {block: 4096, num_warps: 8}]
    baselines: &all [eager, compile, max_autotune, peers]
  - <<: *loss
    name: padded
    options: {ignored: 0.25}

  - kernel: softmax
    table: cases/softmax.csv
    dtypes: *half
    backward: [false, true]
    blocks: [none, {split: 2048}]
    baselines: *all

  - kernel: rms_norm
    table: cases/rms_norm.csv
    dtypes: *half
    blocks: [none, {pin: true}]
    baselines: *all
  - kernel: rms_norm
    table: cases/rms_norm_backward.csv
    dtypes: *half
    backward: true
    blocks: [none, {per_thread: 32}]
    baselines: *all

  - kernel: add_rms_norm
    dims: {M: [16, 4096], N: 4096}
    dtypes: *half
    baselines: *all

  - kernel: gated_linear
    dims: {M: [16, 600, 4096], N: 28672, K: 4096}
    dtypes: *half
    baselines: [eager, compile]

  - kernel: decode_attention
    table: cases/decode_attention.csv
    dtypes: *half
    blocks: [none, {block_n: 64, num_warps: 4, num_stages: 3, per_processor: 1}]
    baselines: *all

  - kernel: attention
    table: cases/attention.csv
    dtypes: *half
    baselines: *all

  - &layers
    kernel: linear
    name: layers
    dims: {M: [1, 8, 16, 64, 100, 256, 600, 1024, 2500, 4096]}
    table: cases/layers.csv
    dtypes: *half
    baselines: [eager, max_autotune, peers]   # this builds some twenty products for each case
  - <<: *layers
    blocks: [{design: pipelined}, {design: persistent}]
    where: M <= 16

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
