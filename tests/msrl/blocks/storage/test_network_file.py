import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from msrl.blocks.state import named_state, variable, write
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.network_file import load_model
from msrl.blocks.storage.network_writer import write_network


def network(value, **widths):
    cell = nn.Cell()
    for name, width in widths.items():
        setattr(cell, name, nn.Dense(2, width))
    for parameter in named_state(cell).values():
        write(parameter, np.full(parameter.shape, value))
    return cell


def values(cell):
    return {key: float(value.asnumpy().mean()) for key, value in named_state(cell).items()}


def nested(cell, name):
    setattr(nn.Cell(), name, cell)
    return cell


@pytest.fixture
def file(tmp_path):
    write_network(network(1, fc1=3, fc10=3, head=2), tmp_path / "net.ckpt")
    return tmp_path / "net.ckpt"


def test_every_kind_of_state_comes_back(tmp_path):
    arrays = [
        np.int32(7),
        np.array([True, False]),
        np.float32([2.5]),
        np.uint8([[1], [2]]),
        np.zeros(0, "f4"),
    ]
    source, target = nn.Cell(), nn.Cell()
    for n, array in enumerate(arrays):
        setattr(source, f"p{n}", variable(array, array.dtype))
        setattr(target, f"p{n}", variable(np.zeros_like(array), array.dtype))
    write_network(source, tmp_path / "net.ckpt")
    load_model(target, str(tmp_path / "net.ckpt"))
    for array, parameter in zip(arrays, named_state(target).values(), strict=True):
        np.testing.assert_array_equal(parameter.asnumpy(), array, strict=True)


@pytest.mark.parametrize("parent", [None, "policy", "other"])
def test_files_of_plain_mindspore_load(tmp_path, parent):
    source = nested(network(1, fc=3), parent) if parent else network(1, fc=3)
    ms.save_checkpoint(source, str(tmp_path / "net.ckpt"), append_dict={"epoch_num": 3, "note": "text"})
    target = nested(network(0, fc=3), "policy")
    load_model(target, tmp_path / "net.ckpt")
    assert values(target) == {"fc.weight": 1, "fc.bias": 1}


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ({"fc1": 3, "fc10": 3, "head": 5}, r"head\.weight has shape \(2, 2\) in the file and \(5, 2\)"),
        ({"fc1": 3, "fc10": 3}, r"network lacks: head\.weight"),
        ({"fc1": 3, "fc10": 3, "head": 2, "more": 1}, r"missing keys: more\.weight"),
    ],
)
def test_strict_by_default_and_nothing_is_loaded(file, widths, message):
    target = network(0, **widths)
    with pytest.raises(CheckpointError, match=message):
        load_model(target, file)
    assert set(values(target).values()) == {0}


def test_warm_start_reports_what_was_left_out(file):
    target = network(0, body=3, fc10=3, head=5)
    report = load_model(target, file, omit_keys="head", replace_prefix={"fc1": "body"})
    assert report.loaded == ("body.weight", "body.bias", "fc10.weight", "fc10.bias")
    assert report.kept == report.unused == ("head.weight", "head.bias")
    assert values(target) == {**dict.fromkeys(report.loaded, 1), **dict.fromkeys(report.kept, 0)}
    assert "Left as they were: head.weight, head.bias." in str(report)


def test_prefix_can_be_removed(file):
    target = nn.Dense(2, 2)
    load_model(target, file, omit_keys=["fc1", "fc10"], replace_prefix={"head.": ""})
    assert values(target) == {"weight": 1, "bias": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"omit_keys": ["haed.bias"]}, r"Did you mean head\.bias"),
        ({"replace_prefix": {"fc": "body"}}, "starts with 'fc'"),
        ({"replace_prefix": {"fc1": "fc10"}}, "sends two keys"),
        ({"omit_keys": ["fc1", "fc10", "head"]}, "nothing to load"),
    ],
)
def test_wrong_options(file, options, message):
    with pytest.raises(CheckpointError, match=message):
        load_model(network(0, fc1=3, fc10=3, head=2), file, **options)
