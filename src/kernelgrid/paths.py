"""Where things lie: the study's generated files, relative to the study, and the library's own."""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent
# The Snakefile, with the rules, scripts and bundled kernels: inside a wheel's package, or else the checkout.
WORKFLOW = LIBRARY / "workflow" if (LIBRARY / "workflow").is_dir() else LIBRARY.parents[1]

TEMPLATES = WORKFLOW / "report"

FIGURES = "report/figures/figures.json"
RESULTS = "results"
CELLS = f"{RESULTS}/cells"
TASKS = f"{RESULTS}/tasks"
SEARCHES = f"{RESULTS}/searches"
SEARCH_FILE = "search.json"  # beside a run's tables
SEARCH_ACCOUNTS = f"{RESULTS}/{SEARCH_FILE}"
PROFILES = f"{RESULTS}/profiles"
LOGS = f"{RESULTS}/logs"
CODE = f"{RESULTS}/code"
EDGES = f"{RESULTS}/edges"
EDGE_LOGS = f"{LOGS}/edges"
DAMAGED = f"{RESULTS}/damaged"
LOADED = f"{RESULTS}/loaded"
PLANS = f"{RESULTS}/.plans"
STAMPS = f"{RESULTS}/.stamps"
# The worker keeps a second link to each finished file here, and restores from it.
SPARES = f"{RESULTS}/.finished"
