"""Texts in tables and JSON lines, and JSON lines of numbers."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError
from uc_jax.data import Texts, load_data, load_unlabelled
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.points import as_points
from uc_jax.data.raw import as_raw
from uc_jax.data.repeats import find_repeats, row_ids

TEXTS = [
    'two\nlines, "quoted"',
    "NA",
    "None",
    "123",
    "007",
    " a;b\tc ",
    "",
    "é\u2028😀",
    "x" * 200_000,
]
LABELS = ["good", "bad", "bad"] * 3
FRAME = pd.DataFrame({"id": range(9), "Review": TEXTS, "label": LABELS})
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "index.csv.gz": FRAME.to_csv,
    "excel.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig"),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "a.parquet": FRAME.to_parquet,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, force_ascii=False),
    "a.NDJSON.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "array.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
}


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_texts_as_they_were_written(tmp_path, caplog, name):
    WRITERS[name](tmp_path / name)
    file = load_data(tmp_path / name, text_column="review")
    assert (list(file.x), file.y.tolist()) == (TEXTS, LABELS)
    assert file.x.digest() == Texts(TEXTS).digest() != Texts(TEXTS[::-1]).digest()
    assert "the first in data row 7" in caplog.text
    assert list(load_unlabelled(tmp_path / name, tmp_path / name, text_column="review")) == TEXTS


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("a.tsv", 'text\tlabel\n"Great\t1\n"Oh" no\t0\n', ['"Great', '"Oh" no']),
        ("a.tsv", 'text\tlabel\n"Great\t1\n5 feet 2"\t0\n', ['"Great', '5 feet 2"']),
        ("a.csv", 'Reviews\r\n\r\nlabel, text\r\n1, "a, b"\r\n,\r\n0, c\r\n', ["a, b", "c"]),
        ("a.csv", "text,label,note\na,1\nb,0,c,\n", ["a", "b"]),
        (
            "a.jsonl",
            '\ufeff{"text":1,"label":1}\r\n\n{"label":0,"text":"\\ud83d"}',
            ["1", "\ufffd"],
        ),
        ("a.jsonl", '{"text":"a","label":true,"b":[1]}\n{"label":false,"b":{}}', ["a", ""]),
    ],
)
def test_texts_as_other_programs_write_them(tmp_path, name, text, texts):
    file = load_data(written(tmp_path, name, text), text_column="text")
    assert (list(file.x), file.y.tolist()) == (texts, [1, 0])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "line 3 has a stray quote"),
        ("a.csv", "text,label\na,1\nb, and c,0\n", "line 3 .* 3 cells for 2"),
        ("a.csv", "label,text\n1,a\nand more\n0,b\n", "line 3 .* 1 cells for 2"),
        ("a.csv", "text,label\na,1\nb,\n", "data row 2"),
        ("a.csv", "text,label\na,x\ntext,label\nb,y\n", "line 3 .* repeats the header"),
        ("a.csv", "review,label\na,1\n", "column 'text'.* starts 'review,label'"),
        ("a.csv", "text,score\na,1\n", "--label_column: it has 'text', 'score'"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text":"a","label":1}\n\n{"text":"b",\n', "line 3 of"),
        ("a.jsonl", '{"text":"a","label":1}\n"b"\n', "line 2 of"),
        ("a.jsonl", '{"text":["a"],"label":1}\n', "no text"),
        ("a.jsonl", '{"text":"a","label":[1,2]}\n', "a column of its own"),
        ("a.jsonl", "\n", "no rows"),
        ("a.json", '[{"text":"a","label":1},]', r"line 1 of .* column 2\d"),
        ("a.csv", "text,label\n,1\n ,0\n", "no text in any row"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        load_data(written(tmp_path, name, text), text_column="text")


def test_the_options_apply_to_texts(tmp_path):
    path = written(tmp_path, "a.csv", '1.5,"a; b; c",ann\n2,"d, e",bob\n0,f,ann\n')
    options = {"header": False, "text_column": 1, "label_column": 0, "group_column": -1}
    file = load_data(path, targets="values", **options)
    assert list(file.x) == ["a; b; c", "d, e", "f"]
    assert (file.y.tolist(), file.groups.tolist()) == ([1.5, 2, 0], ["ann", "bob", "ann"])
    path = written(tmp_path, "b.csv", 'text\nno label\n"at, all"\n')
    file = load_data(path, text_column="text", targets="none")
    assert (list(file.x), file.y.tolist()) == (["no label", "at, all"], [0, 0])


def test_a_column_of_prose_is_pointed_to_text_column(tmp_path):
    path = written(tmp_path, "a.csv", "sku,review,label\nA1,it was good,1\nB2,I hate it,0\n")
    with pytest.raises(InputError, match="--text_column=review"):
        load_data(path)


def test_json_lines_of_numbers_are_a_table_like_any_other(tmp_path):
    table = pd.DataFrame(
        {"a": [1.5, 2, 3], "kind": list("xyx"), "b": [1, None, 2], "label": [0, 1, 0]}
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    records = ({**row, "tags": [1]} for row in json.loads(table.to_json(orient="records")))
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    options = {"categorical": ["kind"], "missing": True}
    file = load_data(path, drop_columns=["tags"], **options)
    assert file.digest() == load_data(tmp_path / "a.csv", **options).digest()
    np.testing.assert_array_equal(load_unlabelled(path, tmp_path / "a.csv", **options), file.x)
    with pytest.raises(InputError, match="'tags': not a number"):
        load_data(path, **options)


def test_json_keys_go_by_name_and_keep_the_first_records_order(tmp_path):
    path = written(tmp_path, "a.jsonl", '{"b":1,"a":2,"label":0}\n{"label":1,"a":4,"b":3}\n')
    assert load_data(path).x.tolist() == [[1, 2], [3, 4]]
    path = written(tmp_path, "b.jsonl", '{"a":6,"b":5,"label":0}\n')
    assert load_data(tmp_path / "a.jsonl", test_path=path).x_test.tolist() == [[5, 6]]


def test_only_a_sequence_of_strings_is_texts():
    for x in ["a", "b.png"], ("a", "b.png"), np.array(["a", "b.png"]), pd.Series(["a", "b.png"]):
        assert list(as_raw(x)) == ["a", "b.png"]
    for x in "a", [], [[1.0]], [(np.eye(2), [0, 1])], np.arange(3), FRAME, {"a": ["b"]}:
        assert as_raw(x) is None
    with pytest.raises(InputError, match="in point 1"):
        as_points(pd.Series(["a", None]), [0, 1])


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    words = [generator.zipf(1.3, generator.integers(5, 40)) % 5000 for _ in range(count)]
    return [" ".join(f"w{word}" for word in text) for text in words]


def test_the_guards_see_copies_and_near_copies_and_pass_independent_texts():
    def against(texts):
        sets = [as_points(x, np.arange(len(x)) % 2) for x in (train, texts)]
        seen, ids = row_ids(*(x.x for x in sets))
        test = Rows(sets[1].x, find_repeats(ids, sets[1].y, seen), sets[1].y)
        found = Examination(Rows(sets[0].x, find_repeats(seen, None), sets[0].y), {"test": test})
        assert not found.dependence
        return test.repeats.twins.sum(), "".join(found.against("test"))

    train = sentences(400)
    assert against([*sentences(200, 1), train[7], f" {train[9].upper()}\n"]) == (2, "")
    assert "nearer" in against([f"{text} thanks" for text in train[:200]])[1]


def test_another_column_that_groups_the_texts_is_refused(tmp_path):
    labels = np.random.default_rng(0).integers(0, 2, 60).repeat(5)
    table = pd.DataFrame({"text": sentences(300), "label": labels, "author": np.arange(300) // 5})
    table.assign(id=range(300), stars=1 + 4 * labels).to_csv(tmp_path / "a.csv", index=False)

    def guarded(**options):
        file = load_data(tmp_path / "a.csv", text_column="text", **options)
        guard_columns(points := as_points(file.x, file.y, file.groups))
        return points.units

    with pytest.raises(InputError, match="--group_column=author"):
        guarded()
    assert (guarded(group_column="author"), guarded(keep_columns=["author"])) == (60, 300)


def test_documents_in_a_table_ask_for_their_column(tmp_path):
    (path := tmp_path / "documents.jsonl").write_text('{"text": "a b"}\n{"text": "c d"}\n')
    with pytest.raises(InputError, match="--text_column"):
        load_data(path, targets="none")
