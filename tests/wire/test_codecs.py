"""Each codec keeps within its documented error, and alters nothing that is not a number of its own kind."""

import io
import math

import pytest
import torch

from experts.errors import FrameError
from experts.wire import codecs, frames
from experts.wire.codecs import BF16, BLOCK, EDGE, FP16, INT8


def restore(data, codec, like):
    stream, restored = io.BytesIO(data), torch.empty(like.shape, dtype=like.dtype)
    codecs.decode(stream.readinto, codec, restored)
    assert not stream.read()
    return restored


def through(tensor, codec):
    data = b"".join(codecs.encode(tensor, codec))
    assert len(data) == codecs.coded_bytes(codec, tensor.numel()) < tensor.nbytes
    return restore(data, codec, tensor)


def sample(count, dtype=torch.float32, scale=1.0):
    return (
        torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(count)) * scale
    ).to(dtype)


@pytest.mark.parametrize("count", [BLOCK, 1001, EDGE + 1, 800_001])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, s) for s in (1e-30, 1, 1e30)] + [(torch.float64, s) for s in (1e-200, 1e200)],
)
def test_errors_keep_within_their_bounds_at_any_magnitude(count, dtype, scale):
    x = sample(count, dtype, scale)
    size = x.abs()
    assert ((through(x, FP16) - x).abs() <= 1.001 * 2**-11 * size + 2**-39 * size.max()).all()
    assert ((through(x, BF16) - x).abs() <= 1.001 * 2**-8 * size).all()
    for block, restored in zip(x.split(BLOCK), through(x, INT8).split(BLOCK), strict=True):
        assert (restored - block).abs().max() <= 1.001 * block.abs().max() / 252


@pytest.mark.parametrize("codec", [FP16, BF16, INT8])
def test_infinities_nans_and_zeros_survive_and_spoil_no_neighbour(codec):
    x = sample(3 * BLOCK).view(3, -1).T
    x[0, 0], x[1, 0], x[2, 0], x[3, 0], x[100:200] = math.inf, -math.inf, math.nan, 0, 0
    restored = through(x, codec)
    torch.testing.assert_close(restored, x, atol=0.02, rtol=0, equal_nan=True)
    assert not restored[x == 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_shrinks_only_in_8_bits(dtype):
    x = sample(1000, dtype)
    torch.testing.assert_close(through(x, INT8), x, atol=0.03, rtol=0)
    assert codecs.encode(x, FP16) is None


@pytest.mark.parametrize("codec", [FP16, BF16, INT8])
def test_integers_masks_and_what_would_not_shrink_travel_as_they_are(codec):
    flags, lowest = sample(1000) > 0, torch.finfo(torch.float32).min
    masks = [torch.where(flags, *pair) for pair in [(0.0, -math.inf), (0.0, lowest), (0.0, -1e9), (1.0, 0.0)]]
    others = [flags, torch.arange(1000), sample(10), sample(1000).expand(50, -1), sample(1000).cfloat()]
    assert [codecs.encode(tensor, codec) for tensor in (*masks, *others)] == [None] * 9


@pytest.mark.parametrize(
    "description",
    [
        ["int64", [300], None, INT8],
        ["float32", [300], [1], FP16],
        ["float32", [3], None, 9],
        ["float32", [0], None, INT8],
    ],
)
def test_a_codec_that_does_not_fit_its_tensor_is_refused(description):
    with pytest.raises(FrameError, match="codec"):
        frames.check_description(description)


def test_a_wild_exponent_is_refused():
    with pytest.raises(FrameError, match="exponent"):
        restore(b"\7" * codecs.coded_bytes(FP16, 300), FP16, torch.empty(300))
