localrules:
    retry,
    prune,


use rule all as retry with:
    """As `all`, but measure the failed cells again."""
    input:
        REPORT,
        INPUTS.work,
    log:
        "results/logs/retry.log",
    priority: turn("retry")


use rule all as prune with:
    """Delete the stored cells that no config names any more."""
    input:
        INPUTS.for_prune,
    log:
        "results/logs/prune.log",
    priority: turn("prune")
    params:
        command=command("prune", "--plan", PLAN),
    message:
        "Prune the cells that no config names"
