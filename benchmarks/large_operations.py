"""Large single operations. Each takes `n`, which is 1 at its usual size and 10 at ten times that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, rand, randn
from torch.nn import functional as F

Case = tuple[Callable[..., Any], *tuple[Tensor, ...]]


def _ids(bound: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(bound, shape, dtype=dtype)


def _distinct(*shape: int) -> Tensor:
    """Without ties, among which eager may pick any place."""
    return torch.randperm(torch.Size(shape).numel()).view(shape).float()


def _bags(mode: str, n: int) -> Case:
    table, offsets = nn.EmbeddingBag(100_000, 64, mode=mode), torch.arange(0, 100_000 * n, 50)
    return table, _ids(100_000, 100_000 * n), offsets


def _sampled(n: int, **options: Any) -> Case:
    def sample(image: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(image, grid, align_corners=False, **options)

    return sample, randn(n, 32, 128, 128), rand(n, 128, 128, 2) * 2 - 1


def _resized(image: Tensor, **options: Any) -> Case:
    return lambda x: F.interpolate(x, **options), image


def _written(place: Any, n: int) -> Case:
    def write(cache: Tensor, rows: Tensor) -> Tensor:
        cache[:, place] = rows
        return rows + 1

    cache = randn(32 * n, 1024, 256)
    return write, cache, torch.randn_like(cache[:, place])


def _scattered(reduction: str, n: int) -> Case:
    def scatter(total: Tensor, places: Tensor, values: Tensor) -> Tensor:
        return total.scatter_reduce(0, places, values, reduction)

    return scatter, randn(10_000), _ids(10_000, 500_000 * n), randn(500_000 * n)


SORTING: dict[str, Callable[[int], Case]] = {
    "sort_vocabulary": lambda n: (lambda x: x.sort(descending=True), _distinct(1, 50257 * n)),
    "sort_500k": lambda n: (lambda x: x.sort(stable=True), randn(500_000 * n)),
    "sort_rows": lambda n: (lambda x: x.sort(stable=True), randn(256 * n, 1024)),
    "sort_short_rows": lambda n: (lambda x: x.sort(stable=True), randn(4096 * n, 64)),
    "sort_columns": lambda n: (lambda x: x.sort(dim=0, stable=True), randn(1024, 256 * n)),
    "argsort_i64": lambda n: (lambda x: x.argsort(stable=True), _ids(10**6, 50_000 * n)),
    "topk_50_of_50k": lambda n: (lambda x: x.topk(50), _distinct(8, 50257 * n)),
    "topk_1000_of_200k": lambda n: (lambda x: x.topk(1000), _distinct(200_000 * n)),
    "topk_8_of_64": lambda n: (lambda x: x.topk(8), _distinct(4096 * n, 64)),
    "topk_2_of_256": lambda n: (lambda x: x.topk(2), _distinct(2048 * n, 256)),
    "topk_smallest": lambda n: (lambda x: x.topk(16, largest=False), _distinct(512 * n, 2048)),
    "median": lambda n: (torch.median, randn(256 * n, 256)),
    "median_rows": lambda n: (lambda x: x.median(-1), _distinct(256 * n, 1001)),
    "kthvalue": lambda n: (lambda x: x.kthvalue(100), _distinct(64, 4096 * n)),
    "quantile": lambda n: (lambda x: x.quantile(0.9), randn(100_000 * n)),
    "mode": lambda n: (lambda x: x.mode().values, _ids(50, 256 * n, 1024)),
    "isin": lambda n: (torch.isin, _ids(10**6, 50_000 * n), _ids(10**6, 10_000 * n)),
    "searchsorted": lambda n: (torch.searchsorted, randn(50_000 * n).sort().values, randn(100_000 * n)),
    "bucketize": lambda n: (torch.bucketize, randn(500_000 * n), torch.linspace(-2, 2, 32)),
}
SCANS: dict[str, Callable[[int], Case]] = {
    "cumsum_line": lambda n: (lambda x: x.cumsum(0), randn(1_000_000 * n)),
    "cumsum_rows": lambda n: (lambda x: x.cumsum(1), randn(64 * n, 16384)),
    "cumsum_columns": lambda n: (lambda x: x.cumsum(0), randn(1024 * n, 1024)),
    "cumsum_mask": lambda n: (lambda x: x.cumsum(1), rand(64 * n, 8192) < 0.5),
    "cumprod": lambda n: (lambda x: x.cumprod(1), 1 + randn(256 * n, 4096) / 100),
    "cummax": lambda n: (lambda x: x.cummax(1), randn(64, 16384 * n)),
    "cummin_columns": lambda n: (lambda x: x.cummin(0), randn(1024 * n, 512)),
    "logcumsumexp": lambda n: (lambda x: x.logcumsumexp(1), randn(64, 4096 * n)),
}
INDEXING: dict[str, Callable[[int], Case]] = {
    "embedding": lambda n: (nn.Embedding(50_000, 256), _ids(50_000, 4096 * n)),
    "embedding_bag_sum": lambda n: _bags("sum", n),
    "embedding_bag_mean": lambda n: _bags("mean", n),
    "embedding_bag_max": lambda n: _bags("max", n),
    "gather": lambda n: (lambda x, i: x.gather(1, i), randn(256 * n, 4096), _ids(4096, 256 * n, 2048)),
    "index_select_columns": lambda n: (lambda x, i: x[:, i], randn(256 * n, 4096), _ids(4096, 2048)),
    "index_add": lambda n: (
        lambda x, i, rows: x.index_add(0, i, rows),
        *(randn(5000, 64), _ids(5000, 20_000 * n), randn(20_000 * n, 64)),
    ),
    "scatter_add": lambda n: _scattered("sum", n),
    "scatter_max": lambda n: _scattered("amax", n),
    "segment_sum": lambda n: (
        lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths),
        *(randn(20_000 * n, 64), torch.full((1000 * n,), 20)),
    ),
    "one_hot": lambda n: (lambda x: F.one_hot(x, 1000), _ids(1000, 1024 * n)),
    "histc": lambda n: (lambda x: x.histc(100, -3, 3), randn(1_000_000 * n).mul(64).round() / 64 + 1e-3),
    "masked_fill": lambda n: (lambda x, m: x.masked_fill(m, 0), randn(1024 * n, 1024), rand(1024) < 0.5),
    "cache_write_slice": lambda n: _written(slice(100, 104), n),
    "cache_write_strided": lambda n: _written(slice(3, None, 64), n),
}
MOVEMENT: dict[str, Callable[[int], Case]] = {
    "transpose": lambda n: (lambda x: x.mT.contiguous(), randn(1024 * n, 1024)),
    "channels_last": lambda n: (lambda x: x.permute(0, 2, 3, 1).contiguous(), randn(n, 3, 600, 600)),
    "concatenate": lambda n: (lambda x, y: torch.cat([x, y], 1), randn(1024 * n, 500), randn(1024 * n, 524)),
    "stack_last": lambda n: (lambda x, y: torch.stack([x, y], -1), randn(500_000 * n), randn(500_000 * n)),
    "flip": lambda n: (lambda x: x.flip(1), randn(1024 * n, 1024)),
    "roll": lambda n: (lambda x: x.roll(5, 1), randn(1024 * n, 1024)),
    "repeat_interleave": lambda n: (lambda x: x.repeat_interleave(3, 1), randn(512 * n, 512)),
    "pad_reflect": lambda n: (lambda x: F.pad(x, [3] * 4, "reflect"), randn(n, 16, 256, 256)),
    "pixel_shuffle": lambda n: (nn.PixelShuffle(2), randn(n, 64, 128, 128)),
    "unfold": lambda n: (nn.Unfold(3, padding=1), randn(n, 32, 64, 64)),
    "fold": lambda n: (nn.Fold(64, 3, padding=1), randn(n, 288, 4096)),
    "tril": lambda n: (torch.tril, randn(n, 1024, 1024)),
}
REDUCTIONS: dict[str, Callable[[int], Case]] = {
    "sum_columns": lambda n: (lambda x: x.sum(0), randn(2048 * n, 1024)),
    "variance": lambda n: (torch.var, randn(2_000_000 * n)),
    "argmax": lambda n: (lambda x: x.argmax(1), randn(32 * n, 50257)),
    "any": lambda n: (lambda x: x.any(1), rand(1024 * n, 4096) < 1e-4),
    "logsumexp": lambda n: (lambda x: x.logsumexp(1), randn(32 * n, 50257)),
    "softmax_columns": lambda n: (lambda x: x.softmax(0), randn(1024, 1024 * n)),
    "cross_entropy": lambda n: (F.cross_entropy, randn(64 * n, 32000), _ids(32000, 64 * n)),
    "group_norm": lambda n: (nn.GroupNorm(32, 256), randn(n, 256, 64, 64)),
    "distances": lambda n: (lambda x, y: torch.cdist(x, y, p=1), randn(256 * n, 64), randn(256, 64)),
}
IMAGES: dict[str, Callable[[int], Case]] = {
    "max_pool": lambda n: (nn.MaxPool2d(3, 2, 1), randn(n, 64, 112, 112)),
    "max_pool_13x13": lambda n: (nn.MaxPool2d(13, 1, 6), randn(n, 128, 20, 20)),
    "average_pool": lambda n: (nn.AvgPool2d(2), randn(n, 64, 128, 128)),
    "adaptive_pool": lambda n: (nn.AdaptiveAvgPool2d(7), randn(n, 256, 60, 60)),
    "nearest_up": lambda n: _resized(randn(n, 64, 64, 64), scale_factor=2),
    "bilinear_up": lambda n: _resized(randn(n, 64, 64, 64), scale_factor=2, mode="bilinear"),
    "bicubic_up": lambda n: _resized(randn(n, 3, 256, 256), size=(500, 500), mode="bicubic"),
    "antialias_down": lambda n: _resized(
        randn(n, 3, 540, 960), size=(270, 480), mode="bilinear", antialias=True
    ),
    "grid_sample": _sampled,
    "grid_sample_nearest": lambda n: _sampled(n, mode="nearest", padding_mode="border"),
    "grid_sample_bicubic": lambda n: _sampled(n, mode="bicubic"),
}
PRODUCTS: dict[str, Callable[[int], Case]] = {
    "conv_transpose_3x3": lambda n: (nn.ConvTranspose2d(64, 64, 3, 2, 1, 1), randn(n, 64, 64, 64)),
    "conv_transpose_4x4": lambda n: (nn.ConvTranspose2d(128, 64, 4, 2, 1), randn(n, 128, 32, 32)),
    "conv_transpose_1d": lambda n: (nn.ConvTranspose1d(128, 64, 16, 8, 4), randn(1, 128, 1000 * n)),
    "depthwise_13x13": lambda n: (nn.Conv2d(128, 128, 13, padding=6, groups=128), randn(n, 128, 56, 56)),
    "depthwise_31x31": lambda n: (nn.Conv2d(64, 64, 31, padding=15, groups=64), randn(n, 64, 56, 56)),
    "depthwise_1d_128": lambda n: (nn.Conv1d(256, 256, 128, padding=64, groups=256), randn(n, 256, 1000)),
    "conv3d": lambda n: (nn.Conv3d(16, 32, 3, padding=1), randn(n, 16, 16, 32, 32)),
    "int8_product": lambda n: (
        torch._int_mm,
        *(_ids(100, 256 * n, 1024, dtype=torch.int8), _ids(100, 1024, 1024, dtype=torch.int8)),
    ),
    "small_products": lambda n: (torch.bmm, randn(20_000 * n, 4, 4), randn(20_000 * n, 4, 4)),
}
FOURIER: dict[str, Callable[[int], Case]] = {
    "rfft_512": lambda n: (torch.fft.rfft, randn(3000 * n, 512)),
    "rfft_400": lambda n: (torch.fft.rfft, randn(3000 * n, 400)),
    "irfft_1024": lambda n: (torch.fft.irfft, randn(1000 * n, 513, dtype=torch.complex64)),
    "fft_line": lambda n: (torch.fft.fft, randn(2**17 * n, dtype=torch.complex64)),
    "fft_prime": lambda n: (torch.fft.fft, randn(16 * n, 10007, dtype=torch.complex64)),
    "rfft2": lambda n: (torch.fft.rfft2, randn(16 * n, 256, 256)),
    "spectrogram": lambda n: (
        lambda x, window: torch.stft(x, 400, 160, window=window, return_complex=True).abs(),
        *(randn(480_000 * n), torch.hann_window(400)),
    ),
}
OPERATIONS = SORTING | SCANS | INDEXING | MOVEMENT | REDUCTIONS | IMAGES | PRODUCTS | FOURIER
