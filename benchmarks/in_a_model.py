"""The bundled kernels in five steps of Llama-3-8B's sizes, and the host's time for a call of each.

Each step runs with torch's operators, with torch.compile of a whole layer, and with the bundled kernels.
They take turns, called from Python and as CUDA graphs. It needs a GPU with 50 GB.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from running import ROOT

sys.path.append(str(ROOT / "kernels"))
import add
import add_rms_norm
import attention
import batch_matmul
import cross_entropy
import decode_attention
import gated_linear
import linear
import rms_norm
import sigmoid
import silu_and_mul
import softmax

WIDTH, HEADS, SHARED, D, INNER, WORDS, LAYERS, EPS = 4096, 32, 8, 128, 14336, 128256, 32, 1e-6
# The batch, the new tokens and the cached ones.
STEPS = {
    "decode, 1 x 4,096 cached": (1, 1, 4096),
    "decode, 16 x 2,048": (16, 1, 2048),
    "decode, 96 x 512": (96, 1, 512),
    "prefill, 600": (1, 600, 0),
    "prefill, 4,096": (1, 4096, 0),
}
MODES: dict[str, Any] = {
    "compile": {},
    "max_autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
}
Call = Callable[[], Any]


class Weights(NamedTuple):
    first_norm: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    second_norm: torch.Tensor
    gate_and_up: torch.Tensor
    down: torch.Tensor


def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


def layer_weights() -> Weights:
    shapes = ((HEADS + 2 * SHARED) * D, WIDTH), (WIDTH, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)
    qkv, out, gate_and_up, down = (normal(*each, std=each[1] ** -0.5) for each in shapes)
    return Weights(normal(WIDTH), qkv, out, normal(WIDTH), gate_and_up, down)


def heads_of(qkv: torch.Tensor, batch: int, cache: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    q, k, v = qkv.view(batch, -1, HEADS + 2 * SHARED, D).transpose(1, 2).split([HEADS, SHARED, SHARED], 1)
    return q, *(cache or (k, v))


def torch_layer(x: torch.Tensor, change: torch.Tensor, w: Weights, batch: int, cache: Any) -> Any:
    """A layer's last sum is left to the next, so that a compiler can fuse it with the norm."""
    x = x + change
    q, k, v = heads_of(F.linear(F.rms_norm(x, (WIDTH,), w.first_norm, EPS), w.qkv), batch, cache)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=not cache, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).reshape(x.shape), w.out)
    both = F.linear(F.rms_norm(x, (WIDTH,), w.second_norm, EPS), w.gate_and_up)
    return x, F.linear(F.silu(both[:, :INNER]) * both[:, INNER:], w.down)


def our_layer(x: torch.Tensor, change: torch.Tensor, w: Weights, batch: int, cache: Any, **how: bool) -> Any:
    x, normed = add_rms_norm.kernel(x, change, w.first_norm, EPS, **how)
    qkv = heads_of(linear.kernel(normed, w.qkv, **how), batch, cache)
    attended = (decode_attention if cache else attention).kernel(*qkv, **how)
    change = linear.kernel(attended.transpose(1, 2).reshape(x.shape), w.out, **how)
    x, normed = add_rms_norm.kernel(x, change, w.second_norm, EPS, **how)
    return x, linear.kernel(gated_linear.kernel(normed, w.gate_and_up, **how), w.down, **how)


def steps_of(weights: list[Weights], head: torch.Tensor, sizes: tuple[int, ...]) -> tuple[Any, int]:
    """A function from a layer and a matmul to a step, and the bytes of weights and caches that it reads."""
    batch, tokens, cached = sizes
    caches = [tuple(normal(batch, SHARED, cached, D) for _ in range(2 if cached else 0)) for _ in weights]
    first = normal(batch * tokens, WIDTH), normal(batch * tokens, WIDTH)

    def step(layer: Callable[..., Any], multiply: Callable[..., Any]) -> torch.Tensor:
        x, change = first
        for w, cache in zip(weights, caches, strict=True):
            x, change = layer(x, change, w, batch, cache)
        last = x[tokens - 1 :: tokens] + change[tokens - 1 :: tokens]
        return multiply(F.rms_norm(last, (WIDTH,), weights[0].first_norm, EPS), head)

    return step, head.nbytes + sum(each.nbytes for group in (*weights, *caches) for each in group)


def graphed(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def by_turns_us(calls: dict[str, Call], turns: int, each_turn: int) -> dict[str, float]:
    """In a new order each time, because the power that one draws sets the clock that the next one meets."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in random.Random(turn).sample(list(calls), len(calls)):
            calls[name]()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(each_turn):
                calls[name]()
            torch.cuda.synchronize()
            samples[name].append(1e6 * (time.perf_counter() - start) / each_turn)
    return {name: round(statistics.median(each), 1) for name, each in samples.items()}


def step_figures(names: list[str], modes: list[str], layers: int) -> Iterator[tuple[str, dict[str, Any]]]:
    weights, head = [layer_weights() for _ in range(layers)], normal(WORDS, WIDTH, std=WIDTH**-0.5)
    for name in names:
        torch.compiler.reset()
        step, nbytes = steps_of(weights, head, STEPS[name])
        calls: dict[str, Call] = {"torch": partial(step, torch_layer, F.linear)}
        for mode in modes:
            calls[mode] = partial(
                step, torch.compile(torch_layer, dynamic=False, options=MODES[mode]), F.linear
            )
        for way, dependent in (("independent", False), ("bundled", True)):
            calls[way] = partial(
                step, *(partial(each, dependent=dependent) for each in (our_layer, linear.kernel))
            )
        truth = calls["torch"]().float()
        errors = {way: float((call().float() - truth).norm() / truth.norm()) for way, call in calls.items()}
        each_turn = 1 if STEPS[name][1] > 1000 else 4
        called = by_turns_us(calls, 7, 1)
        in_graphs = by_turns_us({way: graphed(call) for way, call in calls.items()}, 9, each_turn)
        yield name, {"bytes": nbytes, "called_us": called, "graph_us": in_graphs, "logits_differ": errors}
        del step, calls
        torch.cuda.empty_cache()


def host_pairs() -> dict[str, tuple[Call, Call]]:
    """torch's call and ours, at sizes where the GPU keeps up."""
    a, out, batch, product = normal(256, 256), normal(256, 256), normal(2, 256, 256), normal(2, 256, 256)
    x, many, w, labels = normal(16, WIDTH), normal(96, WIDTH), normal(1024, WIDTH), torch.arange(16).cuda()
    one, prompt, cache = normal(1, HEADS, 1, D), normal(1, HEADS, 512, D), normal(1, SHARED, 512, D)
    half, scale, sdpa = normal(256, 128), w[0], partial(F.scaled_dot_product_attention, enable_gqa=True)
    return {
        "add": (lambda: torch.add(a, a, out=out), lambda: add.kernel(out, a, a)),
        "sigmoid": (lambda: torch.sigmoid(a, out=out), lambda: sigmoid.kernel(out, a)),
        "silu_and_mul": (lambda: silu_and_mul.reference(a), lambda: silu_and_mul.kernel(half, a)),
        "softmax": (lambda: a.softmax(-1), lambda: softmax.kernel(a)),
        "cross_entropy": (lambda: F.cross_entropy(x, labels), lambda: cross_entropy.kernel(x, labels)),
        "batch_matmul": (
            lambda: torch.matmul(batch, batch.mT, out=product),
            lambda: batch_matmul.kernel(product, batch, batch),
        ),
        "rms_norm": (lambda: F.rms_norm(x, (WIDTH,), scale, EPS), lambda: rms_norm.kernel(x, scale, EPS)),
        "linear, 16 rows": (lambda: F.linear(x, w), lambda: linear.kernel(x, w)),
        "linear, 96 rows": (lambda: F.linear(many, w), lambda: linear.kernel(many, w)),
        "decode_attention": (
            lambda: sdpa(one, cache, cache),
            lambda: decode_attention.kernel(one, cache, cache),
        ),
        "attention": (
            lambda: sdpa(prompt, cache, cache, is_causal=True),
            lambda: attention.kernel(prompt, cache, cache),
        ),
    }


def host_us(pair: tuple[Call, Call]) -> list[float]:
    """The least of ten batches of 100 calls, by turns."""
    least = [float("inf")] * len(pair)
    for _ in range(10):
        for index, call in enumerate(pair):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            least[index] = min(least[index], round(1e4 * (time.perf_counter() - start), 2))
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=range(len(STEPS)), help="by their index")
    parser.add_argument("--modes", nargs="*", default=list(MODES), choices=list(MODES))
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    figures: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "host_us": {}, "steps": {}}
    for name, pair in host_pairs().items():
        theirs, ours = figures["host_us"][name] = host_us(pair)
        print(f"{name}: the host takes {ours} us, and {theirs} for torch's", flush=True)
    names = [list(STEPS)[index] for index in arguments.steps]
    for name, found in step_figures(names, arguments.modes, arguments.layers):
        figures["steps"][name] = found
        print(name, json.dumps(found), flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
