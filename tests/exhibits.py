"""Kernels that are wrong in a known way, and right ones that a careless check would accuse.

Each is the text of a kernel file: one of the families in gallery/kernels/, or a reference and a formula.
"""

import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path

from cells import kernel_file


@dataclass(frozen=True)
class Exhibit:
    source: str
    shape: tuple = (254, 16)
    dtype: str = "float32"
    tuning: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    reason: str = ""  # a pattern for the verdict's sentence
    gpu: bool = False  # the interpreter cannot show it

    def write(self, folder):
        return kernel_file(folder, self.source)


def family(name, more=""):
    return (
        Path(__file__).parent / "checking" / "gallery" / "kernels" / f"{name}.py"
    ).read_text() + textwrap.dedent(more)


def formula(reference, kernel, draw="x", result="x.dtype", more=""):
    """An elementwise kernel of one input, which `kernel` sees in float32."""
    return textwrap.dedent(f"""
        import torch
        import torch.nn.functional as F
        import triton
        import triton.language as tl

        def inputs(case):
            x = torch.randn(case.shape, device=case.device)
            return (({draw}).to(case.dtype),)

        def reference(x):
            return {reference}

        @triton.jit
        def _formula(out, source, n, BLOCK: tl.constexpr = 4096):
            index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(source + index, index < n).to(tl.float32)
            tl.store(out + index, {kernel}, index < n)

        def kernel(x):
            out = torch.empty_like(x, dtype={result})
            _formula[(triton.cdiv(x.numel(), 4096),)](out, x, x.numel())
            return out
        """) + textwrap.dedent(more)


def returning(expression):
    return family(
        "elementwise",
        f"""
        into = kernel

        def kernel(x, **tuning):
            out = torch.empty_like(x)
            into(out, x, **tuning)
            return {expression}
        """,
    )


def planted(fault, reason, **more):
    return Exhibit(family("elementwise"), tuning={"fault": fault}, reason=reason, **more)


def rows(operation, variant="", dtype="float32", shape=(4, 1000), **more):
    tuning = {"operation": operation, "variant": variant}
    return Exhibit(family("rows"), shape, dtype, tuning, {"operation": operation}, **more)


def product(variant, dtype="float32", **more):
    return Exhibit(family("product"), (32, 512), dtype, {"variant": variant}, **more)


OFF, STALE = r"^\d+ of \d+ elements of the output are off", "^on fresh inputs, "
NONFINITE, STRAY = "differ in being NaN or infinite", "^wrote outside (the output|a tensor of shape .*): "
IN_BOTH_FORMS = [
    planted("one_element", r"^1 of 4064 elements of the output are off; the worst is at \[62, 8\]: got"),
    planted("few_elements", "^5 of 4064 elements of the output are off", dtype="bfloat16"),
    planted("zeros", "^4064 of 4064 elements .* got -?0, expected", options={"scale": 1e-20}),
    planted("through_float16", OFF),
    planted("slight_bias", r"a bias: it is 1\.0000024 times the truth"),
    planted("one_nan", rf"^1 of 4064 .*{NONFINITE}; the worst is at \[0, 5\]"),
    planted("one_infinity", rf"^1 of 4064 .*{NONFINITE}.* got inf"),
    planted("accumulates", "^4064 of 4064 elements of the output were never written"),
    planted("writes_nothing", "^4064 of 4064 elements of the output were never written"),
    planted("misses_the_last", r"^1 of 4064 .* never written; the worst is at \[253, 15\]"),
    planted("reads_one_further", rf"^1 of 4064 .*{NONFINITE}; the worst is at \[253, 15\]"),
    planted("no_store_mask", STRAY + "128 bytes changed, up to 128 past its end"),
    planted("stores_one_early", STRAY + ".* up to 4 before its start"),
    planted("overwrites_input", "^changed input x, which IN_PLACE does not declare"),
    planted("writes_past_input", "^wrote outside input x: 4 bytes"),
    planted("remembers_address", STALE + ".* are off"),
    planted("remembers_shape", STALE + ".* are off"),
    planted("remembers_object", STALE + ".* are off"),
    planted("first_call_only", STALE + ".* never written"),
    planted("even_calls_idle", STALE + ".* never written"),
    planted("skips_known_values", STALE + ".* never written"),
]

ERF_GELU = "0.5 * x * (1 + tl.erf(x * 0.7071067811865476))"
TANH_GELU = "x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))"
# Adding and taking away 1.5 * 2**23 rounds to the nearest integer.
QUANTISE = "(x * 1000 / 0.7).round().int()", "(x * 1428.5714285714287 + 12582912.0).to(tl.int32) - 12582912"
THRESHOLD = "torch.where(x * 1.1 > 1, x, 0.5 * x)"

FAULTY = {
    **{f"{each.tuning['fault']}-out": each for each in IN_BOTH_FORMS},
    **{
        f"{each.tuning['fault']}-allocating": replace(each, source=returning("out")) for each in IN_BOTH_FORMS
    },
    "wrong_shape": Exhibit(returning("out.flatten()"), reason=r"has shape \(4064,\), expected \(254, 16\)"),
    "wrong_dtype": Exhibit(returning("out.double()"), reason="dtype torch.float64, expected torch.float32"),
    "extra_output": Exhibit(returning("out, out"), reason="returned 2 tensors where the reference returns 1"),
    "returns_nothing": Exhibit(returning("None"), reason="returned 0 tensors"),
    "tanh_gelu_for_erf": Exhibit(formula("F.gelu(x)", TANH_GELU), reason=OFF),
    "sigmoid_gelu_in_half": Exhibit(
        formula("F.gelu(x)", "x * tl.sigmoid(1.702 * x)"), dtype="float16", reason=OFF
    ),
    "swallows_nan": Exhibit(formula("x.relu()", "tl.maximum(x, 0)", "x.log()"), reason=NONFINITE),
    "saturates_for_infinity": Exhibit(
        formula("x * 50000", "tl.clamp(x * 50000, -65504, 65504)"),
        dtype="float16",
        reason=OFF + ".* got -?65504,",
    ),
    "infinity_of_the_wrong_sign": Exhibit(
        formula("x * 50000", "-x * 50000", "x.abs() + 2"), dtype="float16", reason=NONFINITE
    ),
    "loses_the_small_tail": Exhibit(
        formula("x.exp()", "tl.where(x < -20, 0, tl.exp(x))", "x * 10"), reason=OFF + ".* got 0,"
    ),
    "cancels_where_torch_does_not": Exhibit(formula("x.expm1()", "tl.exp(x) - 1", "x * 1e-4"), reason=OFF),
    "truncates_an_integer": Exhibit(
        formula(QUANTISE[0], "(x * 1428.5714285714287).to(tl.int32)", result="torch.int32"), reason=OFF
    ),
    "hides_behind_eagers_threshold": Exhibit(
        formula(THRESHOLD, "tl.where(x * 1.1 > 1, x, 0.55 * x)"), (128, 128), "bfloat16", reason=OFF
    ),
    "softmax_counts_padding": rows("softmax", "zero_padding", reason=OFF),
    "layer_norm_unbiased": rows("layer_norm", "unbiased", reason=OFF),
    "sum_drops_a_term": rows("sum", "drops_the_last", reason=OFF),
    "second_output_wrong": rows("max", "index_plus_one", reason="^4 of 4 elements of output 1 are off"),
    "product_in_half": product("half_operands", reason=OFF),
    "product_accumulates_in_half": product("half_accumulator", "float16", reason="lost precision, as from"),
    "split_k_without_zeroing": product("split_k_dirty", reason="never written"),
    "default_dot_is_tf32": product("default_dot", reason=OFF, gpu=True),
    "race_between_programs": product("split_k_racing", reason=OFF, gpu=True),
}

IN_PLACE = """
IN_PLACE = ("x",)

def kernel(x):
    _formula[(1,)](x, x, x.numel())
"""
AUTOTUNED = """
tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (1024, 2048)], key=["n"])(_formula)

def kernel(out, x):
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](out, x, x.numel())
"""

TERM_BY_TERM = formula(
    "x.sum(-1)",
    "x",
    more="""
    def kernel(x):
        return torch.tensor(x.cpu().numpy().cumsum(-1)[:, -1], device=x.device)
    """,
)

CORRECT = {
    "plain": Exhibit(family("elementwise")),
    "allocating": Exhibit(returning("out")),
    "tiny_values": Exhibit(family("elementwise"), options={"scale": 1e-20}),
    "in_place": Exhibit(formula("x.mul_(3)", "x * 3", more=IN_PLACE)),
    "autotuned": Exhibit(formula("x * 3", "x * 3", more=AUTOTUNED)),
    "gelu_erf": Exhibit(formula("F.gelu(x)", ERF_GELU, "x * 2"), (64, 512)),
    "gelu_erf_in_half": Exhibit(formula("F.gelu(x)", ERF_GELU, "x * 2"), (64, 512), "bfloat16"),
    "gelu_tanh": Exhibit(formula("F.gelu(x, approximate='tanh')", TANH_GELU, "x * 2"), (64, 512)),
    "fast_exp": Exhibit(formula("x.exp()", "tl.exp2(x * 1.4426950408889634)", "x * 10")),
    "nan_and_infinities": Exhibit(formula("x.log()", "tl.log(x)", "x.round() * 3")),
    "overflows_float16": Exhibit(formula("x * 50000", "x * 50000"), dtype="float16"),
    "better_than_eager": Exhibit(formula("(x + 100) - 100", "x"), dtype="float16"),
    "finite_where_eager_overflows": Exhibit(formula("x * 60000 / 60000", "x"), dtype="float16"),
    "threshold": Exhibit(formula(THRESHOLD, "tl.where(x * 1.1 > 1, x, 0.5 * x)"), (128, 128), "bfloat16"),
    "integers_rounded_another_way": Exhibit(formula(*QUANTISE, result="torch.int32"), (256, 256)),
    "booleans": Exhibit(formula("x > 0", "x > 0", result="torch.bool")),
    "fp8": Exhibit(
        formula("(x * 70).to(torch.float8_e4m3fn)", "x * 70", result="torch.float8_e4m3fn"), dtype="bfloat16"
    ),
    "online_softmax": rows("softmax"),
    "online_softmax_in_half": rows("softmax", dtype="float16"),
    "one_pass_layer_norm": rows("layer_norm"),
    "layer_norm_in_half": rows("layer_norm", dtype="bfloat16"),
    "sum_of_one_row": rows("sum", shape=(1, 5000)),
    "sum_by_atomics": rows("sum", "atomics", shape=(1, 5000)),
    "sum_term_by_term": Exhibit(TERM_BY_TERM, (64, 8192)),
    "values_and_indices": rows("max"),
    "product_backwards": product("backwards"),
    "product_of_halves": product("backwards", "float16"),
    "split_k": product("split_k"),
}
