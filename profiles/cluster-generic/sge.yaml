# Grid Engine. Goes after config.yaml, as a second --profile. Each site has its own name for `gpu`.
cluster-generic-submit-cmd: >-
  qsub -terse -V -cwd -S /bin/sh -N kernelgrid -l gpu={resources.gpu},h_rt=1:00:00 -j y -o .snakemake/log/
cluster-generic-status-cmd: sh profiles/cluster-generic/status.sh sge
cluster-generic-cancel-cmd: qdel
