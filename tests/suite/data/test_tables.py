import csv
import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.suite.data import table_rows, table_text
from stepmark.suite.data.table_totals import find_totals
from stepmark.suite.data.tables import load_file, load_reference
from stepmark.suite.errors import InputError

CLEAN = "débit,density,power\n134.7,951,25.68\n-68.6,1058,10.27\n0.4,1051,1200.5\n"
X, Y = [[134.7, 951], [-68.6, 1058], [0.4, 1051]], [[25.68], [10.27], [1200.5]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def load(content, targets=("power",), inputs=None, classes=None, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_file(path, targets=targets, inputs=inputs, classes=classes, **options)

    return load


def each_line(rewrite, text=CLEAN):
    return "".join(rewrite(number, line) + "\n" for number, line in enumerate(text.splitlines()))


SAME_TABLE = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "decimal commas": GERMAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "savetxt": "# " + CLEAN.replace(",", "   "),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "titles": 'Pumps, power and flow\n"Site: A; 2024",,\nTarget,power\nRows,3\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n \n"),
    "empty columns": each_line(lambda _, line: f",{line},,"),
    "rows that end in a separator": each_line(lambda number, line: line + ";" * bool(number), GERMAN),
    "uneven ends": each_line(lambda number, line: line + "," * number),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "header case": CLEAN.replace("power", " POWER\u00a0"),
    "wrapped header": CLEAN.replace("density", '"density\n"'),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": each_line(lambda _, line: '"' + line.replace(",", '", "') + '"'),
    "quoted decimal commas": each_line(lambda _, line: '"' + line.replace(";", '","') + '"', GERMAN),
    "index": each_line(lambda number, line: f"{number or ''},{line}"),
    "index saved twice": each_line(lambda number, line: f"{number or ''},{number or 'Unnamed: 0'},{line}"),
    "thousands": CLEAN.replace("1058", '"1,058"').replace("1200.5", '"1,200.5"'),
    "German thousands": GERMAN.replace("1058", "1.058").replace("1200", "1.200"),
    "French thousands": GERMAN.replace("1058", "1\u202f058").replace("1200", "1 200"),
    "Swiss thousands": CLEAN.replace("1058", "1'058"),
    "signs": CLEAN.replace("-", "\N{MINUS SIGN}").replace("0.4", "+4E-01"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_arrays(load, form):
    data = load(SAME_TABLE[form])
    np.testing.assert_array_equal(data.train.x, np.array(X), strict=True)
    np.testing.assert_array_equal(data.train.y, np.array(Y), strict=True)
    assert (data.input_names, data.output_names, data.test) == (("débit", "density"), ("power",), None)


SUMMED = "name,a,power\n" + "".join(f"p{row},{row}.5,{9 + row}\n" for row in range(8))
REFUSED = [
    (CLEAN.replace("1058", ""), "line 3, column 'density': the cell is empty"),
    ("Title\n\n" + CLEAN.replace("\n", "\n\n").replace("1058", "x"), "line 7, column 'density': 'x' is not"),
    (CLEAN.replace("1058", "NaN"), "line 3, column 'density': 'NaN' marks a missing value"),
    (CLEAN.replace("1058", "-inf"), "line 3, column 'density': '-inf' is not finite"),
    (CLEAN.replace("1058", "4e38"), "line 3, column 'density': '4e38' does not fit in float32"),
    (CLEAN.replace("1058", "1_058"), "'1_058' is not a number"),
    (CLEAN.replace("1058", "10%"), "no unit, %"),
    (CLEAN.replace("1058", "#DIV/0!"), "spreadsheet's error value"),
    (CLEAN.replace("1058", '"10,58"'), "line 3.*'10,58' is not a number when the decimal mark is"),
    (GERMAN.replace("10,27", "10.27"), "line 3.*'10.27' is not a number when the decimal mark is"),
    (GERMAN.replace("1200,5", "1.200"), "line 4, column 'power': '1.200' may mean 1.2 .* or 1200"),
    (CLEAN.replace("1058", "1,058"), "line 3: .* has 4 cells where the header has 3"),
    (CLEAN.replace("1058,", ""), "line 3: .* has 2 cells where the header has 3"),
    (
        each_line(lambda _, line: line + ",").replace("1058,10.27,", "1,058,10.27"),
        "line 3, column 4: .*no name",
    ),
    (CLEAN.replace("débit", ""), "line 2, column 1: '134.7' is in a column with no name"),
    (CLEAN + "Source: our lab\n", "line 5: 'Source: our lab' has 1 cell"),
    (CLEAN + CLEAN, "line 5.*header is repeated"),
    ("1,2,3\n" + CLEAN, "line 1: a row of data stands above the header on line 2"),
    (CLEAN.replace("power", "powr"), "line 1: the header has no column 'power'; did you mean 'powr'"),
    ("Pumps, 2024\n" + GERMAN.replace("power", "powr"), "line 2: .* did you mean 'powr'"),
    (CLEAN.replace("density", "power"), "columns 2 and 3 are both named"),
    (SUMMED, "line 2, column 'name': 'p0' is not a number.*listing `inputs`"),
    (CLEAN.partition("\n")[2], "no header"),
    (CLEAN.partition("\n")[0], "no rows"),
    ("\ufeff\r\n", "empty"),
    (("Title\n" + CLEAN).encode("cp1252"), "line 2: the file is not in UTF-8"),
    (CLEAN.encode("utf-16"), "not in UTF-8"),
    ("a,power\n1,2\n".encode("utf-16-le"), "UTF-16"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_the_place_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SUMMED + "Total:,32,\n", "line 10.*empty"),
        (SUMMED + "Average,4,12.5\n", "line 10: this row is a total or a summary"),
        (SUMMED + ",32,100\n", "line 10: this row is a total"),
        (SUMMED.replace("p0", "Yhteensä,32,100\np0"), "line 2: this row is a total"),
        (SUMMED.replace("p6", "Subtotal,18,69\np6"), "line 8: this row is a total"),
        ('a,power,note\n1,2,"\n3,4,fine\n5,6,"\n7,8,x\n', 'line 2: a " opens a cell'),
        ('a,power,note\n1,2,"open\n' + "3,4,x\n" * 30_000, 'line 2: .* " never closed'),
        ("a,power,note\n1,2,\n1,058,3,\n", "line 3: .* has 4 cells"),
    ],
    ids=lambda value: value[-25:],
)
def test_columns_that_are_not_read_hide_nothing(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content, inputs=["a"])


@pytest.mark.parametrize("values", [[0, 1, 2, 3], [2**power for power in range(14)], [0, 0, 0], [5]])
def test_ordinary_rows_are_not_taken_for_totals(load, values):
    text = "grade,a,power\n" + "average,0,0\n" * 2 + "".join(f"good,{v},{2 * v}\n" for v in values)
    assert load(text, inputs=["a"]).train.x[2:, 0].tolist() == values


def as_text(values):
    return "a,power\n" + "".join(f"{a:.2f},{power:.2f}\n" for a, power in values)


@pytest.mark.parametrize("low", [5, -100], ids=["positive", "signed"])
def test_rows_that_sum_up_others_are_known_without_a_word(load, low):
    rows = np.random.default_rng(0).uniform(low, 100, (12, 2)).round(2)
    total, mean, lowest = rows.sum(axis=0), rows.mean(axis=0), rows.min(axis=0)

    def with_subtotals(groups):
        return [row for group in np.split(rows, groups) for row in (*group, group.sum(axis=0))]

    for values, line in [
        ([*rows, total], 14),
        ([*rows, mean], 14),
        ([*rows, total, mean], 14),
        ([*rows, mean, lowest], 14),
        ([*rows, lowest, rows.max(axis=0)], 14),
        ([*rows[3:], np.median(rows[3:], axis=0)], 11),
        (with_subtotals(6), 4),
        ([*with_subtotals(2), total], 8),
    ]:
        with pytest.raises(InputError, match=f"line {line}: this row is a total or a summary"):
            load(as_text(values))


def test_coarse_measurements_are_not_taken_for_totals():
    random = np.random.default_rng(0)
    for _ in range(300):
        a, b = random.integers(-3, 4, (2, random.integers(4, 60))) / 1.0
        assert find_totals([a, b, a + b]) is None
        assert find_totals([a, 2 * a, 3 * a]) is None


@pytest.mark.parametrize("note", ["", "plain", '"quoted"'])
def test_numbers_are_read_to_the_last_bit(load, note):
    random = np.random.default_rng(0)
    values = random.normal(size=300) * 10.0 ** random.integers(-320, 30, 300)
    cells = [*map(repr, values.tolist()), *(f"{value:.25e}" for value in values), "9007199254740993"]
    data = load("a,power,note\n" + "".join(f"{cell},-0,{note}\n" for cell in cells), inputs=["a"])
    assert data.train.x.tobytes() == np.array([float(cell) for cell in cells]).tobytes()
    assert np.signbit(data.train.y).all()


def test_a_table_that_pandas_reads_in_pieces_is_read_alike(load):
    values = np.random.default_rng(0).normal(size=300_000).tolist()
    text = "a,power\n" + "".join(f"{value!r},-0\n" for value in values)
    data = load(text)
    assert data.train.x[:, 0].tolist() == values and np.signbit(data.train.y).all()
    with pytest.raises(InputError, match="line 300002, column 'power'"):
        load(text + "1,x\n")


@pytest.mark.parametrize("word", ["True", "fALSE", "nan", "None"])
def test_words_that_pandas_knows_are_neither_numbers_nor_empty(load, word):
    for above, line in [("", 2), ("1,2\n", 3)]:
        with pytest.raises(InputError, match=f"line {line}, column 'a': '{word}'"):
            load(f"a,power\n{above}{word},{word}\n")


def test_a_short_row_is_not_made_up_for_by_a_long_one(load):
    with pytest.raises(InputError, match=r"line 2: .* has 2 cells"):
        load("a,power,note\n1,2\n3,4,5,6\n", inputs=["a"])


@pytest.mark.parametrize(("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)])
def test_an_ambiguous_number_needs_the_decimal_key_or_another_number(load, cell, point, comma):
    text = f"a;power\n5;7\n{cell};8\n"
    with pytest.raises(InputError, match=r"line 3, column 'a'.*set decimal"):
        load(text)
    assert load(text, decimal=".").train.x[1, 0] == point
    assert load(text, decimal=",").train.x[1, 0] == comma
    assert load(text + "1;9\n" * 20_000 + "2;0,5\n").train.x[1, 0] == comma


def test_columns_come_in_the_specs_order_and_exact_case_wins(load):
    data = load("t,T,note,Shaft Power\n1.234,2,x,3\n", targets=["shaft_power"], inputs=["T", "t"])
    assert (data.train.x.tolist(), data.input_names) == ([[2, 1.234]], ("T", "t"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": None}, "`targets` must name.*débit, density, power"),
        ({"inputs": ["density", "Power"]}, "asked for twice"),
        ({"targets": ["débit", "density", "power"]}, "no inputs are left"),
        ({"targets": ["density", "power"], "classes": 2}, "one column of labels"),
    ],
)
def test_wrong_choices_of_columns(load, options, message):
    with pytest.raises(InputError, match=message):
        load(CLEAN, **options)


def labelled(labels):
    return "a;power\n" + "".join(f"{row % 3},5;{label}\n" for row, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "classes", "numbers", "names"),
    [
        (["é", "b.1,2", " e\u0301 ", "None"], 3, [2, 1, 2, 0], ("None", "b.1,2", "é")),
        (["2", "0", "1,0", "1.0"], 4, [2, 0, 1, 1], ("0", "1", "2", "3")),
        (["b", "a"], 3, [1, 0], ("a", "b", "(unused 2)")),
        (["a", "A", "7"], 3, [2, 1, 0], ("7", "A", "a")),
        (["power", "idle"], 2, [1, 0], ("idle", "power")),
    ],
)
def test_labels(load, labels, classes, numbers, names):
    data = load(labelled(labels), classes=classes)
    assert (data.train.y.tolist(), data.train.y.dtype, data.output_names) == (numbers, np.int64, names)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "2", "3"], "line 4, column 'power': the label '3' is not a whole number from 0 to 2"),
        (["1", "-1"], "line 3.*'-1' is not a whole number"),
        (["1", "0,5"], "line 3.*'0,5' is not a whole number"),
        (["a", "", "b"], "line 3.*empty"),
        (["a", "N/A", "b"], "line 3.*missing"),
        (["0", "1", "2", "l"], "line 5.*'l' is text"),
        (["cat", "Cat"], "line 3.*differ only in case"),
        ([*"aabbxcc"], "line 6.*4 labels.*3 outputs.*'x'"),
        (range(1000), "1,000 different labels"),
    ],
)
def test_wrong_labels(load, labels, message):
    with pytest.raises(InputError, match=message):
        load(labelled(labels), classes=3)


def test_lines_stay_right_when_cells_span_lines_and_blocks(load):
    text = "a,note,power\n" + "1,plain,2\n" * 10_000 + '1,"two\n\nlines",2\n' * 10_000
    assert len(load(text, inputs=["a"]).train.x) == 20_000
    with pytest.raises(InputError, match="line 40002, column 'a'"):
        load(text + "x,y,2\n", inputs=["a"])


@pytest.mark.parametrize(
    ("module", "limit"),
    [(table_text, name) for name in ("MAX_TABLE_BYTES", "MAX_LINES", "MAX_LINE_BYTES", "MAX_COLUMNS")]
    + [(table_rows, "MAX_VALUES")],
)
def test_limits(load, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match="the limit of"):
        load(CLEAN)


def test_files_that_are_not_tables(tmp_path):
    (tmp_path / "pumps.csv").mkdir()
    (tmp_path / "book.xlsx").touch()
    for name, message in [("pump.csv", "did you mean"), ("pumps.csv", "regular file"), ("book.xlsx", "CSV")]:
        with pytest.raises(InputError, match=message):
            load_file(tmp_path / name, targets=["y"], inputs=None, classes=None)


def test_a_reference_table(tmp_path):
    (path := tmp_path / "u.TXT").write_text("% u  t  x  error\n  1.5  2  3  small\n  4  5  6  large\n")
    reference = load_reference(path, ["x", "t"], ["u"])
    assert (reference.x.tolist(), reference.y.tolist()) == ([[3, 2], [6, 5]], [[1.5], [4]])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.tuples(*[st.floats(-1e30, 1e30)] * 2, st.text('ab ,;"\n#é')), min_size=1, max_size=3),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    grouped=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_saves_comes_back_exactly(load, rows, separator, mark, grouped, quoting):
    marks = str.maketrans(",.", ".," if mark == "," else ",.")
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerow(["a", "power", "note"])
    for *numbers, note in rows:
        writer.writerow([*(format(value, "," * grouped).translate(marks) for value in numbers), note])
    data = load(text.getvalue(), inputs=["a"], decimal=mark)
    assert np.hstack([data.train.x, data.train.y]).tolist() == [[a, power] for a, power, _ in rows]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    form=st.sampled_from(sorted(SAME_TABLE)),
    edits=st.lists(
        st.tuples(st.integers(0, 200), st.text(' \t\n",.;_-e1#\x0c\xa0١', max_size=2)), max_size=3
    ),
    classes=st.sampled_from([None, 3]),
)
def test_a_mangled_table_never_crashes_and_both_ways_of_splitting_agree(load, form, edits, classes):
    text = SAME_TABLE[form] if classes is None else SAME_TABLE[form].replace("25", "x").replace("27", "y")
    for place, insert in edits:
        place %= len(text)
        text = text[:place] + insert + text[place + 1 :]

    def outcome(text):
        with suppress(InputError):
            data = load(text, classes=classes)
            return data.train.x.tolist(), data.train.y.tolist(), data.output_names

    # A last line of spaces is no full row, so the text is split into cells before pandas sees it.
    assert outcome(text + "\n") == outcome(text + "\n \n")
