"""A password reaches the database, and nothing else."""

import json
import os
import pickle
import subprocess
import sys

import pytest

import shardmill
from shardmill.errors import RecipeError, StorageError
from shardmill.secrets import Secret, passed_to_subprocesses
from tests.io_connectors.sources.reading import read
from tests.io_connectors.sources.sql.tables import create, numbered, recipe, sql
from tests.services.databases import PASSWORD, PASSWORD_IN_URL
from tests.services.secret_manager import secret_manager

MARK = PASSWORD[:6]
NAME = "projects/acme/secrets/db"


@pytest.fixture
def manager(monkeypatch):
    with secret_manager() as fake:
        monkeypatch.setenv("SECRET_MANAGER_EMULATOR_HOST", fake.host)
        yield fake


def test_each_way_to_give_the_url(server, table, folder, monkeypatch, manager):
    create(server, table, "id integer", "1")
    monkeypatch.setenv("SHOP", server.url)
    (folder / "url.txt").write_text(server.url + "\n")
    manager.secrets[f"{NAME}/versions/latest"] = server.url.encode()
    as_option = server.url.replace(f":{PASSWORD_IN_URL}", "") + f"?password={PASSWORD_IN_URL}"
    for way in (
        {"url_env": "SHOP"},
        {"url_file": "url.txt"},
        {"url_secret": NAME},
        {"url": as_option},
    ):
        source = sql(server, table=table, **{"url": None} | way)
        assert read(source, base=folder).rows == [{"id": 1}]
        assert MARK.encode() not in pickle.dumps((source, source.partitions(str(folder))))


def test_secret_manager_faults(postgres, manager):
    secret = Secret.among(sql(postgres, url=None, url_secret=NAME, table="a"), "url")
    with pytest.raises(RecipeError, match=f"url_secret: Secret Manager has no {NAME}"):
        secret.reveal("/")
    manager.secrets[f"{NAME}/versions/latest"] = b"value"
    manager.faults = ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "checksum"]
    assert secret.reveal("/") == "value"
    for faults, words in [
        (["PERMISSION_DENIED"], "secretAccessor"),
        (["UNAVAILABLE"] * 9, "network"),
    ]:
        manager.faults = faults
        with pytest.raises(StorageError, match=words):
            secret.reveal("/")


def test_an_inline_password_is_in_no_output_file_or_job(postgres, table, folder, cli, monkeypatch):
    import apache_beam as beam

    from shardmill.pipelines.runners.job_files import JobFiles

    graphs, original = [], beam.Pipeline.to_runner_api

    def recorded(self, *arguments, **options):
        graphs.append(original(self, *arguments, **options))
        return graphs[-1]

    monkeypatch.setattr(beam.Pipeline, "to_runner_api", recorded)
    pickled = []
    dumps = beam.internal.pickler.dumps

    def unpacked(value, *arguments, **options):
        # Beam compresses what it pickles, which would hide a password from a search.
        pickled.append(beam.internal.cloudpickle.cloudpickle.dumps(value))
        return dumps(value, *arguments, **options)

    monkeypatch.setattr(beam.internal.pickler, "dumps", unpacked)
    put = JobFiles.put
    monkeypatch.setattr(JobFiles, "put", lambda self, own: unpacked(own) and put(self, own))
    numbered(postgres, table, 20)
    own = recipe(postgres, {"rows": [{"dedup": {"by": "n"}}]}, table=table, partition_by="id")
    (folder / "r.json").write_text(json.dumps(own))
    on_beam = ("build", "r.json", "--", "--runner=DirectRunner")
    for name, *more in (("check", "r.json"), ("preview", "r.json"), on_beam, ("inspect", "out")):
        result = cli(name, "--json", *more)
        assert result.code == 0
        assert MARK not in result.out + result.err
    assert graphs
    assert any(table.encode() in each for each in pickled)
    loaded = shardmill.Recipe.load("r.json")
    stored = [path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()]
    texts = [
        repr(loaded),
        str(loaded),
        loaded.model_dump_json(),
        repr(loaded.sources[0].partitions("/")),
    ]
    for each in (*pickled, *stored, pickle.dumps(loaded), *map(str.encode, texts)):
        assert MARK.encode() not in each
    assert shardmill.build(loaded, overrides={"output.path": "other"}).rows_written == 7


def test_a_mistake_does_not_show_the_password(server, folder, cli):
    url = server.url
    for source in [
        url,
        {"url": [url], "table": "a"},
        {"url": url.replace(PASSWORD_IN_URL, PASSWORD), "table": "a"},
        {"url": url.replace("%2F", "%zz"), "table": "a"},
        {"url": url.replace("@127.0.0.1", ""), "table": "a"},
        {"url": url.replace("://", ":"), "table": "a"},
        {"url": url + "?nope=1", "table": "a"},
        {"url": url, "table": "absent"},
        *({key: url, "table": "a"} for key in ("url_env", "url_file", "url_secret", "uri")),
    ]:
        (folder / "r.json").write_text(json.dumps({"sources": [{"sql": source}]}))
        result = cli("check", "r.json", "--json")
        assert result.code
        assert MARK not in result.out + result.err
        assert "unexpected" not in result.err


def test_a_new_password_does_not_make_a_new_recipe(postgres, table, folder):
    create(postgres, table, "id integer", "1")
    postgres.run(f"CREATE USER {table} IN ROLE reader")
    scanned = []
    for password in ("first", "second"):
        postgres.run(f"ALTER USER {table} PASSWORD '{password}'")
        url = postgres.url.replace(f"reader:{PASSWORD_IN_URL}", f"{table}:{password}")
        scanned.append(
            shardmill.build(recipe(postgres, url=url, table=table, version="a")).rows_scanned
        )
    assert scanned == [1, 0]
    first, second = (
        shardmill.Recipe.of(
            recipe(postgres, url=None, url_secret=f"{NAME}/versions/{n}", table="a")
        )
        for n in (1, 2)
    )
    assert first.identity() == second.identity()


def test_only_processes_started_here_get_an_inline_password(postgres):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).partitions('/')[0].label)"

    def run(environment):
        command = [sys.executable, "-c", program]
        return subprocess.run(command, input=data, env=environment, capture_output=True)

    with passed_to_subprocesses():
        data = pickle.dumps(sql(postgres, query="SELECT 1 AS id"))
        assert run(os.environ).stdout == b'query "SELECT 1 AS id"\n'
    elsewhere = {key: value for key, value in os.environ.items() if MARK not in value}
    assert b"does not reach this worker" in run(elsewhere).stderr


def test_what_remote_workers_can_use(postgres, sqlite, folder, manager):
    (folder / "url.txt").write_text(postgres.url)
    manager.secrets[f"{NAME}/versions/latest"] = postgres.url.encode()

    def check(**way):
        sql(postgres, table="a", **{"url": None} | way).check_remote(str(folder))

    check(url_secret=NAME)
    check(url_file=str(folder / "url.txt"))
    check(url=postgres.url.replace(f":{PASSWORD_IN_URL}", ""))
    for way in ({"url": postgres.url}, {"url_env": "SHOP"}, {"url_file": "url.txt"}):
        with pytest.raises(RecipeError, match=f"^{next(iter(way))}: .*Use url_secret"):
            check(**way)
    with pytest.raises(RecipeError, match="cannot open a SQLite file"):
        check(url=sqlite.url)


def test_sources_import_no_client():
    program = (
        "import sys; from shardmill.io_connectors.source import SOURCES; SOURCES.built_in; "
        "print({'pymysql', 'adbc_driver_manager', 'sqlite3', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
