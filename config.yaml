# The grid: each experiment is shapes x strides x dtypes x options x blocks. docs/config.md has every key.

device: auto       # auto | cuda | cpu (Triton's interpreter: correctness only)
timeout_s: 120     # for one cell
isolation: worker  # worker: one warm process | process: a new one for each cell
seed: 0

timing:
  timer: cupti     # cupti | cuda_graph | do_bench
  cache: cold      # cold: the L2 is flushed before each call | warm

# Host time per launch. The full protocol is {warmup: 1000, batches: 25, launches: 10000}.
launch: {warmup: 200, batches: 9, launches: 1000}

# Your own limits, applied without measuring again:
# tolerances: [{kernel: sigmoid, dtype: float16, element: 4}]

# Did a change help? After `snakemake --cores 1 save --config run=before`:
# compare: {baseline: before, threshold: 3%, fail_on_regression: true}

# Without a GPU only each kernel's small, ragged shapes run. The rest are skipped.
experiments:
  - kernel: sigmoid  # kernels/sigmoid.py
    shapes: [[4096, 880], [8192, 8192]]
    dtypes: &halves [float16, bfloat16]
    options: &both {distribution: [uniform, normal]}
    # A block is a number, a tile, or a mapping that sets further launch options with it.
    blocks: &streaming [1024, 2048]
  - kernel: sigmoid
    shapes: [[4096, 64, 160]]
    strides: [[20480, 1, 128], [47360, 1, 296], [10240, 160, 1]]
    dtypes: *halves
    options: *both
    blocks: *streaming
  - kernel: sigmoid
    shapes: [[37, 53]]
    dtypes: *halves
    options: *both
    blocks: &small [256, 1024]
  - kernel: sigmoid
    shapes: [[3, 17, 11]]
    strides: [[407, 1, 37]]
    dtypes: *halves
    blocks: *small
  - {kernel: sigmoid, shapes: &prime [[4099, 4099]], dtypes: [float16], blocks: *streaming}

  - kernel: silu_and_mul
    shapes: &layers {product: [[1, 32, 64, 128, 256, 512, 1024, 4096, 8192], [1024, 4096, 8192]]}
    dtypes: *halves
    blocks: &gated [512, {block: 1024, num_warps: 8}]
  - kernel: silu_and_mul
    shapes: &ragged [[3, 34], [2, 6840]]
    dtypes: *halves
    blocks: *small
  - {kernel: silu_and_mul, shapes: &odd_halves [[2053, 8198]], dtypes: [bfloat16], blocks: *gated}

  - kernel: scaled_silu_and_mul
    shapes: *layers
    dtypes: *halves
    blocks: &to_fp8 [512, {block: 1024, num_warps: 8}]
  - kernel: scaled_silu_and_mul
    shapes: *ragged
    dtypes: *halves
    blocks: *small
  - kernel: scaled_silu_and_mul  # scales that overflow fp8, with both signs
    shapes: [[7, 1024]]
    dtypes: *halves
    options: {scale_factor: [0.0001, -0.0001]}
    blocks: *to_fp8
  - {kernel: scaled_silu_and_mul, shapes: *odd_halves, dtypes: [bfloat16], blocks: *to_fp8}

  - kernel: add
    shapes: [[8192, 8192], [37, 53]]
    dtypes: &floats [float16, float32]
    options: {broadcast: [none, row, column]}
    blocks: [256, 1024]
  - {kernel: add, shapes: *prime, dtypes: [float16], options: {broadcast: [none, row]}, blocks: [1024]}

  - &products
    kernel: batch_matmul  # the shape is A's
    shapes: [[16, 4, 4], [64, 512, 64], [64, 16, 64, 64], [64, 16, 512, 64]]
    options: {distribution: [near_one, integers]}
    dtypes: [float16]
    blocks: &half_tiles  # ahead_kb: how far the products prefetch their inputs
      - {block: [128, 128], num_warps: 8, num_stages: 4, ahead_kb: 1024}
      - {block: [128, 64], num_stages: 1}
  - <<: *products  # the same, with these keys replaced
    dtypes: [float32]
    blocks: &single_tiles
      - {block: [128, 64], num_stages: 1, ahead_kb: 1024}
      - {block: [64, 64], num_stages: 1}
  - &narrow
    <<: *products
    shapes: [[64, 16, 128, 64]]
    options: {distribution: [near_one, integers], b_rows: 16}
  - {<<: *narrow, dtypes: [float32], blocks: *single_tiles}
  - &signed
    <<: *products
    shapes: [[64, 16, 512, 64], [2, 3, 19, 13]]
    options: {distribution: normal}
  - {<<: *signed, dtypes: [float32], blocks: *single_tiles}
  - kernel: batch_matmul  # against cuBLAS under TF32
    shapes: [[64, 16, 512, 64]]
    dtypes: [float32]
    options: {precision: tf32}
    blocks:
      - {block: [128, 64], num_stages: 3}
      - {block: [64, 64], num_stages: 3}
  - kernel: batch_matmul  # wide rows. Without `blocks`, the kernel fits its tile to the sizes.
    shapes: [[32, 1024, 128], [8, 1021, 1000], [2, 2048, 4096]]
    dtypes: [float16]
  - {kernel: batch_matmul, shapes: [[8, 1021, 1000]], dtypes: [float32]}

  - kernel: block_sparse_matmul
    shapes: [[64, 16, 512, 64], [2, 150, 24]]
    dtypes: *floats
    options: {block_size: 16, window: 4, summary: 1}
    blocks: [{block: [64, 64], num_stages: 2, ahead_kb: 1024}, {block: [64, 64], num_stages: 1, ahead_kb: 512}, none]
  - kernel: block_sparse_matmul  # when does splitting beat the dense product?
    name: crossover
    shapes: {product: [[16], [512, 1024, 2048, 4096], [64]]}
    dtypes: [float16]
    options: {pattern: scattered, density: [0.0625, 0.25, 0.5, 0.875]}
    blocks: [{block: [64, 128], num_stages: 2}, none]

  - kernel: where  # the input has twice as many rows
    shapes: [[128, 256], [127, 256], [127, 16], [129, 256], [77, 1024], [69, 512], [512, 512], [5, 7]]
    dtypes: [float32]
    blocks: [256, 1024]
  - {kernel: where, shapes: [[2053, 4099]], dtypes: [float32], blocks: [1024]}
