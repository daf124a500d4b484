import csv
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.convert.helpers import assert_rows_equal, convert_text, read_rows, read_serialized_features, to_float32
from tests.support import save_records, serialize_example
from tfrex import Field
from tfrex.convert import ConvertError, convert
from tfrex.convert.csv import chunks

CLEAN = 'name,zip,count,price\nZoë,02134,3,1.5\n"Li, Bo",90210,,20.25\nNA,10001,9007199254740993,-0.5\n'
ROWS = [
    {"name": "Zoë".encode(), "zip": b"02134", "count": 3, "price": 1.5},
    {"name": b"Li, Bo", "zip": b"90210", "price": 20.25},
    {"name": b"NA", "zip": b"10001", "count": 9007199254740993, "price": -0.5},
]
SEMICOLONS = CLEAN.replace(",", ";").replace('"Li; Bo"', "Li, Bo")
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n,\n"),
    "title": "Sales\n\n" + CLEAN,
    "padded title": "Sales;;;\nExported:;2024;;\n;;;\n" + SEMICOLONS,
    "units": CLEAN.replace("price\n", "price\n,,pcs,\u20ac\n"),
    "units in brackets": CLEAN.replace("price\n", "price\n-,[code],[per day],(net)\n"),
    "totals": CLEAN + "TOTAL:,,,21.25\r\n,,,\n\n",
    "totals with decimal commas": SEMICOLONS.replace(".", ",") + '"Summe";;;21,25',
    "empty last column": CLEAN.replace("\n", ",\n"),
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "all quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in csv.reader(CLEAN.splitlines())),
}


def convert_csv(directory, text, **options):
    return convert_text(directory, "in.csv", text, **options)


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_every_way_to_save_gives_the_clean_result(tmp_path, text):
    assert_rows_equal(convert_csv(tmp_path, text)[0], ROWS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(tmp_path, encoding):
    with pytest.raises(ConvertError, match="encoding="):
        convert_csv(tmp_path, CLEAN.encode(encoding))
    assert_rows_equal(convert_csv(tmp_path, CLEAN.encode(encoding), encoding=encoding)[0], ROWS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "-3", "+4", "\u22125"], [1, 2, -3, 4, -5]),
        (["9223372036854775807", "-9223372036854775808"], [(1 << 63) - 1, -(1 << 63)]),
        (["1", "9223372036854775808"], None),
        (["1", "12345678901234567890123"], None),
        (["1.5", "007"], None),
        (["+4915112345678"], None),
        (["1", "NA"], None),
        (["1", "None", "-"], None),
        (["1", "2\n3"], None),
        (['["\xff"]', '["a'], None),
        (["Nan", "inf"], None),
        (["0x1f", "1"], None),
        (["2024-01-02", "01/02/2024"], None),
        (["10.100.200.100"], None),
        (["$1.50", "15%"], None),
        (["[1]", "[see above]"], None),
        (["[1]", '["a"]'], None),
        (["1", "2.5", "1e3", ".5", "-inf"], [1.0, 2.5, 1000.0, 0.5, -math.inf]),
        (["1.0", "2.0"], [1.0, 2.0]),
        (["1.0", "123456789.0", "9007199254740993.0"], [1, 123456789, 9007199254740993]),
        (["1.234"], [to_float32(1.234)]),
        (["1,234.5", "7"], [1234.5, 7.0]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["(1,000.50)", "2.5-", "\uff11\uff0e\uff15"], [-1000.5, -2.5, 1.5]),
        (["(415)", "(1,2)"], None),
        (["a\0", "b"], None),
        (["TRUE", "false"], [1, 0]),
        (["[1, 2]", "[]", "[0.5]"], [[1.0, 2.0], [], 0.5]),
    ],
    ids=repr,
)
def test_a_columns_type(tmp_path, cells, expected):
    """None stands for the cells as they are."""
    actual, _ = convert_csv(tmp_path, "k,x\n" + "".join('k,"{}"\n'.format(cell.replace('"', '""')) for cell in cells))
    assert_rows_equal(actual, [{"k": b"k", "x": value} for value in expected or map(str.encode, cells)])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_CHUNK_BYTES", 1024)


@pytest.mark.usefixtures("small_chunks")
def test_types_come_from_the_whole_file(tmp_path):
    actual, result = convert_csv(tmp_path, "a,b,c,d\n" + "1,1,,16777217\n" * 500 + "2.5,lost,3,0.5\n")
    assert_rows_equal(
        [actual[0], actual[-1]], [{"a": 1.0, "b": b"1", "d": 16777216.0}, {"a": 2.5, "b": b"lost", "c": 3, "d": 0.5}]
    )
    assert result.rounded == ["d"]
    assert "'b' is stored as text, since line 502 holds 'lost'" in result.notes[0]


@pytest.mark.usefixtures("small_chunks")
def test_cells_of_many_lines_cross_chunks(tmp_path):
    texts = ['a "b",\r\n' * (number * 7 % 400) + "." for number in range(60)]
    text = "size,text\n" + "".join('5" disk,"{}"\n'.format(text.replace('"', '""')) for text in texts)
    assert convert_csv(tmp_path, text)[0] == [{"size": b'5" disk', "text": text.encode()} for text in texts]
    with pytest.raises(ConvertError, match=f"line {text.count(chr(10)) + 1}: the header has 2 cells"):
        convert_csv(tmp_path, text + "1,2,3\n")


def test_only_lost_digits_count_as_rounding(tmp_path):
    _, result = convert_csv(tmp_path, "a,b,c,d,e\n0.1,3.14159265358979,19.99,1234567.89,1e-60\n0.33333334,1,1e-7,1,1\n")
    assert result.rounded == ["b", "d", "e"]
    assert "'b', 'd', 'e'" in result.notes[-1]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        (
            "a;b\nx;1,234\n",
            "line 2, column 'b': '1,234' may have",
            {"decimal": ","},
            {"a": b"x", "b": to_float32(1.234)},
        ),
        ("a;b\nx;1.234\n", "line 2, column 'b': '1.234' may have", {"decimal": ","}, {"a": b"x", "b": 1234}),
        ('a,b\nx,"1,234"\n', "line 2, column 'b'", {"decimal": "."}, {"a": b"x", "b": 1234}),
        ("Title\na,b\nx,y\n", "line 1.*skip_rows=1", {"skip_rows": 1}, {"a": b"x", "b": b"y"}),
        ("price\n1,5\n2,5\n", "only column", {"delimiter": ";"}, {"price": 1.5}),
        ('w,x\n1.250,"8,20"\n2.125,"8,2"\n', "line 2, column 'x'.*list", {"decimal": "."}, {"w": 1.25, "x": b"8,20"}),
        ("k\tx\na\t3\nb\t8,2\n", "line 3, column 'x'.*list", {"decimal": "."}, {"k": b"a", "x": b"3"}),
        ('k,x\na,"1.234,5"\n', "decimal comma", {"decimal": ","}, {"k": b"a", "x": 1234.5}),
        ("a;b\n0,5;1.234\n", "column 'b'.*thousands", {"decimal": ","}, {"a": 0.5, "b": 1234}),
        ('a,b\n0.5,"100,200"\n', "column 'b'.*thousands", {"overrides": {"b": "string"}}, {"a": 0.5, "b": b"100,200"}),
        ("w;x\n0.5;8,20\n", "column 'x'.*list", {"decimal": "."}, {"w": 0.5, "x": b"8,20"}),
        ("1,NA,foo\n2,3,bar\n", "no header", {"names": list("abc")}, {"a": 1, "b": b"NA", "c": b"foo"}),
        ("0,1\n5,7\n", "no header", {"names": ["a", "b"]}, {"a": 0, "b": 1}),
        ("1990,2005\n", "no header", {"names": ["a", "b"]}, {"a": 1990, "b": 2005}),
        ("x,true\ny,false\n", "no header", {"names": ["a", "b"]}, {"a": b"x", "b": 1}),
        ("9.jpg,cat\n10.jpg,dog\n", "no header", {"names": ["a", "b"]}, {"a": b"9.jpg", "b": b"cat"}),
        ("k,2019,2020\nx,1,2\n", "skip_rows=0", {"skip_rows": 0}, {"k": b"x", "2019": 1, "2020": 2}),
        ("k,x\na,'@user\n", "line 2, column 'x'", {"formula_escapes": "keep"}, {"k": b"a", "x": b"'@user"}),
        ("k,'=x\na,b\n", "line 1.*formula_escapes=", {"formula_escapes": "strip"}, {"k": b"a", "=x": b"b"}),
        ('t\ty\n"A.\t1\nB.\t0\nC."\t1\n', "line 2.*quoting=", {"quoting": "none"}, {"t": b'"A.', "y": 1}),
        ('y\tt\n1\t"A.\n0\tB."\n', "line 2.*quoting=", {"quoting": "csv"}, {"t": b"A.\n0\tB.", "y": 1}),
        ('t\ty\n"A"\t1\n5" disk\t0\n', "line 2.*quoting=", {"quoting": "none"}, {"t": b'"A"', "y": 1}),
        ('t\ty\n"A" b\t1\n', "line 2.*quoting=", {"quoting": "none"}, {"t": b'"A" b', "y": 1}),
        ("5.5,x\n4.5,y\n", "line 1.*no header", {"names": ["a", "b"]}, {"a": 5.5, "b": b"x"}),
        ("k,10\nx,1\n", "skip_rows=0", {"skip_rows": 0}, {"k": b"x", "10": 1}),
    ],
)
def test_ambiguity_is_an_error_that_an_option_resolves(tmp_path, text, message, options, expected):
    with pytest.raises(ConvertError, match=message):
        convert_csv(tmp_path, text)
    assert_rows_equal(convert_csv(tmp_path, text, **options)[0][:1], [expected])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("shards", [None, 1], ids=["one pass", "two passes"])
def test_a_row_of_totals_changes_no_type(tmp_path, shards):
    (tmp_path / "in.csv").write_text("id,n,share\n" + "7,2,1\n" * 500 + "Total,1000,0.5\n" + ",,\n" * 500)
    result = convert(tmp_path / "in.csv", tmp_path / "out", shards=shards)
    assert_rows_equal(read_rows(result.paths[0]), [{"id": 7, "n": 2, "share": 1}] * 500)
    assert result.notes == [f"{tmp_path / 'in.csv'}: skipped the totals on line 502"]


@pytest.mark.parametrize(
    "text",
    [
        "sex,n\nTotal,5\nf,2\nTotal,7\n",
        "word,kind\nall,x\ntotal,y\n",
        "word,n\nsum,3\n",
        "word,n\na,3\ntotal war,3\n",
        'word,n\nb,3\n"a\ntotal",3\n',
        "name,n\nAnn,unknown\nBo,3\nCy,4\n",
        "a,b\nNA,NaN\n1,3\n2,4\n",
    ],
)
def test_rows_that_only_look_like_units_or_totals_are_records(tmp_path, text):
    assert len(convert_csv(tmp_path, text)[0]) == len(list(csv.reader(text.splitlines(keepends=True)))) - 1


@pytest.mark.parametrize(
    ("text", "line"), [("firm,n\nShell,2\nTotal,5\n", 3), ("firm,n\n,barrels\nShell,2\n", 2)], ids=["totals", "units"]
)
def test_an_ambiguous_row_is_left_to_the_user(tmp_path, text, line):
    with pytest.raises(ConvertError, match=f"line {line}: .*extra_rows="):
        convert_csv(tmp_path, text)
    assert_rows_equal(convert_csv(tmp_path, text, extra_rows="skip")[0], [{"firm": b"Shell", "n": 2}])
    assert len(convert_csv(tmp_path, text, extra_rows="keep")[0]) == 2


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("early", "late", "first", "last"),
    [
        ("1", "007", b"1", b"007"),
        ("1.0", "123456789.0", 1, 123456789),
        ("123456789.0", "0.5", to_float32(123456789), 0.5),
        ("1e39", "y", b"1e39", b"y"),
        ("[1]", "[0.5]", 1.0, 0.5),
        ("[1]", '[""a""]', b"[1]", b'["a"]'),
    ],
)
def test_a_late_cell_changes_the_early_ones(tmp_path, early, late, first, last):
    actual, _ = convert_csv(tmp_path, "k,x\n" + f'k,"{early}"\n' * 500 + f'k,"{late}"\n')
    assert_rows_equal(actual, [{"k": b"k", "x": value} for value in [first] * 500 + [last]])


def test_an_error_among_small_files_names_its_own(tmp_path):
    for name, text in {"1": "a,b\n1,2", "2": "a,b\n,\n3,4\n5,1e39\n", "3": "a,b\n6,7\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    with pytest.raises(ConvertError, match=r"2\.csv, line 4, column 'b'"):
        convert(tmp_path / "*.csv", tmp_path / "out")


def test_a_record_with_no_features_round_trips(tmp_path):
    source = save_records(
        tmp_path / "in",
        [serialize_example(), serialize_example(a=[1], b=[b"x"]), serialize_example(b=[b"y"]), serialize_example()],
    )
    convert(source, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'a,b\n"",\n1,x\n,y\n"",\n'
    convert(tmp_path / "out.csv", tmp_path / "back")
    assert read_serialized_features(tmp_path / "back") == read_serialized_features(source)
    assert convert_csv(tmp_path, '"a","b"\n"",""\n,\n')[0] == []


def test_other_columns_confirm_a_decimal_mark(tmp_path):
    assert_rows_equal(convert_csv(tmp_path, "a;b\n0,5;1,250\n")[0], [{"a": 0.5, "b": 1.25}])
    assert_rows_equal(convert_csv(tmp_path, "a;b\n0.5;1.250\n")[0], [{"a": 0.5, "b": 1.25}])


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [("1,234.5", {}, 1234.5), ("1.234,5", {}, 1234.5), ("1'000", {}, 1000), ("1.234", {"decimal": ","}, 1234)],
)
def test_removed_separators_are_reported(tmp_path, cell, options, expected):
    actual, result = convert_csv(tmp_path, f"a;b\n7;{cell}\n", **options)
    assert_rows_equal(actual, [{"a": 7, "b": expected}])
    assert "removed thousands separators from 'b'" in result.notes


def test_a_quoted_tsv_needs_no_option(tmp_path):
    texts = ["two\nlines", 'a "quote"', "a\ttab"]
    with open(tmp_path / "in.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([("text", "y"), *((text, 1) for text in texts)])
    convert(tmp_path / "in.tsv", tmp_path / "out")
    assert read_rows(tmp_path / "out") == [{"text": text.encode(), "y": 1} for text in texts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,x\n2,y\n3\n", "line 4: the header has 2 cells, but this row has 1"),
        ("a,b\n1,x,\n2,y,\n", "line 2.*ends in a delimiter"),
        ('a,b\n1,"oops\n2,x\n3,y\n', "line 2: the quote"),
        ('a,b\n1,x\n2,"oops\n3,"y"\n', "line 3: the quote"),
        ('a,b\n1,"Hi" she said\n', "line 2: the quote"),
        ("a,a\n1,2\n", "line 1, column 'a': two columns"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3: the header comes again"),
        ("a,b\n\n,\nx,1.5\nx,1e39\n", "line 5, column 'b': 1e\\+39 is too large"),
        ("a,b\nx,1e999\n", "line 2, column 'b': a number is too large"),
        ("", "empty"),
        (b"PK\x03\x04\x14\0\0\0\xff\xfe", "workbook"),
        (b"a,b\n1,x\n2,\xe9\n", "line 3: it is not utf-8"),
    ],
)
def test_bad_files_are_explained_and_leave_nothing(tmp_path, text, message):
    with pytest.raises(ConvertError, match=message):
        convert_csv(tmp_path, text)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_options(tmp_path):
    text = 'a,b,c,d,e\n1,?,0.1,"[1,2]",x\n2,3,0.2,[3],y\n'
    overrides = {"a": "string", "c": Field("float64", encoding="raw"), "d": Field("float32", (None,))}
    actual, result = convert_csv(tmp_path, text, overrides=overrides, missing=["?"], columns=["a", "b", "c", "d"])
    raw = [np.float64(value).tobytes() for value in (0.1, 0.2)]
    assert_rows_equal(actual, [{"a": b"1", "c": raw[0], "d": [1.0, 2.0]}, {"a": b"2", "b": 3, "c": raw[1], "d": 3.0}])
    assert not result.notes
    with pytest.raises(ConvertError, match=r"line 2, column 'b': expected an integer.*'\?'"):
        convert_csv(tmp_path, text, overrides={"b": "int64"})
    with pytest.raises(ConvertError, match="did you mean 'a'"):
        convert_csv(tmp_path, text, overrides={"A": "string"})


def test_a_pandas_index_and_a_single_column(tmp_path):
    assert_rows_equal(
        convert_csv(tmp_path, ",a\n0,x\n1,y\n")[0], [{"column_1": 0, "a": b"x"}, {"column_1": 1, "a": b"y"}]
    )
    assert_rows_equal(convert_csv(tmp_path, 'a\n1\n""\n\n2\n')[0], [{"a": 1}, {}, {"a": 2}])
    assert convert_csv(tmp_path, "a,b\n")[0] == []


def test_several_files_share_their_types(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,x\n")
    (tmp_path / "2.csv").write_text("b;a\ny;2.5\n")
    convert(tmp_path / "*.csv", tmp_path / "out")
    assert_rows_equal(read_rows(tmp_path / "out"), [{"a": 1.0, "b": b"x"}, {"a": 2.5, "b": b"y"}])


def test_output_is_plain_where_it_can_be(tmp_path):
    first = serialize_example(n=[-1], x=[1.0], s=[b'a,"b"'], v=[1, 2], b=[b"\xff"], lists={"t": [[0.5]]})
    convert(
        save_records(tmp_path / "in", [first, serialize_example(x=[math.nan], v=[3], n=None)]), tmp_path / "out.csv"
    )
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["b", "n", "s", "t", "v", "x"],
        ['{"$base64":"/w=="}', "-1", 'a,"b"', '{"$steps":[0.5]}', "[1,2]", "1.0"],
        ["", "", "", "", "[3]", "NaN"],
    ]
    convert(tmp_path / "out.csv", tmp_path / "back")
    assert read_serialized_features(tmp_path / "back") == read_serialized_features(
        save_records(tmp_path / "expected", [first, serialize_example(x=[math.nan], v=[3])])
    )


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_formulas_stay_text_and_round_trip(tmp_path, name):
    texts = ["=1+1", "+SUM(A1)", "-2", "@x", "\t=1", "\r=1", " =1", "'=1", "''-", "\uff1d1", "a;=1", "'tis"]
    source = save_records(tmp_path / "in", [serialize_example({"=name": [text.encode()], "n": [-5]}) for text in texts])
    convert(source, tmp_path / name)
    with open(tmp_path / name, newline="", encoding="utf-8") as file:
        table = list(csv.reader(file, delimiter="\t" if "tsv" in name else ","))
    assert table == [["'=name", "n"], *([f"'{text}", "-5"] for text in texts[:-2]), ["a;=1", "-5"], ["'tis", "-5"]]
    convert(tmp_path / name, tmp_path / "back", formula_escapes="strip")
    assert read_serialized_features(tmp_path / "back") == read_serialized_features(source)


texts = st.text(" ,;\"'=\t\r\n\x1b\0\ufeffa1é[", min_size=1).map(str.encode) | st.just(b'{"$base64":"AA=="}')


@settings(max_examples=80)
@given(st.lists(texts | st.binary(min_size=1), min_size=1, max_size=5), st.booleans())
def test_any_text_round_trips(tmp_path_factory, values, is_alone):
    directory = tmp_path_factory.mktemp("text")
    source = save_records(
        directory / "in", [serialize_example(s=[value], **{} if is_alone else {"n": [1]}) for value in [*values, b"z"]]
    )
    convert(source, directory / "out.csv")
    convert(directory / "out.csv", directory / "back", formula_escapes="strip")
    assert read_serialized_features(directory / "back") == read_serialized_features(source)
