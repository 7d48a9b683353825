from typing import Any, Literal

import numpy as np
import pytest
from pydantic import Field, model_validator

from msrl.blocks.settings import Count, Real, Settings, Widths
from msrl.config.yaml_file import parse_assignments
from msrl.errors import UsageError


class Example(Settings):
    learning_rate: Real = Field(0.1, gt=0)
    buffer_size: Count = Field(100, ge=1)
    batch_size: Count = Field(8, ge=1)
    net_arch: Widths = (8,)
    ent_coef: Real | Literal["auto"] = "auto"
    horizon: Count | None = Field(None, ge=1)
    double: bool = False
    env_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def batch_fits(self):
        if self.batch_size > self.buffer_size:
            raise ValueError("batch_size must not exceed buffer_size")
        return self


@pytest.fixture
def resolve(tmp_path):
    def from_text(text):
        path = tmp_path / "我的 设置.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Example.resolve(path)

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-3\nbuffer_size: 5e4\nnet_arch: [64, 64]",
        "learning_rate: '0.001'\nbuffer_size: 50_000\nnet_arch: 64,64",
        'learning_rate: .001\nbuffer_size: "5E4"\nnet_arch:\n  - 64\n  - "64"',
        "\ufefflearning_rate: 1.0e-3 # café 学习\r\nbuffer_size: 050000\r\nnet_arch: (64, 64)\r\n",
        "---\n<<: {learning_rate: 1E-3, buffer_size: 9}\nbuffer_size: 50000.0\nnet_arch: [&w 64, *w]",
        "learning_rate: 1e-3\nbuffer_size: 5e4\nnet_arch: [64, 64]".encode("utf-16"),
    ],
)
def test_yaml_as_people_write_it(resolve, text):
    assert resolve(text) == Example(learning_rate=0.001, buffer_size=50000, net_arch=(64, 64))


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "\ufeff"])
def test_empty_file_gives_defaults(resolve, text):
    assert resolve(text) == Example()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("double: no\nlearning_rte: 1", "line 2: unknown setting 'learning_rte'. Did you mean learning_rate"),
        ("batch_size: 1\nbatch_size: 2", "line 2: batch_size is repeated: it is also on line 1"),
        ("env_kwargs:\n\tg: 1", "line 2: YAML allows no tab"),
        ("\nlearning_rate: -1", "line 2: learning_rate should be greater than 0, but it is -1"),
        ("batch_size:\u00a02\ndouble: no", "line 1: a no-break or wide space"),
        ("horizon: 0", "line 1: horizon should be greater than or equal to 1"),
        ("batch_size: true", "batch_size should be a number, but it is True"),
        ("learning_rate: yes", "learning_rate should be a number"),
        ("learning_rate: .nan", "should be a finite number"),
        ("learning_rate: 0,5", "with a point for decimals"),
        ("buffer_size: 50,000", "no commas"),
        ("buffer_size: 1:30", "should be a number"),
        ("buffer_size: 1e30", "is too large"),
        ("buffer_size: '1e999999999'", "finite"),
        ("batch_size: 1.5", "should be a whole number"),
        ("batch_size:", "should be a number, but it is None"),
        ("net_arch: [64, 0]", "list of whole numbers"),
        ("net_arch: 1,024", "list of whole numbers"),
        ("ent_coef: atuo", "ent_coef should be a number or should be 'auto'"),
        ("\n\nbatch_size: 200", "line 3: batch_size must not exceed buffer_size"),
        ("batch_size:8", "with a space after the colon"),
        ("net_arch: [1, 2\ndouble: 1", "line 2: not valid YAML"),
        ("double: 1\n---\ndouble: 0", "single document"),
        ("net_arch: !!python/tuple [1]", "python/tuple is not read"),
        (b"# caf\xe9\n", "Save it as UTF-8"),
        pytest.param("net_arch: " + "[" * 5000, "nested more than 32", id="deep"),
        ("env_kwargs: &a {x: *a}", "alias refers to itself"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than 100,000 values",
            id="aliases",
        ),
    ],
)
def test_mistakes_name_the_file_and_the_cause(resolve, text, message):
    with pytest.raises(UsageError) as caught:
        resolve(text)
    assert "我的 设置.yaml" in str(caught.value)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"none\.yaml: cannot be read"):
        Example.resolve(tmp_path / "none.yaml")


def test_later_layers_win_and_mappings_merge():
    recipe = {"batch_size": np.int64(4), "net_arch": 3, "env_kwargs": {"wind": True, "gravity": -1}}
    given = parse_assignments(
        ["batch_size=1e1", "env_kwargs.gravity=-1e-1", "env_kwargs.map=a=b", "horizon=null"]
    )
    settings = Example.resolve(recipe, None, given)
    assert (settings.batch_size, settings.net_arch, settings.horizon) == (10, (3,), None)
    assert settings.env_kwargs == {"wind": True, "gravity": -0.1, "map": "a=b"}
    assert recipe["env_kwargs"] == {"wind": True, "gravity": -1}


def test_large_counts_are_exact():
    assert Example.resolve({"buffer_size": "9007199254740993"}).buffer_size == 2**53 + 1


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["double"], "--set double: expected KEY=VALUE"),
        (["double="], "expected KEY=VALUE"),
        (["double=1", "double=0"], "given twice"),
        (["env_kwargs=1", "env_kwargs.a=0"], "given twice"),
        (["env_kwargs.colour=#fff"], "starts a comment"),
        (["batchsize=3"], "--set batchsize: unknown setting 'batchsize'. Did you mean batch_size"),
        (["net_arch=[1"], "--set net_arch: not valid YAML"),
    ],
)
def test_wrong_assignments(assignments, message):
    with pytest.raises(UsageError, match=message):
        Example.resolve(parse_assignments(assignments))


def test_written_settings_read_back(resolve):
    texts = ["1e3", "no", "None", "010", "", "1:30", "2024-01-02", "地图 #1", "a\tb\n", "<<", "~"]
    numbers = [1e-5, 1e22, 0.1 + 0.2, float("inf"), -3, None, True]
    kwargs = {"texts": texts, "numbers": numbers, "on": {"1": [], "<<": 2}}
    settings = Example.resolve({"learning_rate": 1e-7, "net_arch": [], "env_kwargs": kwargs})
    assert resolve(settings.to_yaml()) == settings


def test_objects_are_not_written():
    with pytest.raises(UsageError, match=r"env_kwargs\.reward holds a function"):
        Example.resolve({"env_kwargs": {"reward": lambda: 0}}).to_yaml()
