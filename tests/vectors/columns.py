"""Raw records and their encodings, and holdouts by time.

Keys, places and times are worked by hand. Logarithms are in 40 digits, and the calendar is the standard library's.
"""

import hashlib
import unicodedata
from datetime import datetime
from decimal import Context, Decimal

import numpy as np

_LETTERS = [
    chr(point) for point in (*range(0xC0, 0x2B0), *range(0x386, 0x482), *range(0x48A, 0x530), *range(0x1E00, 0x1FBD))
]

KEYS = [
    ("spaces and case", "\ufeff  New\t\u00a0YORK\u3000", "new york"),
    ("an accent as two characters", "SA\u0303O Tome\u0301", "s\u00e3o tom\u00e9"),
    ("full width", "\uff22\uff32", "br"),
    (
        "a final sigma",
        "\u039f\u0394\u039f\u03a3 \u03bf\u03b4\u03bf\u03c2",
        "\u03bf\u03b4\u03bf\u03c3 \u03bf\u03b4\u03bf\u03c3",
    ),
    ("Turkish capitals", "I\u0130", "ii\u0307"),
    ("a sharp s", "Stra\u00dfe", "stra\u00dfe"),
    ("Georgian, whose case is newer than some phones", "\u1c90", "\u1c90"),
    ("a picture", "\U0001f600", "\U0001f600"),
    ("a whole number", 7, "7"),
    ("a whole float", -7.0, "-7"),
    ("negative zero", -0.0, "0"),
    ("a huge float", 1e22, "1" + "0" * 22),
    ("a fraction", 0.1, "0.1"),
    ("a fraction that was float32", float(np.float32(-2.7)), "-2.7"),
    ("a tie in the fifth decimal", 0.03125, "0.0313"),
    ("a fraction that rounds to a whole", 9.99999, "10"),
    ("a switch", True, "1"),
    ("a switch as text", "FALSE", "0"),
    ("zeros around a number", "007.00", "7"),
    ("a decimal comma", "1,5", "1.5"),
    ("a comma that may group thousands", "1,000", "1,000"),
    ("a version", "3.10", "3.10"),
    ("other digits", "\u0667", "\u0667"),
]


def make():
    letters = " ".join(each for each in _LETTERS if each.isupper() and unicodedata.is_normalized("NFKC", each))
    keys = [*KEYS, ("every capital", letters, " ".join(each.lower() for each in letters.split()))]
    return {
        "keys": [{"name": name, "cell": cell, "key": key} for name, cell, key in keys],
        "records": [_numbers(), _logarithms(), _categories(), _ids(), *_dates()],
        "refused": _refused(),
        "holdouts": _holdouts(),
    }


def _number(column, **keys):
    return {"type": "number", "column": column, "log": False, "mean": 0.0, "std": 1.0} | keys


def _date(form, *parts):
    return {"type": "date", "column": "a", "format": form, "parts": parts}


def _case(name, records, **inputs):
    """Each input is its rules, and what they should make."""
    encodings = {key: {"dtype": made.dtype.name, "rules": rules} for key, (rules, made) in inputs.items()}
    expected = {key: made for key, (_, made) in inputs.items()}
    return {"name": name, "encodings": encodings, "records": records, "expected": expected}


def _numbers():
    cells = [39, 0.1, " +1.5E1 ", "-.5", True, -0.0, 1e300, -200, 16777217, "?", "NA", " n/a", "", None]
    plain = np.array([39, 0.1, 15, -0.5, 1, 0, 1e38, -100, 16777216, *[4] * 5], np.float32).astype(np.float64)
    plain[6] = 1e38
    rules = [_number("a", fill=4.0, clip=[-100.0, 1e38], mean=0.3, std=7.0), _number("b")]
    made = np.float32([[(value - 0.3) / 7, 0] for value in plain])
    return _case("numbers, however they are written", [{"a": cell, "B": -0.0} for cell in cells], x=(rules, made))


def _logarithms():
    random, digits = np.random.default_rng(0), Context(prec=40)
    values = np.float32([0, 1, 3, 3e38, *(random.choice([-1, 1], 120) * 10 ** random.uniform(-3, 12, 120))]).tolist()
    logs = [digits.ln(digits.add(1, Decimal(abs(value)))).copy_sign(Decimal(value)) for value in values]
    made = np.float32([[float((log - Decimal("2.5")) / Decimal("0.75"))] for log in logs])
    rule = _number("a", log=True, mean=2.5, std=0.75)
    return _case("logarithms", [{"a": value} for value in values], x=([rule], made))


def _categories():
    rule = {"type": "category", "column": "a", "values": ["BR", "S\u00e3o Tom\u00e9", "7", "NA", "__proto__"]}
    cells = [" br", "SA\u0303O TOME\u0301", 7, "7.0", "NA", "__proto__", "constructor", "unheard of", "?", None]
    places = np.int64([1, 2, 3, 3, 4, 5, 0, 0, 0, 0])
    made = np.hstack([np.full((10, 1), 2), np.eye(6)[places]]).astype(np.float32)
    records = [{"a": cell, "b": 2} for cell in cells]
    return _case("categories", records, x=([_number("b"), rule], made), index=([rule], places))


def _ids():
    def bucket(key, buckets):
        return 1 + int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little") % (buckets - 1) if key else 0

    cells, keys = [*(cell for _, cell, _ in KEYS), "null", None], [*(key for _, _, key in KEYS), "", ""]
    wide, narrow = ({"type": "hash", "column": "a", "buckets": buckets} for buckets in (2**31 - 1, 4))
    places = np.int64([[bucket(key, 2**31 - 1), bucket(key, 4)] for key in keys])
    one_hot = np.eye(4, dtype=np.float32)[places[:, 1]]
    return _case("hashed ids", [{"a": cell} for cell in cells], ids=([wide, narrow], places), x=([narrow], one_hot))


def _dates():
    leap, evening = datetime(2024, 2, 29), datetime(2024, 2, 29, 23, 59)
    written = {
        "ymd": {
            "2024-02-29": leap,
            "2024/2/29 12:05 AM": leap,
            "2024-02-29T23:59:59.999-08:00": evening,
            "2024-02-29 23:59:00 UTC": evening,
            "2023-12-31t12:00pm": datetime(2023, 12, 31, 12),
            "0099-01-01": datetime(99, 1, 1),
            "9999-12-31 23:00Z": datetime(9999, 12, 31, 23),
        },
        "dmy": {"01.02.2024": datetime(2024, 2, 1), "29/2/2024, 23:59": evening, "2024-02-29": leap},
        "mdy": {"01/02/2024": datetime(2024, 1, 2), "2/29/2024 11:59:00\u202fPM": evening},
        "seconds": {1709251199.9: evening, -0.5: datetime(1969, 12, 31, 23), "1709164800": leap, "2024-02-29": leap},
        "milliseconds": {1709251199999: evening, 0: datetime(1970, 1, 1)},
    }
    for form, moments in written.items():
        places = np.int64([*([at.month, at.day, at.isoweekday(), at.hour + 1] for at in moments.values()), [0] * 4])
        years = [*([(at.year - 2020) / 10] for at in moments.values()), [0]]
        yield _case(
            f"dates as {form}",
            [{"a": cell} for cell in (*moments, "?")],
            x=([_date(form, "year", "weekday")], np.hstack([years, np.eye(8)[places[:, 2]]]).astype(np.float32)),
            parts=([_date(form, "month", "day", "weekday", "hour")], places),
        )


def _refused():
    month = _date("ymd", "month")
    cases = {
        "a gap with no fill": (_number("a"), {"a": "?"}),
        "a word for a number": (_number("a", fill=0.0), {"a": "BR"}),
        **{
            f"the number {text}": (_number("a", fill=0.0), {"a": text})
            for text in ("1,5", "0x10", "1f", "1e999", "inf")
        },
        "too large once standardised": (_number("a", std=1e-30), {"a": 1e30}),
        "a list": (_number("a"), {"a": [1, 2]}),
        "a column that no record has": (_number("a", fill=0.0), {"b": 1}),
        **{
            f"the date {text}": (month, {"a": text})
            for text in (
                "2023-02-29",
                "31/01/2024",
                "24-01-31",
                "2024-01-31 24:00",
                "2024-01-31 13:00 pm",
                "0000-01-01",
            )
        },
        "a number for a date, with no unit": (month, {"a": 1709164800}),
        "milliseconds for seconds": (_date("seconds", "month"), {"a": 1709251199999}),
    }
    return [
        {"name": name, "encodings": {"x": {"dtype": "float32", "rules": [rule]}}, "records": [record]}
        for name, (rule, record) in cases.items()
    ]


def _holdouts():
    """Each step is the device's examples at one task, and which of them it holds back. It trains on all the rest."""
    days = [f"2024-01-{day:02}" for day in range(1, 9)]
    cases = {
        "the latest, in any order": [([5, 9.5, 1, 7, 3, 2, 8, 4], [1, 6])],
        "a tie with one that trains": [([1, 2, 3, 4, 5, 6, 6, 7], [7])],
        "one time for all": [([3, 3, 3, 3], [])],
        "missing times": [([None, "?", 1, 2], [3])],
        "no time at all": [([None, None, None, None], [])],
        "a single example": [([1], [])],
        "time zones": [(["2024-01-01 12:00+02:00", "2024-01-01 09:00-03:00", "2024-01-01 11:00Z", days[0]], [1])],
        "later examples arrive": [(days[:4], [3]), (days, [6, 7])],
        "earlier examples arrive": [(days[4:], [3]), (days[4:] + days[:4], [3])],
        "the latest are erased": [(days, [6, 7]), (days[:6], []), ([*days[:6], "2024-02-01"], [6])],
    }
    return [
        {"name": name, "holdout": 0.25, "steps": [{"times": times, "held": held} for times, held in steps]}
        for name, steps in cases.items()
    ]
