"""The Gluon kernels, which no interpreter runs."""

import pytest
import torch

from cells import bundled
from kernel_parts import hopper_matmul, streamed_matmul
from kernel_parts.hopper_tiles import WIDTHS, Tile, best_cover
from kernelgrid.contract import kernel_file
from kernelgrid.launch.replay import replayed

on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "tile",
    [
        Tile(height, width, turned)
        for height in WIDTHS
        for width in WIDTHS[height]
        for turned in (False, True)
    ],
    ids=str,
)
def test_each_tile_is_exact_on_integers_and_stays_inside(tile):
    for batch, m, n, k in [(1, 1, 8, 72), (3, 333, 1000, 200), (40, 130, 331, 77)]:
        a, b = (torch.randint(-3, 4, (batch, rows, k), device="cuda").half() for rows in (m, n))
        memory = torch.full((batch, m + 1, n + 8), torch.inf, device="cuda").half()
        hopper_matmul.multiply(out := memory[:, :m, :n], a, b, tile)
        assert torch.equal(out.float(), a.float() @ b.float().mT)
        assert memory.isinf().sum() == memory.numel() - out.numel()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "tile", [Tile(64, 48, True, 7), Tile(128, 160, False, 2), Tile(64, 64, False, 40)], ids=str
)
def test_shared_sums_are_exact_on_integers(tile):
    for batch, m, n, k in [(1, 51, 1216, 2077), (3, 130, 331, 1000)]:
        a, b = (torch.randint(-1, 2, (batch, rows, k), device="cuda").half() for rows in (m, n))
        hopper_matmul.multiply(out := a.new_full((batch, m, n), torch.inf), a, b, tile)
        assert torch.equal(out.float(), a.float() @ b.float().mT)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("n", [332, 330, 331])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_result_that_the_copy_engine_cannot_address(n, transposed):
    a, b = (torch.randint(-1, 2, (3, rows, 200), device="cuda").half() for rows in (130, n))
    out = a.new_full((3, n, 130), torch.inf).mT if transposed else a.new_full((3, 130, n), torch.inf)
    hopper_matmul.multiply(out, a, b)
    assert torch.equal(out.float(), a.float() @ b.float().mT)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("n", [5, 4099, 8197, 9001])  # one for each tuning
@pytest.mark.parametrize(("m", "k"), [(3, 77), (16, 2064)])
def test_few_rows_are_exact_on_integers_and_stay_inside(m, n, k):
    x, w = (torch.randint(-1, 2, (rows, k), device="cuda").half() for rows in (m, n))
    memory = x.new_full((m + 2, n), torch.inf)
    streamed_matmul.few_rows(out := memory[1:-1], x, w, dependent=False)
    assert torch.equal(out.float(), x.float() @ w.float().T)
    assert memory[0].isinf().all() and memory[-1].isinf().all()


def test_few_tiles_share_a_long_sum_if_the_result_is_contiguous():
    assert best_cover(1, 51, 1216, 10176, 132)[0][2].splits > 1
    assert best_cover(1, 51, 1216, 10176, 132, may_split=False)[0][2].splits == 1


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 8), (5, 6, 2, 1300, 128), (37, 12, 3, 129, 96), (3, 8, 8, 20000, 64)]
)
def test_attention_visits_every_tile_once_whatever_the_layout(sizes):
    batch, heads, kv_heads, length, width = sizes
    module = kernel_file.load(str(bundled("attention"))).module
    q, k, v = (
        torch.randn(batch, length, each, width, device="cuda").half().transpose(1, 2)
        for each in (heads, kv_heads, kv_heads)
    )
    torch.testing.assert_close(module.kernel(q, k, v), module.baseline(q, k, v), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    ("m", "n", "tile"),
    [(4096, 4096, Tile(128, 256)), (600, 4096, Tile(128, 160)), (16, 4096, Tile(64, 16, turned=True))],
)
def test_the_tile_fills_the_waves_of_132_processors(m, n, tile):
    assert [each for _, _, each in best_cover(1, m, n, 4096, 132)] == [tile]


def test_rows_that_straddle_sectors_get_a_tile_that_loads_less():
    aligned, straddling = (best_cover(6, 1000, 1000, k, 132)[0][2] for k in (2720, 2712))
    assert 1 / straddling.height + 1 / straddling.width < 1 / aligned.height + 1 / aligned.width


TWO_LAUNCHES = [(1, 1024, 11008, 4096), (1, 14503, 1000, 4096), (2, 300, 28661, 4100)]


@pytest.mark.parametrize(("batch", "m", "n", "k"), TWO_LAUNCHES)
def test_two_launches_cover_each_result_once(batch, m, n, k):
    covered, cover = torch.zeros(m, n, dtype=torch.int8), best_cover(batch, m, n, k, 132)
    for rows, columns, _ in cover:
        covered[rows, columns] += 1
    assert len(cover) == 2 and (covered == 1).all()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("batch", "m", "n", "k"), TWO_LAUNCHES)
def test_two_launches_are_exact_on_integers(batch, m, n, k):
    a, b = (torch.randint(-1, 2, (batch, rows, k), device="cuda").half() for rows in (m, n))
    hopper_matmul.multiply(out := a.new_full((batch, m, n), torch.inf), a, b)
    assert torch.equal(out.float(), a.float() @ b.float().mT)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "sizes",
    [(3, 333, 1000, 200), (1, 512, 512, 4096), (40, 130, 331, 77), (2, 2048, 2048, 512), (4, 904, 904, 472)],
)
def test_tf32_is_rounded_and_not_cut_off(sizes):
    batch, m, n, k = sizes
    multiply = replayed(hopper_matmul.multiply)
    for _ in range(3):
        a, b = (torch.rand(batch, rows, k, device="cuda") for rows in (m, n))
        multiply(out := a.new_empty(batch, m, n), a, b)
        errors = out / (a.double() @ b.double().mT) - 1
        assert errors.abs().max() < 5e-4 and errors.mean().abs() < 1e-4  # cut off, it would be -7e-4
