"""gs:// and s3:// against the same calls on a disk."""

import gzip
import io
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import urllib3
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials

from shardmill import RecipeError, StorageError, storage
from shardmill.dataset import lock
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.storage import objects, paths
from tests.services.proxy import Reply
from tests.services.servers import free_port, wait_until

NAMES = [
    *("a/1.csv", "a/2.csv", "a/10.csv", "a/notes.txt", "a/_SUCCESS", "a/.hidden.csv"),
    *("a/deep/3.csv", "a/_tmp/4.csv", "ab/5.csv", "b/data[1].csv", "b/ü b+c.csv"),
]
PATTERNS = [
    *(
        "a",
        "a/",
        "a/1.csv",
        "a/*.csv",
        "a/?.csv",
        "a*",
        "*/*.csv",
        "**/*.csv",
        "a/**",
        "a/[12].csv",
    ),
    *("b/data[1].csv", "b/ü b+c.csv", "a/.*", "./a/../b"),
]


def test_patterns_find_what_they_find_on_a_disk(bucket, tmp_path):
    for name in NAMES:
        bucket.put(f"root/{name}", name.encode())
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    bucket.put("root/a/marker/", b"")
    for pattern in PATTERNS:
        remote, local = (
            [(file.name, file.size) for file in storage.find_files(pattern, base, (".csv",))]
            for base in (f"{bucket.url}/root", str(tmp_path))
        )
        assert remote == local, pattern
    with pytest.raises(
        RecipeError, match=r'no file matches "a/note.txt".*Did you mean "notes.txt"'
    ):
        storage.find_files("a/note.txt", f"{bucket.url}/root")


def test_an_empty_object_with_a_folders_name_does_not_hide_its_files(bucket):
    for key, data in (("a", b""), ("a/1.csv", b"id\n1\n"), ("b", b"")):
        bucket.put(key, data)
    assert [file.name for file in storage.find_files("a", bucket.url)] == ["a/1.csv"]
    assert [file.name for file in storage.find_files("b", bucket.url)] == ["b"]


def test_a_listing_has_all_its_pages(s3):
    urls = [s3.put(f"many/{n}", b"x") for n in range(7)]
    assert [url for url, _ in storage.store_of(s3.url).listing(f"{s3.url}/many/", 3)] == urls


def test_seeks_and_reads_give_what_a_file_gives(monkeypatch):
    monkeypatch.setattr(objects, "_FIRST_BYTES", 16)
    monkeypatch.setattr(objects, "_MOST_BYTES", 128)
    seeded = random.Random(0)
    data = seeded.randbytes(5000)
    raw = objects.RangeReader(lambda span: data[span.start : span.stop], len(data))
    ours, plain = io.BufferedReader(raw, 8), io.BytesIO(data)
    for _ in range(3000):
        if seeded.random() < 0.2:
            move = seeded.choice([(seeded.randrange(5100), 0), (-seeded.randrange(300), 2)])
            assert ours.seek(*move) == plain.seek(*move)
        size = seeded.choice([-1, 0, *[seeded.randrange(300)] * 20])
        assert ours.read(size) == plain.read(size)


def test_a_sample_fetches_little_and_a_whole_read_makes_few_requests(bucket):
    data = random.Random(1).randbytes(12 << 20)
    url = bucket.put("big", data)
    bucket.proxy.log.clear()
    with storage.open_read(url) as file:
        assert file.read(10) == data[:10]
        assert len(bucket.proxy.log) == 2
        assert b"".join(iter(lambda: file.read(1 << 16), b"")) == data[10:]
    assert len(bucket.proxy.log) <= 12


def test_an_object_that_is_replaced_during_a_read_is_an_error(bucket):
    url = bucket.put("a", b"1" * (1 << 20))
    with storage.open_read(url) as file:
        file.read(10)
        bucket.put("a", b"2" * (1 << 20))
        with pytest.raises(StorageError, match="changed during the run"):
            file.read()


def test_a_large_upload_arrives_whole(bucket):
    data = gzip.compress(random.Random(2).randbytes(20 << 20), 0)
    storage.write_atomically(f"{bucket.url}/large.gz", data)
    assert bucket.get("large.gz") == data


def test_a_read_leaves_the_process_as_it_was_and_asks_only_for_the_object(bucket, monkeypatch):
    def state():
        handlers = list(map(signal.getsignal, signal.valid_signals()))
        return dict(os.environ), handlers, list(warnings.filters)

    url = bucket.put("a", b"x")
    monkeypatch.delenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", raising=False)
    before = state()
    bucket.proxy.log.clear()
    assert [storage.read_bytes(url) for _ in range(5)] == [b"x"] * 5
    assert (state(), len(bucket.proxy.log)) == (before, 5)


def test_a_missing_bucket_is_named(bucket):
    missing = f"{bucket.url}-missing"
    for call in (lambda: storage.find_files("a.csv", missing), lambda: write(f"{missing}/a")):
        with pytest.raises(StorageError, match=f'there is no bucket "{bucket.name}-missing"'):
            call()


def write(url):
    storage.write_atomically(url, b"x")


@pytest.mark.parametrize(
    ("fault", "words", "requests"),
    [
        (403, "access is denied.*give it", 1),
        (401, "access is denied", 1),
        (503, "stayed busy", 9),
        ("reset", "cannot be reached", 4),
    ],
)
def test_a_lasting_fault_says_what_to_do(bucket, fault, words, requests):
    bucket.proxy.fault = lambda request: fault
    bucket.proxy.log.clear()
    with pytest.raises(StorageError, match=f"{bucket.url}/a: cannot read: .*{words}"):
        storage.read_bytes(f"{bucket.url}/a")
    assert len(bucket.proxy.log) == requests


def test_an_expired_token_is_named_though_head_gives_no_reason(s3, monkeypatch):
    body = b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"
    monkeypatch.setattr(s3.proxy, "answer", lambda request: Reply(400, body))
    with pytest.raises(StorageError, match=r"access is denied.*token has expired"):
        storage.status_of(f"{s3.url}/a")


def test_tls_that_breaks_within_a_body_is_tried_again(s3, monkeypatch):
    url, read = s3.put("a", b"whole"), urllib3.HTTPResponse.read
    faults = [urllib3.exceptions.SSLError("decryption failed or bad record mac")]

    def breaking(self, *args, **options):
        if faults:
            raise faults.pop()
        return read(self, *args, **options)

    monkeypatch.setattr(urllib3.HTTPResponse, "read", breaking)
    assert storage.read_bytes(url) == b"whole"
    assert not faults


def test_an_endpoint_that_is_no_url_is_explained(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.url.removeprefix("http://"))
    with pytest.raises(StorageError, match="Set AWS_ENDPOINT_URL to http://"):
        storage.read_bytes(f"{s3.url}/a")


def test_a_service_that_is_not_there_is_given_up_on(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match="Cloud Storage cannot be reached"):
        storage.read_bytes("gs://b/a")


def test_a_key_in_a_path_is_refused_and_not_shown():
    with pytest.raises(RecipeError, match="never from a path") as error:
        storage.resolve("s3://AKIA:hunter2@bucket/a", "/")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("url", ["gs://b/r.yaml", "s3://b/r.yaml"])
def test_missing_credentials_say_how_to_get_some(url, tmp_path):
    bare = {"HOME": str(tmp_path), "NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-m", "shardmill", "check", url]
    paths_here = {"PYTHONPATH": ":".join(sys.path)}
    done = subprocess.run(command, env=bare | paths_here, capture_output=True, text=True)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "credentials" in done.stderr
    assert "Run `" in done.stderr


def test_a_local_build_looks_for_no_credentials(folder, monkeypatch):
    import google.auth

    from tests.pipelines import small

    monkeypatch.setattr(google.auth, "default", None)
    monkeypatch.setattr(paths, "_store", None)
    assert small.build("n\n1\n").rows_written == 1


def test_a_lease_keeps_a_second_writer_out_until_it_is_given_up(bucket):
    folder, order = DatasetFolder.at(f"{bucket.url}/out"), []

    def wait_for_it():
        with writing_lock(folder, wait=True):
            order.append("second")

    with writing_lock(folder):
        with (
            pytest.raises(StorageError, match="another build is writing here"),
            writing_lock(folder),
        ):
            pass
        waiting, before = threading.Thread(target=wait_for_it), len(bucket.proxy.log)
        waiting.start()
        wait_until(lambda: len(bucket.proxy.log) > before + 20)
        order.append("first")
    waiting.join()
    assert order == ["first", "second"]
    assert bucket.keys() == []


def test_the_lease_of_a_killed_writer_runs_out(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    bucket.put("out/_shardmill/lock", b"gone 7")
    with writing_lock(DatasetFolder.at(f"{bucket.url}/out")):
        assert not bucket.get("out/_shardmill/lock").startswith(b"gone")


def test_a_conditional_write_whose_answer_was_lost_counts_as_done(bucket):
    writes = itertools.count()
    bucket.proxy.fault = lambda r: (
        "cut" if r.method in ("PUT", "POST") and not next(writes) else None
    )
    storage.store_of(bucket.url).write_if(f"{bucket.url}/a", b"ours", "")
    assert (bucket.get("a"), next(writes)) == (b"ours", 2)
    with pytest.raises(StorageError, match="another program has changed it"):
        storage.store_of(bucket.url).write_if(f"{bucket.url}/a", b"other", "")


def test_a_metadata_server_that_is_away_is_waited_for_and_named(gcs, monkeypatch):
    url, failures = gcs.put("a", b"1"), [3]

    def before_request(*_):
        failures[0] -= 1
        if failures[0] >= 0:
            # As Google's credentials for its own machines do.
            raise auth.RefreshError("no answer") from auth.TransportError("no answer")

    monkeypatch.setattr(AnonymousCredentials, "before_request", before_request)
    assert storage.is_file(url)
    failures[0] = 100
    with pytest.raises(objects.Unavailable, match="metadata server gives no token"):
        storage.is_file(url)


def test_requests_agree_to_be_billed_only_when_told_to(bucket, monkeypatch):
    url = bucket.put("in/a", b"1")
    for payer in ("", "acme"):
        monkeypatch.setenv("SHARDMILL_REQUESTER_PAYS", payer)
        paths._store.cache_clear()
        bucket.proxy.log.clear()
        assert storage.read_bytes(url) == b"1"
        assert list(storage.files_under(f"{bucket.url}/in")) == [url]
        said = [f"{each.path} {each.headers}".lower() for each in bucket.proxy.log]
        assert {"userproject=acme" in each or "request-payer" in each for each in said} == {
            bool(payer)
        }
