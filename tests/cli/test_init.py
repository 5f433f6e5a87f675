"""What `init` writes builds as it stands, and drops no row."""

import contextlib
import gzip
import io
import itertools
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pytest

import shardmill
from shardmill.cli.main import main
from tests.io_connectors.sources.building import write

pytestmark = pytest.mark.usefixtures("folder")


def init_and_build(cli, *data):
    done = cli("init", *data)
    assert done.code == 0, done.err
    Path("r.yaml").write_text(done.out, encoding="utf-8")
    result = shardmill.build("r.yaml")
    assert result.rows_written == result.rows_read
    return result, shardmill.Recipe.load("r.yaml").options()


def test_it_suggests_features_by_what_a_column_holds(cli):
    rows = (
        f"{n},review number {n} here,{n % 7}.5,{'ab'[n % 2]},c{n % 5},,03/04/2024"
        for n in range(300)
    )
    Path("a.csv").write_text("\n".join(['id,text,price,label,"no: [#",empty,day', *rows]))
    result, recipe = init_and_build(cli, "a.csv")
    assert {name: feature.get("ops") for name, feature in recipe["features"].items()} == {
        "id": None,
        "text": ["lowercase", "words", {"vocabulary": {"size": 30000}}],
        "price": ["z_score"],
        "label": ["label"],
        "no: [#": ["vocabulary"],
        "empty": None,
        "day": None,
    }
    assert (recipe["split"]["by"], recipe["columns"], result.rows_written) == (
        ["id"],
        {"day": "string"},
        300,
    )


def test_a_rare_or_missing_label_is_not_rejected(cli):
    labels = [*["a"] * 100, *(f"rare{n}" for n in range(50)), None]
    lines = (
        json.dumps({"n": n, "label": label, "x": {"y": [n]}}) for n, label in enumerate(labels)
    )
    Path("data.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert init_and_build(cli, "data.gz")[0].rows_written == 151


def test_it_writes_paths_relative_to_the_recipe(cli):
    Path("grids").mkdir()
    for number in range(3):
        np.save(f"grids/{number}.npy", np.ones((2, 2)))
    assert cli("init", "grids", "--output", "recipes/r.yaml").code == 0
    assert shardmill.build("recipes/r.yaml").rows_written == 3
    assert cli("init", "grids", "--output", "recipes/r.yaml").code == 2


@pytest.mark.parametrize(
    ("path", "rows"),
    [
        ("census/adult.test", 16_281),
        ("goemotions/dev.tsv", 5_426),
        ("gsm8k/test.jsonl", 1_319),
        ("shakespeare", 40_000),
        ("penguins/penguins_raw.csv", 344),
        ("messy-csv/hotels*", 638),
        ("messy-csv/va*", 53),
        ("tfrecord/taxi*", 15_000),
        ("tfrecord/sequence*", 15_000),
        ("webdataset/mpdata.tar", 100),
        ("images", 3),
    ],
)
def test_public_data(path, rows, cli, public_data):
    assert init_and_build(cli, public_data / path)[0].rows_written == rows


def test_every_public_parquet_file_comes_back_equal(cli, public_data):
    from pyarrow import parquet

    paths = sorted((public_data / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        shardmill.build(
            {"sources": [{"parquet": {"path": path}}], "output": {"path": "out"}}, overwrite=True
        )
        found, expected = shardmill.open("out").to_arrow(), parquet.read_table(path)
        assert str(found.to_pylist()) == str(expected.to_pylist()), path.name


def test_json_of_mixed_kinds_and_empty_objects_is_read_as_text(cli):
    values = [1, 2, "n/a", [3]]
    rows = ({"a": a, "b": {"c": [a]}, "meta": {"tags": {}}, "n": 1} for a in values)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result, recipe = init_and_build(cli, "a.jsonl")
    assert recipe["columns"] == dict.fromkeys(["a", "b", "meta"], "string")
    assert result.rows_written == 4


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_files_with_different_columns_are_read_with_nulls(suffix, cli):
    for name in "bc":
        if suffix == "csv":
            Path(f"{name}.csv").write_text(f"a,{name}\n1,2\n")
        else:
            np.savez(name, **{"a": np.ones(2), name: np.ones(2)})
    assert "allow_missing_columns" in cli("init", f"*.{suffix}").err
    assert init_and_build(cli, f"*.{suffix}")[0].rows_written == 2


def test_it_prints_to_a_stream_that_takes_only_text():
    Path("a.csv").write_text("a,b\n1,x\n")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["init", "a.csv"]) == 0
    assert "sources:" in printed.getvalue()


def ids(numbers):
    return "".join(f'{{"id": {n}}}\n' for n in numbers)


def ids_by_split(result):
    folder = result.path
    return {s: shardmill.open(folder, split=s).to_arrow()["id"].to_pylist() for s in result.splits}


@pytest.mark.parametrize(
    ("train", "held_out", "split", "arguments"),
    [
        ("d/train.jsonl", "d/test.jsonl", "test", ["d"]),
        ("d/train.jsonl", "d/dev.jsonl", "dev", ["d/dev.jsonl", "d/train.jsonl"]),
        ("d/train/a.jsonl", "d/val/a.jsonl", "val", ["d/train", "d/val"]),
        ("d/news_train.jsonl", "d/newsValidation.jsonl", "validation", ["d/*.jsonl"]),
        ("test/rows.jsonl", "test/eval.jsonl", "eval", ["test"]),
    ],
)
def test_files_that_name_splits_become_those_splits(train, held_out, split, arguments, cli):
    write({train: ids(range(150)), held_out: ids(range(150, 200))})
    result, _ = init_and_build(cli, *arguments)
    assert ids_by_split(result) == {"train": list(range(150)), split: list(range(150, 200))}


def test_many_shards_of_a_split_get_a_glob_that_keeps_the_folders_columns(cli):
    for split, year in (("train", 2023), ("test", 2024)):
        write({f"d/year={year}/{split}-0000{n}-of-00005.jsonl": ids([n]) for n in range(5)})
    write({"d/year=2023/all.jsonl": ids([0])})
    assert "Left out d/year=2023/all.jsonl" in cli("init", "d").err
    result, recipe = init_and_build(cli, "d")
    assert [each["jsonl"]["path"] for each in recipe["sources"]] == [
        ["d/year=*/train-*.jsonl"],
        ["d/year=*/test-*.jsonl"],
    ]
    assert (result.splits, list(recipe["features"])) == ({"train": 5, "test": 5}, ["id", "year"])


def test_names_that_hold_nothing_out_make_no_splits(cli):
    write({"test/a.jsonl": ids([1]), "photos/cat.dcm": b"\0", "photos/dog.dcm": b"\0"})
    write({"photos/driving_test.dcm": b"\0"})
    assert init_and_build(cli, "test")[0].splits == {"train": 1}
    assert init_and_build(cli, "photos")[0].splits == {"train": 3}


@pytest.mark.parametrize("test", ["id,label\n3,new\n", "id\n3\n", "id,label,more\n3,a,x\n"])
def test_held_out_files_with_other_labels_or_columns_still_build(test, cli):
    write({"d/train.csv": "id,label\n1,a\n2,b\n", "d/test.csv": test})
    assert ids_by_split(init_and_build(cli, "d")[0]) == {"train": [1, 2], "test": [3]}


def test_files_that_are_all_held_out_are_fitted_on_what_is_not_test(cli):
    write({"d/dev.csv": "id,pet\n1,cat\n", "d/test.csv": "id,pet\n2,dog\n"})
    result, recipe = init_and_build(cli, "d")
    assert (result.splits, recipe["statistics"]) == ({"dev": 1, "test": 1}, {"split": "dev"})


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"version": 1, "data": [{"id": 1}, {"id": 2}]}, {"train": [1, 2]}),
        ({"response": {"pets": [{"id": n} for n in range(9)]}}, {"train": list(range(9))}),
        ({"test": [{"id": 1}], "train": [{"id": 2}]}, {"train": [2], "test": [1]}),
    ],
)
def test_it_finds_the_records_in_a_json_document(document, expected, indent, cli):
    write({"a.json": json.dumps(document, indent=indent)})
    assert ids_by_split(init_and_build(cli, "a.json")[0]) == expected


def test_json_files_that_each_hold_a_conversation_stay_rows(cli):
    write({f"d/{n}.json": json.dumps({"id": n, "turns": [{"say": "Hi"}] * 9}) for n in range(2)})
    assert ids_by_split(init_and_build(cli, "d")[0]) == {"train": [0, 1]}


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ('id,text\n1,"Hi, you"\n2,Bye\n', "csv"),
        ("name\tcity\nAl\tRome\n", "csv"),
        ("age, job\n39, cook\n50, clerk\n", "csv"),
        ("Well, hello.\nYes, it is.\nNo, it is not.\n", "text"),
        ("\tIt was late.\n\tThey left.\n", "text"),
        ('[{"a": 1}]', "json"),
    ],
)
def test_a_txt_file_goes_by_its_content(text, source, cli):
    write({"a.txt": text})
    assert list(init_and_build(cli, "a.txt")[1]["sources"][0]) == [source]


def test_a_format_that_no_source_reads_is_named(cli):
    write({"part-0": b"ORC\x11\0"})
    with zipfile.ZipFile("d.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    done = cli("init", "part-0")
    assert (done.code, "part-0 is an ORC" in done.err) == (2, True)
    write({"d/big.xlsx": Path("d.xlsx").read_bytes(), "d/README.md": "x" * 99, "d/a.csv": "a\n1"})
    assert init_and_build(cli, "d")[0].rows_written == 1


def test_it_keeps_what_an_op_would_harm_and_says_so(cli):
    columns = {
        "day": lambda n: f"{n % 28 + 1:02}-Jan-24",
        "when": lambda n: f"Mon 3 Jan 24 {n % 12 + 1}:05 PM",
        "price": lambda n: f"${n % 9}.99",
        "weight": lambda n: f"{n % 9} kg",
        "area": lambda n: 10001 + 97 * n,
        "zip": lambda n: 501 + 970 * n,
        "outcome": lambda n: n % 3,
        "topic": lambda n: n % 77,
        "ratio": lambda n: n / 7 if n else "inf",
    }
    rows = (",".join(str(value(n)) for value in columns.values()) for n in range(200))
    write({"a.csv": "\n".join([",".join(columns), *rows])})
    assert init_and_build(cli, "a.csv")[1]["features"] == {name: {} for name in columns}
    assert Path("r.yaml").read_text().count("kept, since") == len(columns)


def test_it_proposes_log1p_only_if_it_has_seen_that_no_row_is_negative(cli, monkeypatch):
    amounts = [f"{1.5 ** (n % 30):.2f}" for n in range(900_000)]
    write(
        {"all.csv": "\n".join(["x", *amounts[:50]]), "late.csv": "\n".join(["x", *amounts, "-5"])}
    )
    assert init_and_build(cli, "all.csv")[1]["features"]["x"]["ops"] == ["log1p", "z_score"]
    monkeypatch.setattr("shardmill.starter.recipe._SAMPLE_BYTES", 1)
    assert "x: {ops: [z_score]}" in cli("init", "late.csv").out


def test_the_row_numbers_of_a_pandas_frame_are_no_feature(cli):
    pandas.DataFrame({"x": [0.5, 1.5, 2.5]}, index=[7, 2, 5]).to_parquet("a.parquet")
    assert list(init_and_build(cli, "a.parquet")[1]["features"]) == ["x"]


def test_the_folders_of_an_archive_give_its_splits(cli):
    with tarfile.open("photos.tar", "w") as archive:
        for split, number in itertools.product(("train", "test"), range(60)):
            archive.addfile(tarfile.TarInfo(f"photos/{split}/cats/{number}.jpg"))
    Path("r.yaml").write_text(cli("init", "photos.tar").out)
    keys = {"features": {"__key__": {}}}
    assert shardmill.build("r.yaml", overrides=keys).splits == {"train": 60, "test": 60}
    held_out = shardmill.open("out/photos", "test").to_arrow()["__key__"].to_pylist()
    assert held_out == [f"photos/test/cats/{number}" for number in range(60)]
    with pytest.raises(shardmill.RecipeError, match=r"sources\.0 reads these rows"):
        shardmill.build("r.yaml", overrides={"sources.0.archive.folder": "photos"})


def test_a_second_build_of_the_whole_folder_leaves_out_its_output_and_stray_files(cli):
    Path("a.csv").write_text("text\n" + "some words here\n" * 3)
    Path("log2024").write_text("not, data, at, all\n")
    recipe = {"sources": [{"csv": {"path": "."}}], "output": {"path": "out"}}
    recipe["features"] = {"text": {"ops": ["words", "vocabulary"]}}
    assert shardmill.build(recipe).rows_written == 3
    assert not shardmill.build(recipe).changed


def test_objects_whose_keys_are_data_are_kept_as_text(cli):
    rows = [{"id": n, "m": [{f"u{n}": 1}]} for n in range(600)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result, recipe = init_and_build(cli, "a.jsonl")
    assert (result.rows_written, recipe["columns"]) == (600, {"m": "string"})
    Path("b.jsonl").write_text("\n".join(json.dumps(row["m"][0]) for row in rows))
    done = cli("init", "b.jsonl")
    assert done.code == 1
    assert "b.jsonl: the rows have at least 600 different keys" in done.err


def test_conversations_are_kept_with_a_hint_at_chat(folder, cli):
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n' * 20)
    assert "{chat: {pretrained: MODEL}}" in cli("init", "chats.jsonl").out


@pytest.mark.parametrize("other", ["high.", "HIGH", " High. "])
def test_it_names_the_ops_that_unite_two_spellings_of_a_class(other, cli):
    def lines(*labels):
        return "".join(json.dumps({"income": label}) + "\n" for label in labels)

    write({"d/train.jsonl": lines("high", "low"), "d/test.jsonl": lines(other, "Low")})
    done = cli("init", "d")
    assert f'In "income", "high" and "{other}" count as two classes' in done.err
    ops = done.err.split("the same, put [")[1].rsplit("]", 1)[0]
    Path("r.yaml").write_text(done.out.replace("[vocabulary]", f"[{ops}, label]"))
    shardmill.build("r.yaml")
    assert shardmill.open("out/d", split="test").to_arrow()["income"].to_pylist() == [0, 1]


def test_classes_that_differ_in_signs_are_no_two_spellings(cli):
    write({"a.csv": "n,label\n1,C\n2,C++\n3,C#\n4,<=50K\n5,>50K\n"})
    assert "two classes" not in cli("init", "a.csv").err


def test_the_two_files_of_the_census_spell_their_labels_differently(cli, public_data):
    done = cli("init", public_data / "census/adult.data", public_data / "census/adult.test")
    assert 'In "column_15", "<=50K" and "<=50K." count as two classes' in done.err


def test_values_that_hardly_repeat_are_no_classes(cli):
    write({"a.csv": "n,word\n0,The\n1,the\n" + "".join(f"{n},{'a' * n}\n" for n in range(2, 40))})
    assert "two classes" not in cli("init", "a.csv").err


@pytest.mark.parametrize(
    ("start", "is_by_folder", "name"),
    [
        ("bank/", False, "bank"),
        ("imdb_", False, "imdb"),
        ("", False, "data"),
        ("ab_test/", True, "ab_test"),
    ],
)
def test_a_dataset_is_not_named_after_one_of_its_splits(start, is_by_folder, name, cli):
    write(files := {f"{start}test.jsonl": ids([1]), f"{start}train.jsonl": ids([2])})
    recipe = init_and_build(cli, *([start] if is_by_folder else files))[1]
    assert recipe["output"]["path"] == f"out/{name}"
