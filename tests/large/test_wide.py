"""TIRx past 32 bits: right or refused. The first and last CTAs run on sparse memory, with real values."""

from dataclasses import replace

import numpy as np
import pytest
from tvm.script import tirx as T

import agent_harness as ah
from agent_harness.analysis import Budget
from agent_harness.analysis.arrays import sparse_zeros
from agent_harness.analysis.judges import addresses
from agent_harness.plan.validate import validate

from . import idioms

SIZES = {
    "a stride of 512 MiB": {"B": 2, "R": 2**20},
    "just under 2^31": {"B": 7, "R": 2396744},
    "past 2^31": {"B": 3, "R": 6_000_008},
    "a stride past 2^32": {"B": 2, "R": 2**25 + 8},
}


def ends(plan, head, tail):
    """What y begins and ends with, if x does so with these."""
    arrays = {buffer.name: sparse_zeros(buffer.nbytes) for buffer in plan.buffers}
    x, y = (arrays[name].view("i4") for name in "xy")
    x[: len(head)], x[-len(tail) :] = head, tail
    with addresses._Gpu(plan, Budget(), set(arrays)) as device:
        device.run(arrays)
        assert not device.log.findings and not device.stopped
    return y[: len(head)], y[-len(tail) :]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("idiom", idioms.RIGHT)
def test_the_last_elements_are_right(idiom, size):
    shape = SIZES[size]
    plan = ah.compile(idioms.RIGHT[idiom], shape)
    head, tail = np.arange(100, 132), np.arange(-31, 1) + shape["B"] * shape["R"] - 1
    first, last = ends(plan, head, tail)
    assert (first == head + 1).all() and (last == tail + 1).all()


@pytest.mark.parametrize(
    "build", [idioms.through_shared_memory, idioms.unsigned, idioms.gathered_by_a_shuffle]
)
def test_a_position_that_must_pass_through_32_bits_is_refused_at_its_line(build):
    ah.compile(build, SIZES["a stride of 512 MiB"])
    with pytest.raises(ah.HarnessError, match=r"(?s)int64.*# too narrow"):
        ah.compile(build, SIZES["a stride past 2^32"])


@pytest.mark.parametrize(
    "shrink",
    [
        lambda row: row // 2,
        lambda row: T.max(T.min(row >> 1, row - 1), 0),
        lambda row: T.Select(row > 0, T.truncdiv(row, 2) % 2**30, 0),
    ],
)
def test_an_index_that_feeds_back_through_a_division_is_not_refused(shrink):
    shape = SIZES["a stride past 2^32"]
    plan = ah.compile(idioms.fed_back(shrink), shape)
    _, last = ends(plan, [4 * (shape["B"] * shape["R"] - 1)], [41])
    assert last == [42]


def test_such_an_index_traps_if_it_does_pass_32_bits():
    plan = ah.compile(idioms.fed_back(lambda row: row // 2, lambda row: row * 4), SIZES["a stride past 2^32"])
    assert ends(plan, [2**26 + 15], [41])[1] == [42]
    with pytest.raises(AssertionError, match="stopped"):
        ends(plan, [2**30 + 2**26 + 15], [41])  # wrapped, it would come to the same row


def test_a_hash_still_wraps():
    shape = SIZES["past 2^31"]
    count = shape["B"] * shape["R"] * idioms.C
    _, last = ends(ah.compile(idioms.hashed, shape), [0], [0] * 32)
    assert (last == (np.arange(count - 32, count) * 1103515245).astype("i4") >> 8).all()


def test_a_product_may_outgrow_its_small_buffer():
    _, last = ends(ah.compile(idioms.triangular, {"B": 1, "R": 100_000}), [0], [41])
    assert last == [42]


def test_a_function_that_was_defined_outside_the_harness_is_widened_too():
    _, last = ends(ah.compile(idioms.by_dimension(**SIZES["a stride past 2^32"])), [0], [41])
    assert last == [42]


@pytest.mark.parametrize(
    ("kernel", "shape", "buffer", "stride"),
    [
        ("kda/fused", {"B": 2, "T": 32768, "H": 64}, "o", 2**29),
        ("attention/online", {"B": 1, "H": 32, "G": 8, "T": 32768, "causal": 1}, "q", 2**28),
        ("grouped_gemm/blackwell", {"G": 8, "M": 64, "N": 32776, "K": 8192}, "W", 32776 * 8192 * 2),
    ],
)
def test_a_tensor_map_has_its_buffers_strides_and_no_others(kernel, shape, buffer, stride):
    plan = ah.compile(kernel, shape)
    launch = plan.launches[-1]
    [tiles] = [arg for arg in launch.args if isinstance(arg, ah.TensorMap) and arg.buffer == buffer]
    assert tiles.strides[-1] == stride
    if tiles.dims[-1] > 1:
        wrapped = replace(tiles, strides=(*tiles.strides[:-1], stride % 2**29))
        launch = replace(launch, args=tuple(wrapped if arg is tiles else arg for arg in launch.args))
        with pytest.raises(ah.HarnessError, match="some elements twice and others never"):
            validate(replace(plan, launches=(*plan.launches[:-1], launch)))


def test_a_dimension_that_tma_cannot_address_is_refused():
    with pytest.raises(ah.HarnessError, match="TMA's coordinates are signed 32-bit"):
        ah.compile("gemm/wgmma", {"M": 2**31 + 128, "N": 8, "K": 8})
