import numpy as np

from msrl.blocks.storage.array_file import checksum, read_array, write_arrays


def test_arrays_come_back_bit_for_bit_over_old_contents(tmp_path):
    sparse = np.zeros((3, 3_000_000), np.uint8)
    sparse[:, 5] = sparse[2, -1] = 9
    arrays = {
        "sparse": sparse,
        "signs": np.float32([np.nan, 1, -0.0, 0]),
        "scalar": np.array(3, np.int32),
        "zero": np.zeros(4, bool),
        "empty": np.zeros((0, 2), np.float32),
        "dense": np.arange(700_000, dtype=np.int32),
    }
    index, sums = write_arrays(tmp_path / "a.bin", arrays)
    assert sums == checksum(tmp_path / "a.bin")
    with (tmp_path / "a.bin").open("rb") as file:
        for name, entry in index.items():
            array = np.ones(entry["shape"], entry["dtype"])
            read_array(file, entry, array)
            assert array.tobytes() == arrays[name].tobytes()


def test_trailing_zeros_are_not_stored(tmp_path):
    buffer = np.zeros((20_000, 1000), np.uint8)
    buffer[:7] = 1
    index, sums = write_arrays(tmp_path / "a.bin", {"buffer": buffer})
    assert sums["bytes"] == 7000
    target = np.zeros_like(buffer)
    with (tmp_path / "a.bin").open("rb") as file:
        read_array(file, index["buffer"], target)
    np.testing.assert_array_equal(target, buffer)
