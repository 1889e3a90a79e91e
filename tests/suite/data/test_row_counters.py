"""A column that counts the rows is never an input by default."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.suite.data.row_counters import counts_rows
from stepmark.suite.errors import InputError
from stepmark.suite.loading.specs import load_spec

SPEC = """
loss = "cross_entropy"
model = { layers = [{ type = "linear", out = 2 }] }
train = [{ optimizer = "adam", steps = 1 }]
[data]
file = "sorted.csv"
targets = "status"
"""


@pytest.fixture
def load(tmp_path):
    """Noise, sorted by its label."""
    noise = np.random.default_rng(0).normal(size=(60, 2)).round(3)
    rows = [f"{row + 1},{a},{b},{'ok' if row < 30 else 'bad'}\n" for row, (a, b) in enumerate(noise)]
    (tmp_path / "sorted.csv").write_text("id,a,b,status\n" + "".join(rows))

    def load(keys="", name="spec", text=SPEC):
        (tmp_path / f"{name}.toml").write_text(text + keys)
        return load_spec(tmp_path / f"{name}.toml")

    return load


def test_the_refusal_names_the_column_and_both_cures(load):
    with pytest.raises(InputError, match=r"""column 'id': counts the rows.*exclude = \["id"\].*`inputs`"""):
        load()
    with pytest.raises(InputError, match=r'exclude = \["a", "id"\]'):
        load('exclude = "a"')


def test_both_cures_give_the_same_spec(load):
    excluded, listed = load('exclude = ["ID"]'), load('inputs = ["a", "b"]')
    assert excluded.data.input_names == ("a", "b") and excluded.hash == listed.hash


def test_a_counter_may_be_asked_for_or_be_the_only_input(load):
    assert load('inputs = ["id", "a"]').data.input_names == ("id", "a")
    assert load('exclude = ["a", "b"]').data.input_names == ("id",)


def test_an_extending_spec_may_swap_one_cure_for_the_other(load):
    load('inputs = ["a"]', "listed")
    assert load('exclude = "id"', "excluded", 'extends = "listed.toml"\n[data]\n').network.in_shape == (2,)
    assert load('inputs = "b"', "again", 'extends = "excluded.toml"\n[data]\n').data.input_names == ("b",)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('exclude = "idd"', "no column 'idd'; did you mean 'id'"),
        ('exclude = "status"', "column 'status': is asked for twice"),
        ('exclude = ["id", "a", "b"]', "no inputs are left"),
        ('exclude = "id"\ninputs = "a"', "data.exclude: .* give one of the two"),
    ],
)
def test_a_wrong_exclude_is_refused(load, keys, message):
    with pytest.raises(InputError, match=message):
        load(keys)


def test_exclude_is_refused_where_no_column_has_a_name(load, tmp_path):
    np.savez(tmp_path / "sorted.npz", x=np.eye(9), y=np.arange(9) % 2)
    with pytest.raises(InputError, match="`exclude` is for tables"):
        load('exclude = "x1"', text=SPEC.replace(".csv", ".npz"))
    with pytest.raises(InputError, match="exclude: has no meaning for a named data set"):
        load('dataset = "fashion-mnist-sample"\nexclude = "id"', text=SPEC.partition("file =")[0])


@settings(max_examples=60)
@given(
    st.integers(-(10**12), 10**12), st.integers(-500, 500).filter(bool), st.integers(150, 900), st.integers(0)
)
def test_a_counter_is_found_in_any_order_and_with_rows_removed(start, step, rows, seed):
    counter = start + step * np.arange(rows, dtype=float)
    shuffled = np.random.default_rng(seed).permutation(counter)
    for column in (
        counter[:6],
        counter / 10,
        shuffled,
        shuffled[: rows // 2],
        np.sort(shuffled[: rows // 2]),
    ):
        assert counts_rows(column)


@settings(max_examples=200)
@given(st.integers(6, 400), st.sampled_from([1, 10, 100, 1000, 10**4, 10**9]), st.integers(0))
def test_measurements_are_not_taken_for_a_counter(rows, spread, seed):
    random = np.random.default_rng(seed)
    measured = random.uniform(0, spread, rows)
    for column in (
        measured,
        measured.round(),
        np.sort(measured),
        np.arange(rows) // 3,
        np.full(rows, spread),
    ):
        assert not counts_rows(column.astype(float))
