"""The columns of every stored table. docs/results.md explains them to users."""

import pyarrow as pa

TEXT, REAL, COUNT, FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()

STATUSES = ("ok", "wrong", "error", "timeout", "skipped")
FAILING = ("wrong", "error", "timeout")

IDENTITY = [
    ("kernel", TEXT),
    ("case", TEXT),  # unique within a kernel: shape, dtype, strides and options
    ("shape", TEXT),
    ("dtype", TEXT),
    ("dims_json", TEXT),  # the named sizes
    ("dtypes_json", TEXT),  # the dtypes that are given for single inputs
    ("variant", TEXT),  # the kernel file's function
    ("block", TEXT),  # empty for a kernel with no block axis
    ("tuning", TEXT),  # unique within a case: the block and the further axes
    ("tuning_json", TEXT),
    ("options_json", TEXT),
    ("strides", TEXT),
    ("backward", FLAG),
    ("cell", TEXT),  # the content hash; joins the tables of one run
]

PROVENANCE = [
    ("device", TEXT),
    ("gpu", TEXT),
    ("driver", TEXT),
    ("torch_version", TEXT),
    ("triton_version", TEXT),
    ("python_version", TEXT),
    ("measured_at", TEXT),  # ISO 8601, UTC
    ("format_version", COUNT),
]

ORIGIN = [("source_hash", TEXT), ("seed", COUNT), ("isolation", TEXT)]

WORKLOAD = [
    ("experiment", TEXT),
    ("name", TEXT),  # from a table of cases
    ("calls", REAL),  # of this case in one step of a model
    ("step", TEXT),  # what the table was crossed with: cases with one `step` make up one step of a model
]

USAGE = [("elapsed_s", REAL), ("worker_rss_bytes", COUNT), ("worker_gpu_bytes", COUNT)]

TIMES = [
    ("provider", TEXT),
    ("timer", TEXT),  # cupti | cuda_graph | do_bench | wall_clock | interpreter
    ("cache", TEXT),
    ("time_us", REAL),
    ("time_low_us", REAL),  # the median's 95% interval
    ("time_high_us", REAL),
    ("samples_us", pa.list_(pa.float32())),
    ("host_us", REAL),
    ("busy_us", REAL),  # `time_us` without the gaps between a call's kernels
    ("span_us", REAL),  # from the start of a call's first work to the end of its last
    ("sustained_us", REAL),  # this and the next two: calls back to back
    ("sustained_clock_mhz", COUNT),
    ("energy_uj", REAL),
    ("peak_bytes", COUNT),  # the most GPU memory that one call takes, beyond its inputs
    ("bytes", COUNT),
    ("flops", COUNT),
    ("flops_dtype", TEXT),  # the ceiling that the FLOPs are held against
    ("sm_clock_mhz", COUNT),
    ("flags", TEXT),  # space-separated; docs/timing.md lists them
    ("kernels_per_call", COUNT),  # copies and fills too
    ("main_kernel", TEXT),  # the one in which a call spends most of its time
    ("main_launches", COUNT),
    ("main_share", REAL),
    ("main_programs", COUNT),  # this and the next four: of its longest launch
    ("main_threads", COUNT),
    ("main_registers", COUNT),
    ("main_shared_bytes", COUNT),
    ("main_cluster", COUNT),  # programs that run together and can share their loads
    ("sms", COUNT),  # the GPU's multiprocessors, and what each holds
    ("sm_threads", COUNT),
    ("sm_registers", COUNT),
    ("sm_shared_bytes", COUNT),
]

BUILD = [
    ("registers", COUNT),
    ("spills", COUNT),
    ("shared_bytes", COUNT),
    ("compile_s", REAL),
    ("builds_json", TEXT),  # by Triton kernel: its resources, and counts of its instructions
]

ACCURACY = [
    ("element_error", REAL),
    ("norm_error", REAL),
    ("max_ulps", REAL),
    ("eager_max_ulps", REAL),
    ("rel_error", REAL),
    ("eager_rel_error", REAL),
    ("max_abs_error", REAL),
    ("bitwise_equal", FLAG),
]

BITS = [
    ("repeatable", FLAG),  # whether repeated launches gave identical bits
    ("launches", COUNT),  # how many were compared
    ("output_bits", TEXT),  # a fingerprint of the first results
]

# `elements_over` counts the errors above each of these many times the tolerance.
ERROR_STEPS = tuple(2.0**power for power in range(-1, 13))

CHECK = pa.struct(
    [
        ("stage", TEXT),  # a CallKind
        ("setting", TEXT),  # the autotuner's config, or how often relaunches differed
        ("call", TEXT),  # in a model: the module, or `module:function`
        ("output", TEXT),
        ("elements", COUNT),
        ("unwritten", COUNT),
        ("nonfinite_mismatches", COUNT),
        ("elements_over", pa.list_(COUNT)),
        ("worst_index", pa.list_(COUNT)),
        ("worst_got", REAL),
        ("worst_expected", REAL),
        *ACCURACY,
        ("bits", TEXT),  # a fingerprint of the output
        ("slope", REAL),  # the result is 1 + slope times the truth; 0 unless that is significant
        ("bias", REAL),  # the slope over its limit
        ("empty", TEXT),  # why this check says nothing
        # The rest are filled only where the test at full precision fails.
        ("working_element", REAL),  # this and the next: over their limits at the case's precision
        ("working_norm", REAL),
        ("wrong_elements", COUNT),
        ("fault", TEXT),  # logic | bias | precision
        ("pattern", TEXT),
        ("error_map", TEXT),
    ]
)

# One row per provider. The first is the kernel's, and alone fills the columns from `outcome` on.
CELL = pa.schema(
    [
        *IDENTITY,
        *TIMES,
        *PROVENANCE,
        *ORIGIN,
        ("outcome", TEXT),  # measured | wrong | refused | error | timeout | skipped
        ("reason", TEXT),
        ("notes", TEXT),
        ("lost_baselines", TEXT),  # comma-separated: asked for, and not timed
        ("disputed_baselines", TEXT),  # comma-separated: those that disagree with the reference
        ("checks", pa.list_(CHECK)),
        ("failed_call", TEXT),  # in a model: the call that the `outcome` is about
        *BITS,
        ("tolerance_json", TEXT),  # the kernel file's own
        ("code", TEXT),  # space-separated paths of the generated code
        *BUILD,
        *USAGE,
        ("spec_json", TEXT),
        ("earlier_json", TEXT),  # the cells that must run first for its failure to show
    ]
)

MEASUREMENTS = pa.schema(
    [*IDENTITY, *WORKLOAD, *TIMES, ("bandwidth_gbps", REAL), ("tflops", REAL), *PROVENANCE, *ORIGIN]
)

VALIDATION = pa.schema(
    [
        *IDENTITY,
        *WORKLOAD,
        ("case_json", TEXT),  # the CaseSpec, of which `case` is the label
        ("file_hash", TEXT),  # of the kernel file as it was planned, without what it loads as it runs
        ("tolerance_json", TEXT),  # the kernel file's own
        ("config_tolerances_json", TEXT),  # the config's entries for this kernel
        ("status", TEXT),
        ("reason", TEXT),
        ("precision", TEXT),  # full | working | reduced; of right cells
        ("fault", TEXT),  # logic | bias | precision | empty
        ("error_map", TEXT),  # JSON: the output, its shape, and the wrong share of each part of it
        ("calls_json", TEXT),  # of a model: each changed call's status and relative error, in their order
        *BITS,
        ("notes", TEXT),  # such as a baseline that could not be timed
        ("lost_baselines", TEXT),
        ("disputed_baselines", TEXT),
        *ACCURACY,
        ("broken_elements", COUNT),  # never written, or differing in being NaN or infinite
        *BUILD,
        *USAGE,
        ("log", TEXT),  # this and the next two: failing cells only
        ("code", TEXT),
        ("command", TEXT),
        ("commit", TEXT),  # this and the next two: of the study's git repository, as the run began
        ("committed_at", TEXT),
        ("dirty", FLAG),
        *PROVENANCE,
        *ORIGIN,
    ]
)

# The probes of `edges`, or the cells of `sanitize`. Here `status` can also be `refused`.
FINDINGS = pa.schema(
    [
        *IDENTITY,
        *((name, TEXT) for name in ("edge", "status", "reason", "notes", "log", "code", "command")),
        *PROVENANCE,
        *ORIGIN,
    ]
)

# `name` is `copy` or `memory_peak` (GB/s), or a matmul's dtype or `tf32` (TFLOP/s).
CEILINGS = pa.schema([("name", TEXT), ("value", REAL), ("unit", TEXT), *PROVENANCE])

# A search's rough times: a row for each tuning that it tried, in each case that `where` allows.
SEARCH = pa.schema(
    [
        ("case", TEXT),
        ("variant", TEXT),
        ("tuning_json", TEXT),
        ("time_us", REAL),
        ("reason", TEXT),  # why it has no time
        ("output_bits", TEXT),  # where it was checked
        ("finalist", FLAG),  # whether it becomes a cell
        ("unseen_json", TEXT),  # a case that the search never saw, at which the dispatcher is tested
        ("account_json", TEXT),  # in the first row: the counts and seconds of the whole search
        *PROVENANCE,
    ]
)

# A profiled cell's operators. Every amount is a mean per call of the provider.
OPERATORS = pa.schema(
    [
        *IDENTITY,
        ("provider", TEXT),  # kernel | eager
        ("kind", TEXT),  # total (the whole call) | operator (on the host) | device (a kernel, copy or fill)
        ("name", TEXT),
        ("input_shapes", TEXT),
        ("calls", REAL),
        ("self_cpu_us", REAL),
        ("cpu_us", REAL),
        ("device_us", REAL),
        ("allocated_bytes", REAL),
        *PROVENANCE,
        *ORIGIN,
    ]
)

HOTSPOT = pa.struct(
    [("function", TEXT), ("calls_per_launch", REAL), ("own_us", REAL), ("cumulative_us", REAL)]
)

LAUNCH = pa.schema(
    [
        ("arguments", TEXT),  # tensors | descriptors
        ("path", TEXT),
        ("status", TEXT),
        ("reason", TEXT),
        ("delivers_arguments", FLAG),
        ("host_us", REAL),
        ("samples_us", pa.list_(pa.float32())),
        ("launches_per_batch", COUNT),
        ("profile", pa.list_(HOTSPOT)),
        *PROVENANCE,
    ]
)
