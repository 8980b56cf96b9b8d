#!/bin/sh
# status.sh slurm|pbs|lsf|sge JOB prints running, success or failed.
# A job that the scheduler has forgotten counts as a success, since Snakemake then checks its files.
# Any other answer, such as a busy scheduler's error, counts as running.

case $1 in
slurm)
    case $(squeue --noheader --states all --format %T --jobs "${2%%;*}" 2>&1) in
    COMPLETED | "" | *"Invalid job id"*) echo success ;;
    BOOT_FAIL | CANCELLED | DEADLINE | FAILED | NODE_FAIL | OUT_OF_MEMORY | PREEMPTED | TIMEOUT) echo failed ;;
    *) echo running ;;
    esac
    ;;
pbs)
    case $(qstat -f -x "$2" 2>&1 || qstat -f "$2" 2>&1) in
    *"job_state = F"*"Exit_status = 0"* | *"Unknown Job Id"* | *"Job has finished"*) echo success ;;
    *"job_state = F"*) echo failed ;;
    *) echo running ;;
    esac
    ;;
lsf)
    case $(bjobs -noheader -o stat "$2" 2>&1) in
    DONE* | *"is not found"*) echo success ;;
    EXIT* | ZOMBI*) echo failed ;;
    *) echo running ;;
    esac
    ;;
sge)
    case $(qstat -j "$2" 2>&1) in
    *"do not exist"*) echo success ;;
    *"error reason"*) echo failed ;;
    *) echo running ;;
    esac
    ;;
*)
    echo "status.sh: unknown scheduler '$1'" >&2
    exit 2
    ;;
esac
