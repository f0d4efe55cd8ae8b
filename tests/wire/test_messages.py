"""Nested arguments and outputs, and their schemas."""

import sys
from collections import namedtuple

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.errors import FrameError
from experts.wire import messages, schema
from experts.wire.messages import not_finite
from experts.wire.schema import TensorSchema

Pair = namedtuple("Pair", "first second")
TENSORS = [torch.zeros(2), torch.ones(1, 3), torch.tensor(True)]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

plain = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(2**62, 2**70)
    | st.floats()
    | st.text()
    | st.binary()
)
values = st.recursive(
    plain | st.sampled_from([*TENSORS, torch.bfloat16, torch.Size([2, 0]), -(2**63) - 1]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.none() | st.tuples(st.integers()), inner, max_size=4)
    ),
    max_leaves=12,
)
junk = st.recursive(st.integers(-2, 8) | plain, lambda inner: st.lists(inner, max_size=6), max_leaves=12)


def round_trip(value):
    tree, leaves = messages.flatten(value)
    return messages.unflatten(msgpack.unpackb(msgpack.packb(tree)), leaves)


@seeded
@given(values)
def test_a_value_comes_back_with_its_types_and_order(value):
    assert repr(round_trip(value)) == repr(value)


@seeded
@given(st.integers(-1, 8), st.lists(junk, max_size=5))
def test_a_malformed_tree_raises_only_frame_errors(tag, rest):
    try:
        value = messages.unflatten([tag, *rest], TENSORS)
    except FrameError as error:
        assert "malformed" in str(error)
    else:
        assert repr(round_trip(value)) == repr(value)


def test_a_tensor_given_twice_travels_once():
    x = torch.nn.Parameter(torch.ones(2))
    tree, leaves = messages.flatten(((x, x), {"weight": x}))
    assert len(leaves) == 1
    assert leaves[0] is x
    assert messages.unflatten(tree, ["x"]) == (("x", "x"), {"weight": "x"})


def test_named_tuples_keep_their_class_where_it_is_known():
    assert type(round_trip(Pair(1, 2))) is Pair
    assert type(round_trip(torch.ones(2, 2).max(0))) is torch.return_types.max


def test_an_unknown_named_tuple_keeps_its_fields_and_imports_nothing():
    received = round_trip(namedtuple("Out", "hidden loss", module="this")(1, 2))
    assert (received.hidden, received.loss) == (1, 2)
    assert "this" not in sys.modules


@pytest.mark.parametrize("value", [{1}, object(), print, 1j])
def test_other_types_are_refused_by_name(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        messages.flatten([value])


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        messages.flatten(loop)


def test_a_tree_that_is_too_deep_is_refused():
    list_tag = messages.flatten([])[0][0]
    tree = None
    for _ in range(messages.MAX_DEPTH + 1):
        tree = [list_tag, tree]
    with pytest.raises(FrameError, match="deep"):
        messages.unflatten(tree, [])


@pytest.mark.parametrize("index", [-1, 3, "0", None])
def test_a_tree_cannot_name_a_tensor_that_is_not_there(index):
    tensor_tag = messages.flatten(TENSORS[0])[0][0]
    with pytest.raises(FrameError):
        messages.unflatten([tensor_tag, index], TENSORS)


@pytest.mark.parametrize(
    "tree",
    [
        [messages._NAMED, "m", "Twins", ["a", "\xaa"], 1, 2],  # one name, once Python has normalised them
        [messages._NAMED, "m", "Wide", [""] * 1025, *[0] * 1025],
        [messages._BIG_INT, "f" * 5000],
        [messages._SIZE, 2**63],
    ],
)
def test_a_value_that_python_could_not_build_or_print_is_refused(tree):
    with pytest.raises(FrameError):
        messages.unflatten(tree, [])


def test_the_sender_refuses_an_int_that_the_receiver_would():
    assert round_trip(2**messages.MAX_INT_BITS - 1) == 2**messages.MAX_INT_BITS - 1
    with pytest.raises(ValueError, match="over the limit"):
        messages.flatten(2**messages.MAX_INT_BITS)


def test_a_schema_marks_tensors_as_per_row_or_shared():
    tree, leaves = messages.flatten((torch.ones(5, 3), {"mask": torch.ones(3, dtype=torch.bool)}))
    x, keywords = schema.read_schema(schema.write_schema(tree, leaves, [True, False]))
    assert (x, x.per_row) == (TensorSchema(torch.float32, (None, 3)), True)
    assert (keywords["mask"], keywords["mask"].per_row) == (TensorSchema(torch.bool, (3,)), False)
    assert schema.count_rows(leaves) == 5


@pytest.mark.parametrize("bad", [1, [], [None, [["float99", []]]], [[0, 0], []]])
def test_a_malformed_schema_is_a_frame_error(bad):
    with pytest.raises(FrameError):
        schema.read_schema(bad)


@pytest.mark.filterwarnings("ignore:.*(beta|experimental)")
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.half,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: x.to(torch.float8_e5m2),
        lambda x: torch.complex(torch.zeros_like(x), x).conj(),
        lambda x: x.to(torch.complex32),
    ],
    ids=["half", "coo", "csr", "float8", "complex", "complex32"],
)
def test_nan_and_inf_are_found_in_any_tensor_and_an_overflowing_sum_is_neither(make):
    large, inf, nan = (make(torch.tensor([[5e4, 5e4, x]])) for x in (0, -torch.inf, torch.nan))
    assert not_finite([large, make(torch.empty(0, 3)), torch.arange(3), torch.tensor(True)]) is None
    assert not_finite([inf, large]) == "inf"
    assert not_finite([inf, nan]) == "NaN"
