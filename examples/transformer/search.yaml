# The operators' own choices were made on Hopper. This searches their tunings on your GPU. From the repository's root:
#   snakemake --cores all --directory examples/transformer tune export --configfile examples/transformer/search.yaml
# Each space holds the kernel's default, and a 0 leaves that choice to the kernel. examples/search has the space of linear's plain design.

experiments:
  - kernel: cross_entropy
    dims: {M: 8192, N: [128256, 50257]}
    options: {ignored: [0.0, 0.25]}
    dtypes: &half [bfloat16]
    backward: true
    blocks: [512, 1024, 2048, 4096, 8192, 16384]
    tuning: {num_warps: [2, 4, 8, 16]}
    where: 512 * num_warps <= block   # the kernel uses no more warps than that

  - &softmax
    kernel: softmax
    table: cases/softmax.csv
    dtypes: *half
    blocks: [4096, 8192, 16384, 32768]
    tuning: {per_thread: [8, 16, 32], split: [1024, 2048, 4096, 8192]}
  - <<: *softmax
    backward: true

  - kernel: rms_norm
    table: cases/rms_norm.csv
    dtypes: *half
    tuning: {per_thread: [0, 8, 16, 32, 64], pin: [false, true]}
  - kernel: rms_norm
    table: cases/rms_norm_backward.csv
    dtypes: *half
    backward: true
    tuning: {per_thread: [0, 8, 16, 32], backward_warps: [8, 16, 32], num_stages: [1, 2, 3, 4]}

  - kernel: decode_attention
    table: cases/decode_attention.csv
    dtypes: *half
    tuning:
      block_n: [0, 32, 64, 128]
      num_warps: [0, 1, 2, 4, 8]
      num_stages: [0, 1, 2, 3, 4]
      per_processor: [0, 1, 2, 3, 4]
    where: block_n * num_warps * num_stages * per_processor > 0 or block_n + num_warps + num_stages + per_processor == 0

  - kernel: attention
    table: cases/attention.csv
    dtypes: *half
    tuning: {tma: [true, false], block_m: [64, 128], block_n: [32, 64, 128], num_warps: [4, 8], num_stages: [2, 3, 4]}
    where: not tma or (block_m == block_n == 64 and num_warps == 4 and num_stages == 2)   # Hopper's own kernel has no tuning

  - kernel: linear
    dims: {M: [64, 100, 256, 600, 1024, 2500, 4096]}
    table: cases/layers.csv
    dtypes: *half
    variants: [persistent]
    tuning:
      block_m: [0, 64, 128, 192]
      block_n: [0, 32, 48, 64, 80, 96, 128, 144, 160, 192, 224, 256, 288, 320]
      turned: [false, true]
      splits: [1, 2, 3, 4]
    where:
      - block_m * block_n > 0 or (block_m == block_n == 0 and not turned and splits == 1)
      - block_m * block_n <= 128 * 320 and (block_m > 64 or block_n <= 256) and (block_m <= 128 or block_n >= 64)
      - splits == 1 or (block_m <= 128 and block_n in (32, 64, 96, 128, 256))
