"""A times B transposed in half precision on Hopper, with one program on each SM.

A program takes tile after tile, and loads the next while it stores the last. Triton's tensors have powers of
two for sides, so a tile is one or two such pieces side by side.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from kernelgrid.parts import hopper
from kernelgrid.parts.dot import floor_power_of_2
from kernelgrid.parts.hopper import GROUP_ROWS
from kernelgrid.parts.hopper_tiles import Tile, best_cover
from kernelgrid.parts.target import processors

_WIDEST_STORE = gl.constexpr(128)  # a wider buffer would take the room of a stage
_MOST_STAGES = 8
_BAND = gl.constexpr(16)  # tiles go down this many rows before they go across, to share operands in the L2


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    down, across = gl.cdiv(sizes[1], HEIGHT), gl.cdiv(sizes[2], WIDTH)
    batch, tile = tile // (down * across), tile % (down * across)
    top, tile = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    band = gl.minimum(down - top, _BAND)
    return batch, (top + tile % band) * HEIGHT, tile // band * WIDTH


@gluon.jit
def _pulled_in(start: gl.tensor, size: gl.tensor, LENGTH: gl.constexpr) -> gl.tensor:
    """The copy engine takes far longer to make up a missing row than to load one. So a last piece moves back
    over its neighbour, whose results it repeats bit for bit. It must still begin at a multiple of 16
    bytes."""
    return gl.maximum(gl.minimum(start, gl.cdiv(size, 8) * 8 - LENGTH), 0)


@gluon.jit
def _load(
    sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, GROUPS: gl.constexpr, WIDTH: gl.constexpr
) -> None:
    a, pieces = sources
    a_tiles, b_tiles, full, free = ring
    tiles, m, n, steps = sizes
    DEPTH: gl.constexpr = a_tiles.shape[-1]
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        batch, row, column = _corner(tile, sizes, GROUPS * GROUP_ROWS, WIDTH)
        for step in range(steps):
            place = hopper.wait_until_free(free, turn)
            landed = full.index(place)
            mbarrier.expect(landed, (GROUPS * GROUP_ROWS + WIDTH) * DEPTH * 2)
            for piece in gl.static_range(len(pieces)):
                first = _pulled_in(column + piece * b_tiles[0].shape[2], n, b_tiles[piece].shape[2])
                corner = [batch, first, step * DEPTH]
                hopper.load_tile(pieces[piece], corner, landed, b_tiles[piece].index(place))
            for group in gl.static_range(GROUPS):
                corner = [batch, _pulled_in(row + group * GROUP_ROWS, m, GROUP_ROWS), step * DEPTH]
                hopper.load_tile(a, corner, landed, a_tiles.index(place * GROUPS + group))
            turn += 1


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([GROUP_ROWS, COLUMNS], 0, gl.float32, hopper.sums_layout(COLUMNS))


@gluon.jit
def _wait(sums: gl.tuple, RUNNING: gl.constexpr) -> gl.tuple:
    if len(sums) == 1:
        return (warpgroup_mma_wait(RUNNING, sums),)
    else:
        first, second = warpgroup_mma_wait(RUNNING, sums)
        return first, second


@gluon.jit
def _store(
    target: gl.tuple, corner: gl.tuple, sums: gl.tensor, GROUP: gl.constexpr, TURNED: gl.constexpr
) -> None:
    batch, row, column = corner
    if len(target) == 4:  # a pointer, for rows that the copy engine cannot address
        out, strides, m, n = target
        rows = row + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None]
        columns = column + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
        out += (
            batch.to(gl.int64) * strides[0]
            + rows.to(gl.int64) * strides[1]
            + columns.to(gl.int64) * strides[2]
        )
        gl.store(out, sums.to(out.dtype.element_ty), (rows < m) & (columns < n))
    elif sums.shape[1] > _WIDEST_STORE:
        left, right = sums.reshape([GROUP_ROWS, 2, _WIDEST_STORE]).permute((0, 2, 1)).split()
        _store(target, corner, left, GROUP, TURNED)
        _store(target, (batch, row, column + _WIDEST_STORE), right, GROUP, TURNED)
    elif TURNED:
        hopper.store_tile(target[0], (batch, column, row), target[1].index(GROUP), sums.permute((1, 0)))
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
    GROUP: gl.constexpr,
) -> None:
    a_tiles, b_tiles, full, free = ring
    tiles, m, n, steps = sizes
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        batch, row, column = _corner(tile, sizes, GROUPS * GROUP_ROWS, WIDTH)
        sums = [_zeros(each.shape[2]) for each in b_tiles]
        for step in range(steps):
            place = hopper.wait_until_full(full, turn)
            started: gl.tuple = ()
            a = hopper.as_matrix(a_tiles.index(place * GROUPS + GROUP))
            for piece in gl.static_range(len(sums)):
                b = hopper.as_matrix(b_tiles[piece].index(place)).permute((1, 0))
                started += (warpgroup_mma(a, b, sums[piece], is_async=True),)
            sums = _wait(started, len(sums))  # for the step before, so that the tensor cores never run dry
            hopper.release(free, turn - 1, step > 0)
            turn += 1
        sums = _wait(sums, 0)
        hopper.release(free, turn - 1)
        row = _pulled_in(row + GROUP * GROUP_ROWS, m, GROUP_ROWS)
        for piece in gl.static_range(len(sums)):
            first = _pulled_in(column + piece * b_tiles[0].shape[2], n, b_tiles[piece].shape[2])
            _store(targets[piece], (batch, row, first), sums[piece], GROUP, TURNED)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "m", "n", "steps"])
def _hopper_product(
    out: gl.tensor,
    out_strides: gl.tuple,
    out_main: tma.tensor_descriptor,
    out_rest: tma.tensor_descriptor,
    a: tma.tensor_descriptor,
    b_main: tma.tensor_descriptor,
    b_rest: tma.tensor_descriptor,
    tiles: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    GROUPS: gl.constexpr,
    WIDTH: gl.constexpr,
    TURNED: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    pieces, sizes = (b_main,) if b_rest is None else (b_main, b_rest), (tiles, m, n, steps)
    if out_main is None:
        targets = [(out, out_strides, m, n) for _ in pieces]
    else:
        outs = (out_main,) if b_rest is None else (out_main, out_rest)
        targets = [(each, hopper.buffers(each, GROUPS)) for each in outs]
    a_tiles, b_tiles = hopper.buffers(a, STAGES * GROUPS), [hopper.buffers(each, STAGES) for each in pieces]
    ring = (a_tiles, b_tiles, hopper.barriers(STAGES, 1), hopper.barriers(STAGES, GROUPS))
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, gl.constexpr(0))),
                (_load, ((a, pieces), ring, sizes, GROUPS, WIDTH)),
            ],
            [1],
            [hopper.LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, gl.constexpr(0))),
                (_multiply, (targets, ring, sizes, GROUPS, WIDTH, TURNED, gl.constexpr(1))),
                (_load, ((a, pieces), ring, sizes, GROUPS, WIDTH)),
            ],
            [4, 1],
            [hopper.GROUP_REGISTERS, hopper.LOADER_REGISTERS],
        )


def multiply(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, tile: Tile | None = None) -> None:
    """out[i] = a[i] @ b[i].T, for tensors that `hopper.suits`."""
    a, b, whole = hopper.aligned(a), hopper.aligned(b), slice(None)
    cover = [(whole, whole, tile)] if tile else best_cover(*out.shape, a.size(2), processors(a.device))
    for rows, columns, each in cover:
        _launch(out[:, rows, columns], a[:, rows], b[:, columns], each)


def _launch(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, tile: Tile) -> None:
    programs, rows, (height, width, turned) = processors(a.device), GROUP_ROWS.value, tile
    a, b = (b, a) if turned else (a, b)
    (batch, m, k), n = a.shape, b.shape[1]
    main = floor_power_of_2(width)
    rest, stored = width - main, min(main, _WIDEST_STORE.value)
    depth = 128 if height + width <= 160 and k > 64 else 64  # a small tile would wait at too many barriers
    room = hopper.SHARED_BYTES - height * (stored + rest) * a.itemsize
    stages = min(room // ((height + width) * depth * a.itemsize), _MOST_STAGES)
    tiles = batch * triton.cdiv(m, height) * triton.cdiv(n, width)

    def target(side: int) -> object:
        return hopper.descriptor(out, *((side, rows) if turned else (rows, side))) if side else None

    if hopper.is_aligned(out):
        targets: tuple[object, ...] = None, None, target(stored), target(rest)
    else:
        targets = out, (out.mT if turned else out).stride(), None, None
    _hopper_product[(min(tiles, programs),)](
        *(*targets, hopper.descriptor(a, rows, depth)),
        *(hopper.descriptor(b, each, depth) if each else None for each in (main, rest)),
        *(tiles, m, n, triton.cdiv(k, depth), height // rows, width, turned, stages),
        maxnreg=hopper.FIRST_REGISTERS,
    )
