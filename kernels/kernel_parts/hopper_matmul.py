"""A times B transposed in half precision or TF32 on Hopper, with one program on each SM.

A program takes tile after tile, and loads the next while it stores the last. Triton's tensors have powers of
two for sides, so a tile is up to three such pieces side by side.
"""

import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from kernel_parts import hopper
from kernel_parts.dependent import launch_options, wait_for_inputs
from kernel_parts.gated import gated
from kernel_parts.hopper import GROUP_ROWS
from kernel_parts.hopper_tiles import Tile, best_cover, best_gated_tile
from kernel_parts.target import sm_count
from kernel_parts.tiled_matmul import add_splits
from kernelgrid.compat.triton_launch import load_as_tf32

_WIDEST_STORE = gl.constexpr(128)  # a wider buffer would take the room of a stage
_ENOUGH_STAGES, _MAX_STAGES = 5, 8
# Registers where three groups multiply: with the loader's, four share the 512.
_FIRST_OF_FOUR, _GROUP_OF_THREE, _LOADER_OF_THREE = 128, gl.constexpr(160), gl.constexpr(32)
_BAND = gl.constexpr(16)  # tiles go down this many rows before they go across, to share operands in the L2


@gluon.constexpr_function
def _registers(groups: int, held: str | None) -> list[int]:
    """The register limits of the warp groups that multiply, except the first, and of the loader."""
    if groups == 3:
        return [_GROUP_OF_THREE, _GROUP_OF_THREE, _LOADER_OF_THREE]
    # If the loader hands its registers on, the assembler lets no matmul run while a half of A is loaded.
    if held == "halves":
        return [hopper.FIRST_REGISTERS, hopper.FIRST_REGISTERS]
    return [hopper.GROUP_REGISTERS.value, hopper.LOADER_REGISTERS.value][-groups:]


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """A tile's matrix (split * batches + batch), first row, first column and range of steps along K."""
    _, batches, m, n, steps, splits = sizes
    down, across = gl.cdiv(m, HEIGHT), gl.cdiv(n, WIDTH)
    part, tile = tile // (down * across), tile % (down * across)
    top, tile = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    band, split = gl.minimum(down - top, _BAND), part // batches
    share = split * steps // splits, (split + 1) * steps // splits
    return part, (top + tile % band) * HEIGHT, tile // band * WIDTH, share


@gluon.jit
def _clamped_start(start: gl.tensor, size: gl.tensor, LENGTH: gl.constexpr) -> gl.tensor:
    """Moves the start of a last piece back, so that the piece ends with the tensor.

    The copy engine takes far longer to make up a missing row than to load one. The piece then overlaps its
    neighbour, whose results it repeats bit for bit. It must still begin at a multiple of 16 bytes.
    """
    return gl.maximum(gl.minimum(start, gl.cdiv(size, 8) * 8 - LENGTH), 0)


@gluon.jit
def _piece_start(column: gl.tensor, n: gl.tensor, WIDTH: gl.constexpr, PIECE: gl.constexpr) -> gl.tensor:
    # The pieces are the binary digits of the width, from the highest.
    return _clamped_start(column + WIDTH // (2 * PIECE) * (2 * PIECE), n, PIECE)


@gluon.constexpr_function
def _columns(buffers: gl.shared_memory_descriptor) -> int:
    """Of a piece's sums. In a gated matmul a piece holds two matrices: the gate's rows, then the others."""
    return buffers.shape[1] * buffers.shape[2]


@gluon.jit
def _load(
    sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, GROUPS: gl.constexpr, WIDTH: gl.constexpr
) -> None:
    a, pieces = sources
    a_tiles, b_tiles, full, free = ring
    tiles, batches, m, n = sizes[:4]
    DEPTH: gl.constexpr = a_tiles.shape[-1]
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        part, row, column, share = _corner(tile, sizes, GROUPS * GROUP_ROWS, WIDTH)
        batch = part % batches
        for step in range(share[0], share[1]):
            place = hopper.wait_until_free(free, turn)
            landed = full.index(place)
            mbarrier.expect(landed, (GROUPS * GROUP_ROWS + WIDTH) * DEPTH * a.dtype.primitive_bitwidth // 8)
            for piece in gl.static_range(len(pieces)):
                first = _piece_start(column, n, WIDTH, _columns(b_tiles[piece]))
                corner = [batch, first // b_tiles[piece].shape[1], step * DEPTH]
                hopper.load_tile(pieces[piece], corner, landed, b_tiles[piece].index(place))
            for group in gl.static_range(GROUPS):
                corner = [batch, _clamped_start(row + group * GROUP_ROWS, m, GROUP_ROWS), step * DEPTH]
                hopper.load_tile(a, corner, landed, a_tiles.index(place * GROUPS + group))
            turn += 1


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, OPERAND_BITS: gl.constexpr) -> gl.tensor:
    return gl.full([GROUP_ROWS, COLUMNS], 0, gl.float32, hopper.sums_layout(COLUMNS, OPERAND_BITS))


@gluon.jit
def _left_of(sums: gl.tensor, held: gl.tensor) -> gl.tensor:
    return gl.convert_layout(held, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@gluon.jit
def _wait(sums: gl.tuple, RUNNING: gl.constexpr) -> gl.tuple:
    if len(sums) == 1:
        return (warpgroup_mma_wait(RUNNING, sums),)
    elif len(sums) == 2:
        first, second = warpgroup_mma_wait(RUNNING, sums)
        return first, second
    else:
        first, second, third = warpgroup_mma_wait(RUNNING, sums)
        return first, second, third


@gluon.jit
def _add(sums: gl.tuple, a: gl.shared_memory_descriptor, pieces: gl.tuple, HELD: gl.constexpr) -> gl.tuple:
    """Starts one step's matmuls. Where it can, it waits only for earlier ones, to keep tensor cores busy."""
    if HELD is not None:
        held = a.load(gl.DotOperandLayout(0, sums[0].type.layout, 2))
        lefts = [_left_of(one, held) for one in sums]
    else:
        lefts = [a for one in sums]
    started: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        started += (warpgroup_mma(lefts[piece], pieces[piece].permute((1, 0)), sums[piece], is_async=True),)
    return _wait(started, 0 if HELD == "whole" else len(sums))


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    return sums.reshape([GROUP_ROWS, 2, sums.shape[1] // 2]).permute((0, 2, 1)).split()


@gluon.jit
def _store(
    target: gl.tuple,
    corner: gl.tuple,
    sums: gl.tensor,
    GROUP: gl.constexpr,
    TURNED: gl.constexpr,
    VECTOR: gl.constexpr,
) -> None:
    """Stores sums through the copy engine, or with VECTOR elements for each thread if that is not 0."""
    part, row, column = corner
    HALF: gl.constexpr = sums.shape[1] // 2
    if sums.shape[1] > (_WIDEST_STORE // 2 if VECTOR else _WIDEST_STORE):
        left, right = _halves(sums)
        _store(target, corner, left, GROUP, TURNED, VECTOR)
        _store(target, (part, row, column + HALF), right, GROUP, TURNED, VECTOR)
    else:
        if TURNED:
            corner, sums = (part, column, row), sums.permute((1, 0))
        if VECTOR:
            hopper.store_rows(target, corner, sums, VECTOR)
        else:
            hopper.store_tile(target[0], corner, target[1].index(GROUP), sums)


@gluon.jit
def _multiply(
    targets: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    GROUPS: gl.constexpr,
    WIDTH: gl.constexpr,
    TURNED: gl.constexpr,
    VECTOR: gl.constexpr,
    HELD: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    a_tiles, b_tiles, full, free = ring
    tiles, m, n = sizes[0], sizes[2], sizes[3]
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        part, row, column, share = _corner(tile, sizes, GROUPS * GROUP_ROWS, WIDTH)
        sums = [_zeros(_columns(each), each.dtype.primitive_bitwidth) for each in b_tiles]
        for step in range(share[0], share[1]):
            place = hopper.wait_until_full(full, turn)
            a = hopper.as_matrix(a_tiles.index(place * GROUPS + GROUP))
            pieces = [hopper.as_matrix(b.index(place)) for b in b_tiles]
            if HELD == "halves":
                HALF: gl.constexpr = a.shape[1] // 2
                sums = _add(sums, a.slice(0, HALF, 1), [b.slice(0, HALF, 1) for b in pieces], HELD)
                hopper.release(free, turn - 1, step > share[0])
                sums = _add(sums, a.slice(HALF, HALF, 1), [b.slice(HALF, HALF, 1) for b in pieces], HELD)
            elif HELD == "whole":
                sums = _add(sums, a, pieces, HELD)
                hopper.release(free, turn)
            else:
                sums = _add(sums, a, pieces, HELD)
                hopper.release(free, turn - 1, step > share[0])
            turn += 1
        if HELD != "whole":
            sums = _wait(sums, 0)
            hopper.release(free, turn - 1)
        row = _clamped_start(row + GROUP * GROUP_ROWS, m, GROUP_ROWS)
        for piece in gl.static_range(len(sums)):
            first = _piece_start(column, n, WIDTH, _columns(b_tiles[piece]))
            if b_tiles[piece].shape[1] == 2:
                gate, up = _halves(sums[piece])
                _store(targets[piece], (part, row, first // 2), gated(gate, up), GROUP, TURNED, VECTOR)
            else:
                _store(targets[piece], (part, row, first), sums[piece], GROUP, TURNED, VECTOR)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "batches", "m", "n", "steps", "splits", "out_batch", "out_row"])
def _hopper_matmul(
    out: gl.tensor,
    out_batch: gl.tensor,
    out_row: gl.tensor,
    out_0: tma.tensor_descriptor,
    out_1: tma.tensor_descriptor,
    out_2: tma.tensor_descriptor,
    a: tma.tensor_descriptor,
    b_0: tma.tensor_descriptor,
    b_1: tma.tensor_descriptor,
    b_2: tma.tensor_descriptor,
    tiles: gl.tensor,
    batches: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    splits: gl.tensor,
    GROUPS: gl.constexpr,
    WIDTH: gl.constexpr,
    TURNED: gl.constexpr,
    VECTOR: gl.constexpr,
    HELD: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    COUNT: gl.constexpr = 1 + (b_1 is not None) + (b_2 is not None)
    pieces, sizes = (b_0, b_1, b_2)[:COUNT], (tiles, batches, m, n, steps, splits)
    if VECTOR:
        across = m if TURNED else n // b_0.block_type.shape[0]
        targets = [(out, out_batch, out_row, n if TURNED else m, across) for _ in pieces]
    else:
        targets = [(each, hopper.buffers(each, GROUPS)) for each in (out_0, out_1, out_2)[:COUNT]]
    a_tiles, b_tiles = hopper.buffers(a, STAGES * GROUPS), [hopper.buffers(each, STAGES) for each in pieces]
    ring = (a_tiles, b_tiles, hopper.barriers(STAGES, 1), hopper.barriers(STAGES, GROUPS))
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, VECTOR, HELD, gl.constexpr(2))),
            (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, VECTOR, HELD, gl.constexpr(1))),
            (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, VECTOR, HELD, gl.constexpr(0))),
            (_load, ((a, pieces), ring, sizes, GROUPS, WIDTH)),
        ][3 - GROUPS :],
        [4, 4, 1][3 - GROUPS :],
        _registers(GROUPS, HELD),
    )


def multiply(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, tile: Tile | None = None, dependent: bool = False
) -> None:
    """out[i] = a[i] @ b[i].T, for tensors that `hopper.supports`. Only a contiguous `out` can be split."""
    a, b = hopper.aligned(a), hopper.aligned(b)
    rows_of_out = out if out.stride(2) == 1 else out.new_empty(out.shape)
    problem = *out.shape, a.size(2) * a.itemsize // 2, sm_count(a.device), rows_of_out.is_contiguous()
    for rows, columns, each in [(slice(None), slice(None), tile)] if tile else best_cover(*problem):
        _launch(rows_of_out[:, rows, columns], a[:, rows], b[:, columns], each, dependent)
    if rows_of_out is not out:
        out.copy_(rows_of_out)


def multiply_gated(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, dependent: bool) -> None:
    """out = silu(a @ b[:half].T) * (a @ b[half:].T), for matrices. `half` is a multiple of 16."""
    tile = best_gated_tile(len(a), len(b), a.size(1), sm_count(a.device))
    _launch(out[None], hopper.aligned(a[None]), hopper.aligned(b.unflatten(0, (2, -1))), tile, dependent)


def _held(tile: Tile) -> str | None:
    """How much of a step's A passes through registers, so that each piece need not read it again.

    Shared memory's bandwidth limits tiles of several pieces. Halves let one matmul run while the next is
    loaded, which wider tiles lack the registers for. At the widths named, holding gained nothing.
    """
    if tile.width.bit_count() == 1 or tile.height == 64:
        return None
    if tile.height == 192:
        return "whole"
    return None if tile.width in (48, 80, 96, 192) else "halves" if tile.width <= 160 else "whole"


def _launch(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, tile: Tile, dependent: bool) -> None:
    """If `b` has two matrices for the one of `a`, the result is gated."""
    rows, (height, width, turned, splits) = GROUP_ROWS.value, tile
    a, b = (b, a) if turned else (a, b)
    (batch, m, k), matrices = a.shape, len(b) // len(a)
    n = matrices * b.shape[1]
    pieces = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    stored, absent = (
        [min(each // matrices, _WIDEST_STORE.value) for each in pieces],
        [None] * (3 - len(pieces)),
    )
    # A small tile would wait at too many barriers.
    depth = (256 if height + width <= 160 and k * a.itemsize > 128 else 128) // a.itemsize
    splits = min(splits, triton.cdiv(k, depth))  # a program without a step would free a buffer too many
    parts = out.new_empty(splits * batch, *out.shape[1:], dtype=torch.float32) if splits > 1 else out

    def stages_beside(buffered: int) -> int:
        room = hopper.SHARED_BYTES - height * buffered * parts.itemsize
        return min(room // ((height + width) * depth * a.itemsize), _MAX_STAGES)

    # Threads need a smaller buffer than the copy engine, so they store where that frees a needed stage.
    staged = min(width, _WIDEST_STORE.value // 2)
    if height == 3 * rows and parts.itemsize == 4:  # the compiler leaves a fourth group's room between them
        staged = staged * 4 // 3
    stages, by_threads = stages_beside(sum(stored)), stages_beside(staged)
    if splits == 1 and hopper.is_aligned(out) and stages >= min(by_threads, _ENOUGH_STAGES):
        sides = [(each, rows) if turned else (rows, each) for each in stored]
        vector, targets = 0, [None, 0, 0, *(hopper.descriptor(out, *each) for each in sides), *absent]
    else:
        offsets = parts.data_ptr() // parts.itemsize, parts.size(2), *parts.stride()[:2]
        vector = math.gcd(16 // parts.itemsize, *offsets)
        stages, targets = by_threads, [parts, *parts.stride()[:2], None, None, None]
    tiles = splits * batch * triton.cdiv(m, height) * triton.cdiv(n, width)
    sources = [hopper.descriptor(a, rows, depth)]
    sources += [hopper.descriptor(b, each // matrices, depth, matrices) for each in pieces]
    arguments = (
        *(*targets, *sources, *absent, tiles, batch, m, n, triton.cdiv(k, depth), splits),
        *(height // rows, width, turned, vector, _held(tile) if a.itemsize == 2 else None, stages),
    )
    registers = _FIRST_OF_FOUR if height == 3 * rows else hopper.FIRST_REGISTERS
    grid, options = (min(tiles, sm_count(a.device)),), launch_options(dependent, a.device)
    if a.dtype == torch.float32:  # the tensor cores would cut the low bits off, which doubles the error
        load_as_tf32(_hopper_matmul.warmup(*arguments, grid=grid, maxnreg=registers, **options), len(sources))
    _hopper_matmul[grid](*arguments, maxnreg=registers, **options)
    if splits > 1:
        add_splits(out, parts, splits, dependent)
