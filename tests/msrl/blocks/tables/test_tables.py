"""`read_table`: a table as people save it gives the same dataset, or a message with the cause."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import msrl
from msrl.errors import UsageError

pytest.importorskip("minari")
pa = pytest.importorskip("pyarrow")

CLEAN = """day,price,level,u,r,note
mon,1234.5,0.25,-1.5,0.5,a
mon,80,0.5,2,-1,b
mon,90,1.250,0,7,
tue,70,0.75,1,2,d
tue,60,1,0.5,3,e
"""
COLUMNS = {"episode": "day", "observation": ["price", "level"], "action": ["u"], "reward": "r"}
EXPECTED = [
    ([[1234.5, 0.25], [80, 0.5], [90, 1.25]], [[-1.5], [2]], [0.5, -1], [False, False], [False, True]),
    ([[70, 0.75], [60, 1]], [[1]], [2], [False], [True]),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, **more):
    Path("logs.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return msrl.read_table("logs.csv", **COLUMNS | more)


def content(data):
    fields = ("observations", "actions", "rewards", "terminations", "truncations")
    return [tuple(getattr(each, key).tolist() for key in fields) for each in data.iterate_episodes()]


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234,5", "1.234,5"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "title rows": 'Plant 7, by day\n"two\nlines"\n\n' + GERMAN,
    "empty rows": CLEAN.replace("\ntue,70", "\n\n,,,,,\n  \n,,\ntue,70") + "\n\n",
    "letter case and spaces": CLEAN.upper().replace(",", " , ").replace("MON", "Mon", 1),
    "a minus sign and exponents": CLEAN.replace("-", "\u2212").replace("80", "+8E1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_dataset(form):
    data = read(FORMS[form])
    assert content(data) == EXPECTED and data.action_space == Box(-1.5, 2, (1,))


def test_parquet():

    table = pa.csv.read_csv(pa.BufferReader(CLEAN.encode()))
    pa.parquet.write_table(table, "logs.parquet")
    assert content(msrl.read_table("logs.parquet", **COLUMNS)) == EXPECTED
    pa.parquet.write_table(table.set_column(3, "u", pa.array([1, 2, np.nan, 4, 5])), "logs.parquet")
    with pytest.raises(UsageError, match="row 3, column u: the cell is empty"):
        msrl.read_table("logs.parquet", **COLUMNS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("\ntue,70", "\n\n,,\ntue,"), "row 9, column price: the cell is empty"),
        (CLEAN.replace("80", "n/a"), "row 3, column price: 'n/a' is not a number"),
        (CLEAN.replace("80", "NaN"), "row 3, column price: 'NaN' is not a number"),
        (CLEAN.replace("80", "1e99"), "row 3, column price: '1e99' is too large"),
        (CLEAN.replace("0.5,2", "0,5,2"), "row 3: it has 7 cells, and the header has 6"),
        (GERMAN.replace("1234,5", "1.234"), "row 2, column price: '1.234' may have decimals or thousands"),
        (GERMAN.replace("0,75", "0.75"), "column level: .* is no number with"),
        (CLEAN.replace("tue,60", "mon,60"), "row 6, column day: 'mon' is also the episode of earlier rows"),
        (CLEAN.replace("price", "prize"), "no column 'price'. Did you mean prize"),
        (CLEAN.replace("note", "u"), "2 columns named 'u'"),
        (CLEAN.encode("utf-16"), 'Save it as "CSV UTF-8"'),
        (CLEAN.splitlines()[0], "no rows below its header"),
        ("\n", "is empty"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
    assert not Path("datasets").exists()


def test_decimal_settles_a_doubt():
    assert content(read(GERMAN.replace("1234,5", "1.234"), decimal=","))[0][0][0] == [1234, 0.25]


def test_terminations_and_next_observations_keep_the_last_row():
    text = "day,x,y,u,r,end\n1,1,2,0,5,no\n1,2,3,1,6,TRUE\n1,7,8,2,7,0\n1,9,4,1,8,0\n"
    assert content(read(text, observation="x", terminated="end")) == [
        ([[1], [2], [2]], [0, 1], [5, 6], [False, True], [False, False]),
        ([[7], [9]], [2], [7], [False], [True]),
    ]
    data = read(text, episode=None, observation="x", next_observation="y", reward=None)
    assert [each[0] for each in content(data)] == [[[1], [2], [3]], [[7], [8]], [[9], [4]]]


@pytest.mark.parametrize(
    ("cells", "more", "space"),
    [
        ("-1 0 1.0 0", {}, Discrete(3, start=-1)),
        ("-5 0 5 0", {}, Box(-5, 5, (1,))),
        ("0 1 2 0", {"action_kind": "continuous"}, Box(0, 2, (1,))),
        ("0 3 1 0", {"action_kind": "discrete"}, Discrete(4)),
        ("0 1 0 0", {"action": ["u", "r"]}, MultiDiscrete([2, 3])),
    ],
)
def test_the_kind_of_action(cells, more, space):
    rows = "".join(f"1,1,1,{cell},{k}\n" for k, cell in enumerate(cells.split()))
    assert read("day,price,level,u,r\n" + rows, **more).action_space == space


def test_a_dataset_is_used_again_and_never_replaced():
    assert read(CLEAN).storage.data_path == read(GERMAN).storage.data_path
    read(CLEAN, out="mine")
    with pytest.raises(UsageError, match="a dataset replaces nothing"):
        read(CLEAN.replace("80", "81"), out="mine")


def test_rewards_that_only_last_rows_have_are_not_dropped():
    text = "day,price,level,u,r\n" + "".join(
        f"{k // 4},{k},1,{k % 2},{9 * (k % 4 == 3)}\n" for k in range(20)
    )
    with pytest.raises(UsageError, match="r stands out on the episodes' last rows"):
        read(text)
    assert [each[2] for each in content(read(text, terminated=True))] == [[0, 0, 0, 9]] * 5
    assert read(text, terminated=False).total_steps == 15


def test_a_data_frame():
    pandas = pytest.importorskip("pandas")
    Path("logs.csv").write_text(CLEAN)
    assert content(msrl.read_table(pandas.read_csv("logs.csv"), **COLUMNS)) == EXPECTED
