"""Fitting the tiles of Hopper's product to a problem.

A partly filled last wave of tiles takes as long as a full one. So a model of the time chooses the tile, and
whether a second launch with smaller tiles should do what the full waves leave.
"""

from functools import lru_cache
from itertools import product, starmap
from typing import NamedTuple

from triton import cdiv

HEIGHTS = (64, 128)
WIDTHS = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 320)
# What a second piece costs on an H200, as further columns. At 320 only three stages fit.
_SECOND_PIECE = {192: 8, 320: 32}
# In cycles: what a second launch costs, and the least first one that hides the host's work for it.
_LAUNCH, _LEAST_FIRST = 8_000, 100_000


class Tile(NamedTuple):
    height: int
    width: int
    turned: bool = False  # the height counts B's rows, and the width A's


Part = tuple[slice, slice, Tile]  # some rows and columns of the result


def has_tile(height: int, width: int) -> bool:
    return height in HEIGHTS and width in WIDTHS


def _cycles(tile: Tile, batch: int, m: int, n: int, programs: int) -> float:
    """For each step along K. An SM does 2,048 multiply-adds a cycle, and takes in 64 bytes."""
    (height, width, turned), (down, across) = tile, (n, m) if tile.turned else (m, n)
    waves = cdiv(batch * cdiv(down, height) * cdiv(across, width), programs)
    missing = max(HEIGHTS[0] - down, 0) * height // HEIGHTS[0] + max(width - across, 0)
    multiplying = height * (width + _SECOND_PIECE.get(width, 16) * (width.bit_count() - 1)) / 2048
    loading = (height + width + 2 * missing) * 2 / 64
    # The two overlap, but not wholly.
    return waves * (multiplying**4 + loading**4) ** 0.25 * (1.02 if turned else 1)


def _best(*problem: int) -> tuple[float, Tile]:
    tiles = starmap(Tile, product(HEIGHTS, WIDTHS, (False, True)))
    return min(((_cycles(tile, *problem), tile) for tile in tiles), key=lambda each: each[0])


@lru_cache(maxsize=1024)
def best_cover(batch: int, m: int, n: int, k: int, programs: int) -> list[Part]:
    (least, tile), whole = _best(batch, m, n, programs), slice(None)
    cover = [(whole, whole, tile)]
    for by_rows, side in product((False, True), (128, 256)):
        (kept, length), other_side = (n, m) if by_rows else (m, n), 128 * 256 // side
        in_a_line = batch * cdiv(kept, other_side)
        cut = in_a_line * cdiv(length, side) // programs * programs // in_a_line * side
        if not 0 < cut < length:
            continue
        sizes = [(each, kept) if by_rows else (kept, each) for each in (cut, length - cut)]
        (first, first_tile), (rest, rest_tile) = (_best(batch, *each, programs) for each in sizes)
        if first * k >= _LEAST_FIRST and (total := first + rest + _LAUNCH / k) < 0.98 * least:
            least, parts = total, ((slice(cut), first_tile), (slice(cut, None), rest_tile))
            cover = [(part, whole, each) if by_rows else (whole, part, each) for part, each in parts]
    return cover
