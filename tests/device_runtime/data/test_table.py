import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from device_runtime.data.examples import open_records
from device_runtime.data.table import Table
from device_runtime.errors import DataError

CLEAN = "user,age,income,mood\n007,34,1250.5,café\n12,41,-0.25,calm\n"
COLUMNS = ["age", "income"]


def read(text, classes=None):
    table = Table(io.StringIO(text), "t.csv", ["mood", "user"])
    fields = table.identifiers("user"), table.feature("x", COLUMNS), table.label("mood", classes)
    return [field.values.tolist() for field in fields]


SAME = {
    "clean": CLEAN,
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1250.5", '"1250,5"').replace("-0.25", '"-0,25"'),
    "grouped by commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "grouped by points": "user;age;income;mood\n007;34;1.250,5;café\n12;41;-0,25;calm\n",
    "a typeset minus": CLEAN.replace("-", "−"),
    "a loose accent": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "a title": "Survey of mood, by user, in March, as exported, unchecked\n\n" + CLEAN,
    "a title that names columns": "mood, user\n" + CLEAN,
    "a padded title": "Survey,,,\n,,,\n" + CLEAN,
    "a separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "a commented header": "# " + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "stray spaces": CLEAN.replace(",", " ,\u00a0 ").replace("\n", " \n"),
    "all quoted": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "capitals": CLEAN.replace("user,age,income,mood", "User,AGE,Income,Mood"),
    "reordered": "mood,income,user,age\ncafé,1250.5,007,34\ncalm,-0.25,12,41\n",
    "an unused column": 'user,note,age,income,mood\n007,"a, b;\nc",34,1250.5,café\n12,,41,-0.25,calm\n',
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_table_as_people_save_it_reads_like_a_clean_one(text):
    assert read(text) == [["007", "12"], [[34, 1250.5], [41, -0.25]], ["café", "calm"]]


FAULTS = {
    "row 3, column 'age': the cell is a missing value": CLEAN.replace("41", ""),
    "row 5, column 'age': 'NaN' is a missing value": "Title\n\n" + CLEAN.replace("41", "NaN"),
    "row 3, column 'age': '4l' is not a finite number": CLEAN.replace("41", "4l"),
    "row 3, column 'age': '4_1' is not a finite number": CLEAN.replace("41", "4_1"),
    "row 3, column 'age': '1e999' is not a finite number": CLEAN.replace("41", "1e999"),
    "row 3, column 'age': '4,1' is not a finite number": CLEAN.replace("41", '"4,1"'),
    "'4.1' is not a finite number with a decimal comma": "user;age;income;mood\n1;4.1;0,5;a\n1;4,2;0,5;a\n",
    "'old' is not a finite number; ": "user;age;income;mood\n1;old;0,5;calm\n",
    "row 2, column 'mood': 'N/A' is a missing value": CLEAN.replace("café", "N/A"),
    "row 3, column 'user': the cell is a missing value": CLEAN.replace("12,", ","),
    "row 3: the header has 4 cells, but this row has 5": CLEAN.replace("-0.25", "-0,25"),
    "row 3: the header has 4 cells, but this row has 3": CLEAN.replace("41,", ""),
    "row 2: a quote is never closed": CLEAN.replace("café", '"café'),
    "row 2, column 'mood': 'café\\n12,41,-0.25,calm' runs over": CLEAN.replace("café", '"café').strip() + '"',
    "'1,250' could have decimals or thousands": "user\tage\tincome\tmood\n1\t34\t1,250\tcalm\n",
    "'1.250' could have decimals or thousands": "user;age;income;mood\n1;34;1.250;calm\n",
    "no column 'income'; did you mean 'incomes'?": CLEAN.replace("income", "incomes"),
    "columns 2 and 3 are both named 'age'": CLEAN.replace("income", "age"),
    "if there is no header": CLEAN.partition("\n")[2],
    "no rows below its header": CLEAN.partition("\n")[0],
    "separate its columns with commas": CLEAN.replace(",", ":"),
    "is empty": " \n",
    "is neither an npz nor a table": '[{"age": 34, "income": 1.5, "mood": "calm"}]',
}


@pytest.mark.parametrize(("message", "text"), FAULTS.items(), ids=FAULTS)
def test_a_fault_is_named_with_its_place(message, text):
    with pytest.raises(DataError, match=rf"^t\.csv.*{re.escape(message)}"):
        read(text)


def test_one_clear_number_settles_the_decimal_mark_of_the_whole_file():
    assert read("user;age;income;mood\n1;1,250;0,5;a\n")[1] == [[1.25, 0.5]]
    assert read("user;age;income;mood\n1;1.250;0,5;a\n")[1] == [[1250, 0.5]]
    assert read("user;age;income;mood\n1;1.250;0.5;a\n")[1] == [[1.25, 0.5]]


def test_a_slip_among_numeric_labels_does_not_turn_them_into_text():
    text = "user,age,income,mood\n1,1,1,0\n1,1,1,1\n1,1,1,2+\n"
    with pytest.raises(DataError, match=r"row 4, column 'mood': '2\+' .* list them under classes"):
        read(text)
    assert read(text, ["0", "1", "2+"])[2] == ["0", "1", "2+"]


def test_switches_are_numbers():
    assert read("user,age,income,mood\n1,TRUE,false,True\n")[1:] == [[[1, 0]], [1]]


def test_an_unnamed_index_column_is_not_a_feature(caplog):
    table = Table(io.StringIO(",0,1,y\n0,5,6,a\n1,7,8,y\n"), "t.csv", ["y"])
    assert table.columns_besides(["y"]) == ("0", "1")
    assert "column 1 has no name" in caplog.text


@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.text('ab,;"\t|é', min_size=1)), min_size=1),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), (",", ",")]),
)
def test_what_the_csv_module_writes_comes_back(rows, dialect):
    delimiter, mark = dialect
    rows = [(number, f"<{text}>") for number, text in [*rows, (0.5, "last")]]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("a", "y"), *((repr(number).replace(".", mark), text) for number, text in rows)])
    table = Table(io.StringIO(file.getvalue()), "t.csv", ["y"])
    assert list(zip(table.feature("x", ["a"]).values[:, 0], table.label("y", None).values, strict=True)) == rows


@pytest.mark.slow
def test_a_long_table_is_read_whole_and_its_last_row_is_placed():
    text = "a,y\n" + "".join(f"{row}.5,1\n" for row in range(120_000))
    np.testing.assert_array_equal(
        Table(io.StringIO(text), "t.csv", ["y"]).feature("x", ["a"]).values[:, 0], np.arange(120_000) + 0.5
    )
    with pytest.raises(DataError, match="row 120002, column 'a'"):
        Table(io.StringIO(text + "?,1\n"), "t.csv", ["y"]).feature("x", ["a"])


def test_the_reader_is_chosen_by_content(tmp_path):
    (tmp_path / "table.npz").write_text(CLEAN, "utf-16")
    with (tmp_path / "arrays.csv").open("wb") as file:
        np.savez(file, mood=["café", "calm"])
    for name in "table.npz", "arrays.csv":
        assert open_records(tmp_path / name, ["mood"]).label("mood", None).values.tolist() == ["café", "calm"]
