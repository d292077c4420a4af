"""CSV and Parquet, as people save them."""

import datetime
import decimal
import json
import math
import os
import subprocess
import sys
from threading import Thread

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import UsageError
from helpers.jobs.cells import read_cell
from helpers.jobs.reading.input_file import InputFile
from tests.jobs.support import read_rows
from tests.support import user

TABLE = 'id,prompt,max_tokens,note\n007,"Café, ""noir""\nau lait",2,\n1e3, Hi,,é\n'
FIELDS = [
    {"id": "007", "prompt": 'Café, "noir"\nau lait', "max_tokens": "2", "note": None},
    {"id": "1e3", "prompt": " Hi", "max_tokens": None, "note": "é"},
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with (tmp_path / name).open("rb") as file:
            return list(InputFile(file, name, {"id", "prompt", "messages", "max_tokens", "schema"}).rows())

    return read


def separated_by(delimiter):
    return TABLE.replace(",", delimiter).replace(f"Café{delimiter}", "Café,")


def parquet(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


SAVED = {
    "plain": TABLE,
    "excel": "\ufeff" + TABLE.replace("\n", "\r\n").replace("\r\nau", "\nau"),
    "semicolons": "sep=;\n" + separated_by(";"),
    "unicode text": separated_by("\t").encode("utf-16"),
    "title and blank rows": "My prompts,,,\n\n" + TABLE.replace("\n1e3", "\n,,,\n\n1e3") + ",,,\n",
    "odd headings": TABLE.replace("id,prompt,max_tokens,note", "ID, Prompt ,Max Tokens,note ,,"),
    "short and long rows": TABLE.replace("2,\n", "2\n").replace("é\n", "é,,\n"),
    "joined files": TABLE.replace("\n1e3", "\n\ufeffid,prompt,max_tokens,note\n1e3"),
}


@pytest.mark.parametrize("name", ["prompts.csv", "stdin"])
@pytest.mark.parametrize("saved", SAVED)
def test_csv_as_people_save_it(read, saved, name):
    assert [row.fields for row in read(SAVED[saved], name)] == FIELDS


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ("prompt\nYes, please; thanks\n", {"prompt": "Yes, please; thanks"}),
        ('id, prompt\n1, "Yes, please"\n', {"id": "1", "prompt": "Yes, please"}),
        (",prompt,Note,Note\n0,Hi,a,b\n", {"column_1": "0", "prompt": "Hi", "Note": "a", "Note_4": "b"}),
        ("prompt,n\n" + "x" * 200_000 + ",1", {"prompt": "x" * 200_000, "n": "1"}),
        ('{"tags": ["a", "prompt", "b"]}', {"tags": ["a", "prompt", "b"]}),
    ],
    ids=["one column", "typed", "unnamed and repeated", "long cell", "json lines"],
)
def test_no_cell_is_lost(read, content, fields):
    assert [row.fields for row in read(content)] == [fields]


def test_a_row_with_too_many_cells_fails_alone_and_names_its_line(read):
    first, _, ragged, last = read(TABLE + "3,Yes, please,4,x\n4,Hi")
    assert (first.line, ragged.line, last.line) == (2, 5, 6)
    assert "5 cells" in ragged.unreadable and not last.unreadable


REFUSED = {
    "line 2 is not UTF-8": TABLE.encode("cp1252"),
    "line 5 has an unclosed": TABLE + '3,"Hi\n4,Ho\n',
    "line 2 has an unclosed": 'id,prompt\n3,"Hi\n4,"Ho"\n',
    'both called "prompt"': "prompt,Prompt\na,b\n",
    'no column is called "prompt"': "question,answer\na,b\n",
    "no rows": "id,prompt\n",
    "workbook": b"PK\x03\x04\x14\x00",
    "is damaged": TABLE.encode("utf-16")[:-1],
    "Parquet data can't be read": parquet(pa.table({"prompt": ["Hi"]}))[:-9],
    "among 'question'": parquet(pa.table({"question": ["Hi"]})),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(read, cause):
    with pytest.raises(UsageError, match=f"prompts.csv.*{cause}"):
        read(REFUSED[cause])


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_tokens", "20.0", 20),
        ("max_tokens", "1.000", "1.000"),
        ("seed", "9007199254740993", 2**53 + 1),
        ("temperature", " 0,7", 0.7),
        ("temperature", " ", None),
        ("top_p", "NA", None),
        ("logprobs", "TRUE", True),
        ("stop", "\n", "\n"),
        ("stop", "[1]", "[1]"),
        ("stop", '["\\n", "."]', ["\n", "."]),
        ("regex", "[1]", "[1]"),
        ("messages", str([user("It's")]), [user("It's")]),
    ],
)
def test_a_cell_is_read_as_its_setting(name, text, value):
    assert repr(read_cell(name, text)) == repr(value)


@pytest.mark.parametrize("name", ["choices", "stop"])
def test_a_list_printed_by_numpy_is_not_read_as_one_string(name):
    with pytest.raises(UsageError, match=f"{name} is not JSON"):
        read_cell(name, "['yes' 'no']")


def test_lines_above_the_heading_are_not_dropped_in_silence(generate, source):
    source.write_text("kind,text\nprompt,Hi\nanswer,Ho\n")
    assert "The heading is on line 2" in generate().output


def test_json_and_maps_inside_parquet_are_objects(read):
    texts = pa.ExtensionArray.from_storage(pa.json_(), pa.array([json.dumps(user("Hi") | {"name": None})]))
    messages = pa.ListArray.from_arrays([0, 1], texts)
    schema = pa.array([{"type": "string"}], pa.map_(pa.string(), pa.string()))
    [row] = read(parquet(pa.table({"messages": messages, "schema": schema})))
    assert row.fields == {"messages": [user("Hi") | {"name": None}], "schema": {"type": "string"}}


def test_parquet_gives_back_what_was_put_in(read):
    conversations = [[user("Hi") | {"name": "me"}], [user("Ho")]]
    schemas = [{"type": "string", "maxLength": 3}, {"type": "integer"}]
    table = pa.table(
        {
            "Messages": conversations,
            "schema": schemas,
            "max_tokens": [2.0, math.nan],
            "score": [1.0, math.nan],
            "seen": pa.array([1, None], pa.timestamp("ns")),
            "day": [datetime.date(2024, 2, 1), None],
            "price": [decimal.Decimal("1.10"), None],
            "blob": [b"\xff", b"text"],
        }
    )
    index = {"kind": "range", "name": "id", "start": 10, "stop": 30, "step": 10}
    table = table.replace_schema_metadata({"pandas": json.dumps({"index_columns": [index]})})
    first, second = (row.fields for row in read(parquet(table, row_group_size=1), "stdin"))
    data = {"score": 1.0, "seen": "1970-01-01 00:00:00.000000001", "day": "2024-02-01", "price": "1.10"}
    expected = {"messages": conversations[0], "schema": schemas[0], "max_tokens": 2, **data, "blob": "base64:/w=="}
    assert repr(first) == repr(expected | {"id": 10})
    assert second == dict.fromkeys(first) | {
        "messages": conversations[1],
        "schema": schemas[1],
        "blob": "text",
        "id": 20,
    }


def test_parquet_is_never_held_whole(tmp_path):
    prompts = [os.urandom(500).hex() for _ in range(20_000)]
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "big")  # One row group of 20 MB.
    with (tmp_path / "big").open("rb") as file:
        before = pa.total_allocated_bytes()
        peak = max(pa.total_allocated_bytes() for _ in InputFile(file, "big", {"prompt"}).rows())
    assert peak - before < 10 * 2**20


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
@pytest.mark.parametrize("kind", ["json lines", "csv", "parquet"])
def test_each_format_gives_the_same_answers_through_a_pipe(generate, lm, source, out, kind):
    rows = [{"id": "007", "messages": [user("Hi")], "max_tokens": 2}, {"id": "008", "prompt": "Rome"}]
    content = {
        "json lines": "\n".join(map(json.dumps, rows)).encode(),
        "csv": b'id,prompt,messages,max_tokens\n007,,"[{""role"": ""user"", ""content"": ""Hi""}]",2\n008,Rome,,',
        "parquet": parquet(pa.Table.from_struct_array(pa.array(rows))),
    }[kind]
    os.mkfifo(source)
    Thread(target=source.write_bytes, args=[content], daemon=True).start()
    assert generate().exit_code == 0
    first, second = lm.generate([[user("Hi")], "Rome"], [2, 4])
    assert [(row["id"], row["text"]) for row in read_rows(out)] == [("007", first.text), ("008", second.text)]


@pytest.mark.slow
def test_only_parquet_imports_pyarrow():
    code = "import sys, helpers.jobs.reading.input_file; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
