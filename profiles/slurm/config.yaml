# snakemake --profile profiles/slurm all
# Name the nodes' GPU model with `gpu:` in config.yaml.
executor: slurm
jobs: 10                 # submissions in the queue at once
local-cores: 2           # tables and figures are made on the submitting host
latency-wait: 60         # for a network file system to show a node's files
keep-going: true         # a lost submission does not stop the others

groups: {measure: gpu, ceilings: gpu, launch: gpu, probe: gpu, trace: gpu, counters: gpu}
group-components: {gpu: 100}   # cells in one submission

default-resources:
  mem_mb: 16000
  cpus_per_task: 2
  runtime: 2             # minutes for each cell; a submission asks for their sum
  # slurm_partition: gpu
  # slurm_account: my-project
  # gpu_model: h200      # Slurm's own name for the model, where a partition has several
