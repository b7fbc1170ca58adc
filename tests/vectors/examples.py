"""Files of examples, and what a job makes of them. The answers are written out here, or are what NumPy was given."""

import base64
import gzip
import io
import pickle
import re

import numpy as np

CLEAN = "user,age,income,mood\n007,34,1250.5,café\n12,41,-0.25,calm\n"
INDEX = {"shape": [], "dtype": "int64", "kind": "index", "class_count": 3, "ignore_index": -100}
BINARY = {"shape": [1], "dtype": "float32", "kind": "binary"}
WEIGHTS = {"shape": [3], "dtype": "float32", "kind": "distribution", "class_count": 3}
AMOUNT = {"shape": [1], "dtype": "float32", "kind": "value"}
PAIR = {"shape": [2]}
A_AND_B = PAIR | {"columns": ["a", "b"]}
FLAGS = BINARY | {"shape": [2], "columns": ["p", "q"]}
TOKENS = {"shape": [2], "dtype": "int64", "limit": 5}
SURVEY = {
    "features": {"x": PAIR | {"columns": ["age", "income"]}},
    "labels": {"mood": INDEX | {"classes": ["calm", "café"]}},
}
X, Y = np.float32([[0, 1], [2, 3], [4, 5]]), np.int64([0, 2, 1])

SAME_AS_CLEAN = {
    "clean": CLEAN,
    "no last line end": CLEAN.strip(),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": f"\ufeff{CLEAN}".encode("utf-16-le"),
    "big-endian UTF-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "Windows-1252": CLEAN.replace("1250", "1’250").encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1250.5", '"1250,5"').replace("-0.25", '"-0,25"'),
    "grouped by commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "grouped by points": "age;income;mood\n34;1.250,5;café\n41;-0,25;calm\n",
    "exponents": CLEAN.replace("1250.5", "+1.2505E3").replace("-0.25", "-.25e0"),
    "full-width digits": CLEAN.replace("41", "\uff14\uff11"),
    "a typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "a loose accent": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "a title": "Survey of mood, by user, in March, as exported, unchecked\n\n" + CLEAN,
    "a title that names columns": "mood, age\n" + CLEAN,
    "a title that starts like a pickle": f"€ earned\n{CLEAN}".encode("cp1252"),
    "a column named like Parquet": CLEAN.replace("user", "PAR1"),
    "a separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "a commented header": "# " + re.sub(r"(?m)^\w+,", "", CLEAN),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "stray spaces": CLEAN.replace(",", " ,\u00a0 ").replace("\n", " \n"),
    "all quoted": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "text after a closing quote": CLEAN.replace("income", '"in"come').replace("calm", '""calm'),
    "capitals": CLEAN.upper(),
    "reordered": "mood,income,age\ncafé,1250.5,34\ncalm,-0.25,41\n",
    "an unused column": 'note,age,income,mood\n"a, ""b"";\nc",34,1250.5,café\n5" tall,41,-0.25,calm\n',
    "an exact name beside a loose one": CLEAN.replace("user", "AGE"),
}

FAULTY_TABLES = {
    "an empty cell": (CLEAN.replace("41", ""), "row 3", "age", "missing"),
    "NaN below a title": ("Title\n\n" + CLEAN.replace("41", "NaN"), "row 5", "age", "NaN"),
    "a slip": (CLEAN.replace("41", "4l"), "row 3", "age", "4l"),
    "hexadecimal": (CLEAN.replace("41", "0x29"), "row 3", "0x29"),
    "an underscore": (CLEAN.replace("41", "4_1"), "row 3", "4_1"),
    "an overflow": (CLEAN.replace("41", "1e999"), "row 3", "1e999"),
    "too large for float32": (CLEAN.replace("-0.25", "1e39"), "row 3", "income", "too large"),
    "the other decimal mark": (CLEAN.replace("41", '"4,1"'), "row 3", "4,1"),
    "decimals or thousands": ("age\tincome\tmood\n34\t1,250\tcalm\n", "row 2", "1,250"),
    "a point between semicolons": ("age;income;mood\n34;1.250;calm\n", "row 2", "1.250"),
    "a missing label": (CLEAN.replace("café", "N/A"), "row 2", "mood", "missing"),
    "an unknown label": (CLEAN.replace("calm", "glum"), "row 3", "mood", "glum"),
    "a long row": (CLEAN.replace("-0.25", "-0,25"), "row 3", "4 cells"),
    "a short row": (CLEAN.replace("41,", ""), "row 3", "4 cells"),
    "an open quote": (CLEAN.replace("café", '"caf""é'), "row 2", "quote"),
    "a stray quote": (CLEAN.replace("café", '"café').strip() + '"', "row 2", "quote"),
    "a missing column": (CLEAN.replace("income", "pay"), "no column", "income"),
    "a repeated column": (CLEAN.replace("user", "age"), "columns 1 and 2"),
    "no header": (CLEAN.partition("\n")[2], "no header"),
    "no rows": (CLEAN.partition("\n")[0], "no rows"),
    "no separator": (CLEAN.replace(",", ":"), "commas"),
    "nothing": (" \n", "empty"),
    "binary": (bytes(range(1, 9)) + bytes(8), "damaged"),
    "UTF-16 with no mark": (CLEAN.encode("utf-16-le"), "UTF-8"),
    "another code page": (CLEAN.replace("007", "Åsa").encode("mac_roman"), "UTF-8"),
    "gzip": (gzip.compress(b"", mtime=0), "gzip"),
    "a pickle": (pickle.dumps([], protocol=4), "pickle"),
}


def make():
    return {
        "read": [*_tables(), *_arrays(), *_labels(), *_several_labels()],
        "refused": [*_faulty_tables(), *_faulty_arrays()],
    }


def _tables():
    for name, content in SAME_AS_CLEAN.items():
        yield _read(name, content, SURVEY, [1, 0], x=np.float32([[34, 1250.5], [41, -0.25]]))
    for row, x in {"1,250;0,5": [1.25, 0.5], "1.250;0,5": [1250, 0.5], "1.250;0.5": [1.25, 0.5]}.items():
        yield _read(f"one clear number settles {row}", f"a;b;y\n{row};2\n", _job(A_AND_B), [2], x=np.float32([x]))
    yield _read("switches", "a,b,y\nTRUE,false,True\n", _job(A_AND_B), [1], x=np.float32([[1, 0]]))
    x = np.float32([[1, 0], [1, 1], [2, 1]])
    yield _read("a sum by chance", "a,b,y\n1,0,0\n1,1,1\n2,1,1\n", _job(A_AND_B), [0, 1, 1], x=x)
    single = {"shape": [1]}
    yield _read("the only column, beside an unnamed index", ",0,y\n0,5,2\n", _job(single), [2], x=np.float32([[5]]))
    job = _job() | {"features": {"a": single, "b": single}}
    yield _read("inputs of one value", "B,y,note,a\n6,2,?,5\n", job, [2], a=np.float32([[5]]), b=np.float32([[6]]))
    folded = _job({"shape": [2, 2], "columns": list("abcd")})
    yield _read("columns folded", "d,c,y,b,a\n4,3,0,2,1\n", folded, [0], x=np.float32([[[1, 2], [3, 4]]]))
    job = _job(A_AND_B, classes=["1", "NA", "2+"])
    yield _read("classes that look amiss", "a,b,y\n0,1,2+\n2,3,NA\n4,5,1.0\n", job, [2, 1, 0], x=X)
    job = _job(A_AND_B, classes=["a b", '"a" b', '"a"'])
    yield _read("classes with quotes", 'a,b,y\n0,1,"""a"""\n2,3,"""a"" b"\n4,5,"a" b\n', job, [2, 1, 0], x=X)


def _arrays():
    for dtype in "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", ">i2", ">f8":
        x = X * 50 if "u" in dtype else X - 3
        yield _read(f"dtype {dtype}", _npz(x=x.astype(dtype), y=Y.astype(dtype)), _job(), Y, x=x)
    halves = np.float16([[6e-8, -65504], [0.1, 6.2e-5], [1, -1 / 3]])
    yield _read("the range of float16", _npz(x=halves, y=Y), _job(), Y, x=np.float32(halves))
    yield _read("compressed", _npz(np.savez_compressed, x=X, y=Y), _job(), Y, x=X)
    yield _read("unused objects", _npz(x=X, y=Y, notes=np.array([{}])), _job(), Y, x=X)
    cube = np.arange(24, dtype=np.float32).reshape(3, 2, 4)
    yield _read("Fortran's order", _npz(x=np.asfortranarray(cube), y=Y), _job({"shape": [2, 4]}), Y, x=cube)
    yield _read("flattened", _npz(x=cube, y=Y), _job({"shape": [8]}), Y, x=cube.reshape(3, 8))
    yield _read("an axis of 1", _npz(x=cube, y=Y), _job({"shape": [1, 2, 4]}), Y, x=cube[:, None])
    ids, mask = np.int64([[2**53 - 1, -(2**40)]]), np.array([[True, False]])
    job = _job() | {"features": {"ids": PAIR | {"dtype": "int64"}, "mask": PAIR | {"dtype": "bool"}, "x": TOKENS}}
    file = _npz(ids=ids, mask=mask, x=[[4.0, 0.0]], y=[1])
    yield _read("several features", file, job, [1], ids=ids, mask=mask, x=np.int64([[4, 0]]))


def _labels():
    for name, stored, label, classes, expected in (
        ("text", ["b", "É ", "\N{CAT}"], INDEX, ["\N{CAT}", "b", "é"], [1, 2, 0]),
        ("big-endian text", np.array(["b", "ab"], ">U2"), INDEX, ["ab", "b"], [1, 0]),
        ("bytes", ["é".encode(), b"b"], INDEX, ["b", "é"], [1, 0]),
        ("classes that differ in case", ["a", "A"], INDEX, ["A", "a"], [1, 0]),
        ("numbers for named classes", [1, 0], INDEX, ["cat", "dog"], [1, 0]),
        ("classes that are numbers", np.float32([30, 0.1]), INDEX, ["0.1", "20", "30"], [2, 0]),
        ("the ignored index", [[1], [-100]], INDEX, None, [1, -100]),
        ("true and false", [True, False], BINARY, None, [[1], [0]]),
        ("two classes for one output", [-1, 1], BINARY, ["-1", "1"], [[0], [1]]),
        ("one-hot", [2, 0], WEIGHTS, None, [[0, 0, 1], [1, 0, 0]]),
        ("one-hot first", [[2, 0]], WEIGHTS | {"shape": [3, 2]}, None, [[[0, 1], [0, 0], [1, 0]]]),
        ("one-hot last", [[2, 0]], WEIGHTS | {"shape": [2, 3], "class_axis": -1}, None, [[[0, 0, 1], [1, 0, 0]]]),
        ("weights", [[0.5, 0.25, 0.25]], WEIGHTS, None, [[0.5, 0.25, 0.25]]),
        ("amounts", [-7, 3], AMOUNT, None, [[-7], [3]]),
        ("whole numbers", [-7, 2**40], AMOUNT | {"dtype": "int64"}, None, [[-7], [2**40]]),
        ("text for whole numbers", ["b", "a"], AMOUNT | {"dtype": "int64"}, ["a", "b"], [[1], [0]]),
    ):
        x = X[: len(stored)]
        yield _read(f"labels: {name}", _npz(x=x, y=stored), _job(PAIR, label, classes), expected, x=x)


def _several_labels():
    job, flags, x = _job(A_AND_B, FLAGS), [[0, 1], [1, 1]], X[:2]
    yield _read("label columns", "q,a,b,P,y\n1,0,1,0,7\n1,2,3,1,7\n", job, flags, x=x)
    yield _read("label columns as arrays", _npz(x=x, p=[0, 1], q=[[True], [True]], y=x), job, flags, x=x)
    yield _read("one array in place of label columns", _npz(x=x, y=flags), job, flags, x=x)
    worded = _job(A_AND_B, FLAGS, ["no", "yes"])
    yield _read("label columns of text", "a,b,p,q\n0,1,no,Yes\n2,3,yes,yes\n", worded, flags, x=x)
    yield _read("no label", "b,a\n1,0\n3,2\n", job | {"labels": {}}, None, x=x)
    labels = {"mood": INDEX | {"classes": ["calm", "glum"]}, "place": INDEX | {"classes": ["out", "home"]}}
    content = "place,a,b,mood\nhome,0,1,glum\nout,2,3,calm\n"
    yield _read("two labels, each with its classes", content, job | {"labels": labels}, [1, 0], x=x)


def _faulty_tables():
    for name, (content, *mentions) in FAULTY_TABLES.items():
        yield _refused(name, content, SURVEY, *mentions)
    yield _refused("a word among numeric labels", "a,b,y\n1,1,0\n1,1,1\n1,1,2+\n", _job(A_AND_B), "row 4", "2+")
    flags = _job(A_AND_B, FLAGS)
    yield _refused("a label column that is missing", "a,b,p,y\n1,1,0,1\n", flags, "no column", "q")
    yield _refused("a label column out of range", "a,b,p,q\n1,1,0,1\n1,1,0,2\n", flags, "row 3", "q", "0 to 1")
    yield _refused("label columns of text and numbers", "a,b,p,q\n1,1,0,yes\n", flags, "q", "text", "alike")
    amounts = "name,a,b,y\nu,1.1,-2,7\nv,1.2,2,8\nw,1.3,0,9\nTotal,3.6,0,24\n"
    yield _refused("a row of totals", amounts, _job(A_AND_B, AMOUNT), "row 5", "totals")
    yield _refused("columns that the job does not name", "a,b,y\n1,1,0\n", _job(), "npz", "inputs.x.columns")
    yield _refused("two columns for one value", "a,b,y\n1,1,0\n", _job({"shape": [1]}), "no column", "x")
    yield _refused("a table for two features", "a,b,y\n1,1,0\n", _job() | {"features": {"a": PAIR, "b": PAIR}}, "npz")


def _faulty_arrays():
    for name, changed, job, *mentions in (
        ("fewer rows", {"x": X[:2]}, _job(), "2 rows"),
        ("no examples", {"x": X[:0], "y": Y[:0]}, _job(), "no examples"),
        ("NaN", {"x": np.where(X == 5, np.nan, X)}, _job(), "row 2"),
        ("infinity in float16", {"x": np.float16(np.where(X == 2, np.inf, X))}, _job(), "row 1"),
        ("text for a feature", {"x": ["a", "b", "c"]}, _job(), "text"),
        ("complex numbers", {"x": X + 1j}, _job(), "numbers"),
        ("objects", {"y": np.array([0, 1, None])}, _job(), "Python objects"),
        ("swapped axes", {"x": np.zeros((3, 3, 2))}, _job({"shape": [2, 3]}), "[3, 2]", "[2, 3]"),
        ("an id past the embedding", {}, _job(TOKENS), "row 2", "0 to 4"),
        ("a fraction for an id", {"x": X / 2}, _job(TOKENS), "row 0", "0.5"),
        ("an id past int64", {"x": np.uint64(X) << 63}, _job(PAIR | {"dtype": "int64"}), "row 0", str(2**63)),
        ("2 for a switch", {}, _job(PAIR | {"dtype": "bool"}), "row 1", "0 or 1"),
        ("a class past the last", {"y": Y + 1}, _job(), "row 1", "0 to 2"),
        ("a fraction for a class", {"y": Y / 2}, _job(), "row 2", "0.5"),
        ("a target above 1", {}, _job(PAIR, BINARY), "row 1", "0 to 1"),
        ("text without classes", {"y": ["a", "b", "c"]}, _job(), "text"),
        ("empty text", {"y": ["a", "", "a"]}, _job(classes=["a"]), "row 1", "empty"),
        ("a label between two classes", {"y": ["ab", "Ab", "AB"]}, _job(classes=["ab", "Ab"]), "row 2", "AB"),
        ("another numbering", {"classes": list("bac")}, _job(classes=list("abc")), "numbered"),
    ):
        yield _refused(name, _npz(**{"x": X, "y": Y} | changed), job, *mentions)
    whole = _npz(x=X, y=Y)
    yield _refused("a missing array", _npz(X=X, y=Y), _job(), "no array", "X")
    yield _refused("an empty zip", _npz(), _job(), "no arrays")
    yield _refused("a zip cut short", whole[:-30], _job(), "damaged")
    yield _refused("a wrong checksum", whole.replace(X.tobytes(), (X + 1).tobytes()), _job(), "damaged")


def _job(feature=PAIR, label=INDEX, classes=None):
    return {"features": {"x": feature}, "labels": {"y": label | {"classes": classes}}}


def _npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def _case(name, content, manifest):
    file = {"text": content} if isinstance(content, str) else {"base64": base64.b64encode(content).decode()}
    return {"name": name, "manifest": manifest, **file}


def _read(name, content, manifest, label, **features):
    labels = {key: np.array(label, spec["dtype"]) for key, spec in manifest["labels"].items()}
    expected = {"features": features, "labels": labels}
    return _case(name, content, manifest) | {"expected": expected}


def _refused(name, content, manifest, *mentions):
    return _case(name, content, manifest) | {"mentions": mentions}
