"""Allocation, views, transfers, sharding and loading from disk."""

import os

import numpy as np
import pytest
from tinygrad import Device, Tensor, TinyJit, dtypes, nn
from tinygrad.device import Buffer

from uopd import UopdError
from uopd.backend import connection


def neighbour(device, distance):
    """At a distance of 4 it is behind the same daemon, and at any other behind another."""
    return f"UOPD:{Device[device].device_id + distance}"


def test_a_view_shares_its_bytes_with_its_base(device):
    base = Tensor(np.arange(16, dtype=np.uint8)).realize()
    view = base.uop.buffer.view(2, dtypes.uint16, 6).ensure_allocated()
    assert view.numpy().tolist() == [0x0706, 0x0908]
    view.copy_from(Tensor([0xFFFF, 0], dtype="uint16").realize().uop.buffer)
    assert base.tolist()[5:11] == [5, 255, 255, 0, 0, 10]


@pytest.mark.clang
def test_a_tensor_may_follow_three_bytes_in_a_safetensors_file(device, tmp_path):
    stored = {"odd": Tensor(np.arange(3, dtype=np.uint8)), "wide": Tensor([1.5, -2.0, 3.25])}
    nn.state.safe_save(stored, str(path := tmp_path / "odd.safetensors"))
    wide = nn.state.safe_load(Tensor(path).to(device).realize())["wide"].contiguous().realize()
    assert (wide * 2).tolist() == [3.0, -4.0, 6.5]


def test_a_slice_that_starts_between_vectors_is_read_rightly(device):
    values = np.arange(70, dtype=np.float16)
    view = Tensor(values).realize()[3:67].contiguous().realize()
    np.testing.assert_array_equal((view * 2).numpy(), values[3:67] * 2)


@pytest.mark.parametrize("distance", [4, 1], ids=["one daemon", "two daemons"])
def test_a_transfer_arrives_whole(device, distance, monkeypatch):
    monkeypatch.setattr(connection, "TRANSFER_BYTES", 300_000)
    values = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)
    moved = Tensor(values).realize().to(neighbour(device, distance)).realize()
    assert (Device[moved.device].session is Device[device].session) == (distance == 4)
    np.testing.assert_array_equal(moved.numpy(), values)


@pytest.mark.parametrize("distance", [4, 1], ids=["one daemon", "two daemons"])
@pytest.mark.clang
def test_a_sharded_jit_gives_the_unsharded_result(device, distance):
    # tinygrad lowers a sharded kernel once, for the first device. Every daemon can run that.
    pair = (device, neighbour(device, distance))
    random = np.random.default_rng(1)
    weight = random.standard_normal((8, 6), np.float32)
    sharded = Tensor(weight).shard(pair, axis=0).realize()
    model = TinyJit(lambda x: ((x.relu().contiguous() @ sharded) + 1).realize())
    for x in random.standard_normal((4, 3, 8), np.float32):
        result = model(Tensor(x).shard(pair, axis=1).realize()).numpy()
        np.testing.assert_allclose(result, np.maximum(x, 0) @ weight + 1, atol=1e-5)


@pytest.mark.clang
def test_tensors_go_to_disk_and_back(device, tmp_path):
    values = np.random.default_rng(2).standard_normal((700, 300)).astype(np.float16)
    nn.state.safe_save(
        {"small": Tensor([1, 2, 3]), "large": Tensor(values)}, str(tmp_path / "file")
    )
    loaded = nn.state.safe_load(tmp_path / "file")
    assert loaded["small"].to(device).tolist() == [1, 2, 3]
    np.testing.assert_array_equal((-loaded["large"].to(device)).numpy(), -values)


def test_a_device_needs_a_number():
    with pytest.raises(UopdError, match="no device UOPD:first"):
        connection.connection_of("UOPD:first")


def test_a_host_address_is_refused(device):
    with pytest.raises(UopdError, match="copy the data"):
        Buffer(device, 4, dtypes.uint8).allocate(external_ptr=4096)


def allocate_past_the_limit():
    for megabytes in (40, 41, 42):  # each is left in tinygrad's cache, and no two fit
        Buffer("UOPD", megabytes << 20, dtypes.uint8, preallocate=True)
    with pytest.raises(MemoryError, match="Allocation of"):
        Buffer("UOPD", 100 << 20, dtypes.uint8, preallocate=True)
    return (Tensor([1, 2]) + 1).tolist()


def test_running_out_of_memory_first_empties_tinygrads_cache(start_daemon):
    daemon = start_daemon("cpu", "auto", "--limit", "memory=64M")
    assert daemon.call(allocate_past_the_limit) == [2, 3]


def memory_of_a_jit():
    """After each call, in units of its one intermediate."""
    x, session, held = Tensor.ones(1 << 20).contiguous().realize(), Device["UOPD"].session, []
    before = session.status()["bytes_in_use"]
    step = TinyJit(lambda x: (x[1:] + 1).contiguous().realize().flip(0)[:4].contiguous().realize())
    for _ in range(3):
        assert step(x).tolist() == [2] * 4
        held.append(round((session.status()["bytes_in_use"] - before) / x.nbytes()))
    return held


def test_a_capture_gives_back_what_its_first_run_needed(start_daemon):
    assert start_daemon("cpu", "auto").call(memory_of_a_jit) == [1, 1, 1]


def reach_past_4_gib():
    far = (4 << 30) + 1000
    huge = Tensor.empty(far + 24, dtype="uint8").realize()
    huge[far : far + 4].assign(Tensor([1, 2, 3, 4], dtype="uint8")).realize()
    stride = far // 2  # this index needs 64 bits inside the kernel
    return huge[far - 1 : far + 5].tolist(), (huge[2::stride] + 1).tolist()


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30, reason="needs 12 GiB"
)
def test_a_buffer_may_be_larger_than_4_gib(each_daemon):
    assert each_daemon.call(reach_past_4_gib) == ([0, 1, 2, 3, 4, 0], [1, 1, 4])
