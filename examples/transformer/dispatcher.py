"""What to launch for a kernel, by its sizes. Written by kernelgrid.

`route("linear", M=100, N=4096, K=4096)` gives a variant and its tuning, or (None, {}) for eager.
It goes by the time of a call from Python.
`pick("linear", M=100, N=4096, K=4096)` gives the tuning of one function, even where eager is faster.

A rule is a place in the kernel's list of tunings or routes, or a name, a test and branches.
Under "<=" the first bound that the size does not exceed is taken, and None stands for any larger size.
"""

MADE_FOR = {
    'GPU': 'NVIDIA H200',
    'Driver': '580.178.04',
    'torch': '2.11.0+cu130',
    'Triton': '3.6.0',
    'Python': '3.12.3',
    'Measured': '2026-12-31',
}

MEASURED = {
    'add_rms_norm': {
        'distribution': ['normal'],
        'eps': [1e-06],
        'dtype': ['bfloat16'],
        'backward': [False],
        'M': [16, 4096],
        'N': [4096],
    },
    'attention': {
        'dtype': ['bfloat16'],
        'backward': [False],
        'B': [1, 4, 16],
        'H': [32],
        'H_kv': [8],
        'S': [1024, 4096, 16384],
        'D': [128],
    },
    'cross_entropy': {
        'distribution': ['normal'],
        'ignored': [0.0, 0.25],
        'dtype': ['bfloat16'],
        'backward': [True],
        'M': [8192],
        'N': [50257, 128256],
    },
    'decode_attention': {
        'dtype': ['bfloat16'],
        'backward': [False],
        'B': [1, 16, 64],
        'H': [32],
        'H_kv': [8],
        'S': [2048, 4096, 8192, 65536],
        'D': [128],
    },
    'gated_linear': {'dtype': ['bfloat16'], 'backward': [False], 'M': [16, 600, 4096], 'N': [28672], 'K': [4096]},
    'linear': {
        'dtype': ['bfloat16'],
        'backward': [False],
        'M': [1, 8, 16, 64, 100, 256, 600, 1024, 2500, 4096],
        'N': [1024, 4096, 6144, 14336, 28672, 128256],
        'K': [4096, 14336],
    },
    'linear.tiled': {
        'dtype': ['bfloat16'],
        'backward': [False],
        'M': [1, 16, 1024],
        'N': [1024, 4096, 14336, 128256],
        'K': [4096, 14336],
    },
    'rms_norm': {
        'distribution': ['normal'],
        'eps': [1e-06],
        'dtype': ['bfloat16'],
        'backward': [False, True],
        'M': [16, 8192, 16384, 131072],
        'N': [128, 4096, 5120],
    },
    'softmax': {
        'distribution': ['normal'],
        'dtype': ['bfloat16'],
        'backward': [False, True],
        'M': [8, 4096, 16384],
        'N': [4096, 128256],
    },
}

FROM_AUTOTUNER = {
    'add_rms_norm': False,
    'attention': False,
    'cross_entropy': False,
    'decode_attention': False,
    'gated_linear': False,
    'linear': False,
    'linear.tiled': False,
    'rms_norm': False,
    'softmax': False,
}

TUNINGS = {
    'add_rms_norm': [{}],
    'attention': [{}],
    'cross_entropy': [{}],
    'decode_attention': [{}],
    'gated_linear': [{}],
    'linear': [{}],
    'linear.tiled': [
        {'block_k': 128, 'block_m': 16, 'block_n': 64, 'num_stages': 4, 'num_warps': 4, 'splits': 4},
        {'block_k': 64, 'block_m': 128, 'block_n': 128, 'num_stages': 4, 'num_warps': 8, 'splits': 1},
    ],
    'rms_norm': [{'pin': True}, {}],
    'softmax': [{}],
}

RULES = {
    'add_rms_norm': 0,
    'attention': 0,
    'cross_entropy': 0,
    'decode_attention': 0,
    'gated_linear': 0,
    'linear': 0,
    'linear.tiled': ('K', '<=', {7662: ('M', '<=', {128: 0, None: 1}), None: ('M', '<=', {16: 0, None: 1})}),
    'rms_norm': ('backward', '==', {False: 0, True: 1}),
    'softmax': 0,
}

ROUTES = {
    'add_rms_norm': [('kernel', {})],
    'attention': [('kernel', {})],
    'cross_entropy': [('kernel', {})],
    'decode_attention': [('kernel', {'block_n': 64, 'num_stages': 3, 'num_warps': 4, 'per_processor': 1}), (None, {})],
    'gated_linear': [('kernel', {})],
    'linear': [
        (None, {}),
        ('kernel', {}),
        ('kernel', {'design': 'pipelined'}),
        ('kernel', {'design': 'persistent'}),
    ],
    'rms_norm': [('kernel', {'pin': True}), ('kernel', {'per_thread': 32})],
    'softmax': [('kernel', {'split': 2048}), (None, {})],
}

ROUTE_RULES = {
    'add_rms_norm': 0,
    'attention': 0,
    'cross_entropy': 0,
    'decode_attention': ('B', '<=', {4: ('S', '<=', {8192: 0, None: 1}), None: 1}),
    'gated_linear': 0,
    'linear': ('K', '<=', {
        7662: ('N', '<=', {
            2048: ('M', '<=', {1023: 0, None: 1}),
            5016: ('M', '<=', {1: 1, 7: 2, 8: 3, 16: 2, 256: 1, None: 0}),
            9385: ('M', '<=', {15: 3, 100: 1, None: 0}),
            20274: 0,
            60641: ('M', '<=', {64: 1, 255: 0, 256: 1, None: 0}),
            None: 0,
        }),
        None: ('M', '<=', {64: 1, None: 0}),
    }),
    'rms_norm': ('backward', '==', {False: 0, True: 1}),
    'softmax': ('backward', '==', {False: 0, True: ('M', '<=', {181: 1, None: 0})}),
}


def pick(kernel, /, **sizes):
    """The keyword arguments for `kernel`. Give `dtype` and the options too, if its rule names them."""
    if kernel not in RULES:
        known = ", ".join(RULES) or "nothing, because no case with named sizes was timed on a GPU"
        raise KeyError(f"there is no tuning for {kernel}; this file serves {known}")
    rule = RULES[kernel]
    while not isinstance(rule, int):
        name, test, branches = rule
        if name not in sizes:
            raise TypeError(f"the tuning of {kernel} depends on {name}, which was not given")
        value = sizes[name]
        if test == "<=":
            value = next(bound for bound in branches if bound is None or value <= bound)
        elif name.endswith("dtype"):
            value = str(value).removeprefix("torch.")
        if value not in branches:
            raise ValueError(f"{kernel} has no tuning for {name}={value!r}")
        rule = branches[value]
    return dict(TUNINGS[kernel][rule])


def route(kernel, /, **sizes):
    """The name of the function to call and its keyword arguments, or (None, {}) for eager."""
    if kernel not in ROUTE_RULES:
        known = ", ".join(ROUTE_RULES) or "nothing, because no case was timed on a GPU"
        raise KeyError(f"there is no route for {kernel}; this file serves {known}")
    rule = ROUTE_RULES[kernel]
    while not isinstance(rule, int):
        name, test, branches = rule
        if name not in sizes:
            raise TypeError(f"the route of {kernel} depends on {name}, which was not given")
        value = sizes[name]
        if test == "<=":
            value = next(bound for bound in branches if bound is None or value <= bound)
        elif name.endswith("dtype"):
            value = str(value).removeprefix("torch.")
        if value not in branches:
            return None, {}
        rule = branches[value]
    variant, tuning = ROUTES[kernel][rule]
    return variant, dict(tuning)
