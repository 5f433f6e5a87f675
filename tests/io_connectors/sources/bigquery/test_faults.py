import itertools
import os

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc import StatusCode

from shardmill import google_cloud
from shardmill.errors import DataError, StorageError
from tests.io_connectors.sources.bigquery.recipes import REVIEWS, built, saved
from tests.services.bigquery import variables
from tests.services.bigquery_proxy import DROP
from tests.services.servers import free_port

PASSING = [
    (StatusCode.UNAVAILABLE, "Socket closed"),
    (StatusCode.RESOURCE_EXHAUSTED, "too many streams"),
    (StatusCode.INTERNAL, "Received RST_STREAM with error code 2"),
    (StatusCode.UNKNOWN, "Stream removed"),
]


def test_passing_faults_lose_and_double_nothing(reviews, proxy):
    statuses = [(429, "rateLimitExceeded"), (503, "backendError"), (403, "rateLimitExceeded")]
    proxy.rest_faults = [("GET", *each) for each in (*statuses, (DROP, ""))]
    proxy.session_faults, faults = list(PASSING), itertools.cycle(PASSING)
    # More faults in each stream than there are tries: progress must give the tries back.
    proxy.read_fault = lambda request, sent: sent == 1 and next(faults)
    proxy.stream_count = 2
    assert built({"table": reviews}) == REVIEWS
    assert not proxy.rest_faults + proxy.session_faults
    assert sorted(each.offset for each in proxy.reads) == sorted([*range(0, 500, 50)] * 2)


def test_a_stream_that_stays_broken_commits_nothing(reviews, proxy):
    proxy.read_fault = lambda request, sent: request.offset + sent > 0 and PASSING[0]
    with pytest.raises(StorageError, match=r"stream \d: Socket closed. Trying again did not help"):
        built({"table": reviews})
    assert not os.path.exists("out/manifest.json")


@pytest.mark.parametrize("rows", [[], [{"sample": {"fraction": 1.0}}]])
def test_a_run_after_a_failed_one_keeps_no_shard_of_its_session(reviews, proxy, rows):
    def in_the_last_stream(request, sent):
        if request.read_stream.endswith("/3"):
            return StatusCode.FAILED_PRECONDITION, "session expired at noon"
        return None

    proxy.read_fault = in_the_last_stream
    with pytest.raises(DataError, match="ends a read session after 6 hours"):
        built({"table": reviews}, rows=rows)
    assert proxy.batches_sent >= 10
    proxy.read_fault = lambda *_: None
    assert built({"table": reviews}, rows=rows) == REVIEWS


def test_a_missing_table(bigquery, cli):
    result = cli("check", saved({"table": "acme.shop.absent"}))
    assert result.code == 2
    assert (
        "sources.0.bigquery.table: BigQuery cannot open acme.shop.absent: Not found" in result.err
    )


def test_check_finds_a_wrong_condition(reviews, cli):
    result = cli("check", saved({"table": reviews, "where": "prize > 1"}))
    assert result.code == 2
    assert "sources.0.bigquery.where: " in result.err
    assert "prize" in result.err


@pytest.mark.parametrize("step", ["table", "session", "rows"])
def test_denied_access_is_not_tried_again(reviews, proxy, cli, step):
    denied = StatusCode.PERMISSION_DENIED, "Refused: accessDenied"
    proxy.rest_faults = [("GET", 403, "accessDenied")] * (step == "table")
    proxy.session_faults = [denied] * (step == "session")
    proxy.read_fault, proxy.stream_count = lambda *_: denied, 1
    result = cli("build", saved({"table": reviews}))
    assert result.code == 1
    assert "Refused: accessDenied. Check the names, and that this account has roles/" in result.err
    assert len(proxy.reads) == (step == "rows")


@pytest.mark.parametrize("closed", [0, 1])
def test_a_server_that_is_not_there(bigquery, reviews, monkeypatch, cli, closed):
    ports = [bigquery.rest_port, bigquery.read_port]
    ports[closed] = free_port()
    for name, value in variables(*ports).items():
        monkeypatch.setenv(name, value)
    result = cli("check", saved({"table": reviews}))
    assert result.code == 1
    assert "Trying again did not help. Check the network" in result.err


def test_missing_credentials(monkeypatch, folder, cli):
    for name in variables(0, 0):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(folder / "absent.json"))
    google_cloud._default.cache_clear()
    result = cli("check", saved({"table": "acme.shop.reviews"}))
    assert result.code == 1
    assert "BigQuery needs Google Cloud credentials" in result.err


def test_half_an_emulator_is_refused(reviews, monkeypatch, cli):
    monkeypatch.delenv("BIGQUERY_STORAGE_EMULATOR_HOST")
    result = cli("check", saved({"table": reviews}))
    assert result.code == 2
    assert "BIGQUERY_STORAGE_EMULATOR_HOST is not" in result.err


def test_a_throttled_read_waits_as_it_is_told_and_uses_up_no_tries(reviews, proxy):
    pause = RetryInfo(retry_delay={"nanos": 1_000_000}).SerializeToString()
    throttled = [(StatusCode.RESOURCE_EXHAUSTED, "quota", ("google.rpc.retryinfo-bin", pause))] * 20
    proxy.read_fault, proxy.stream_count = lambda *_: throttled and throttled.pop(), 1
    assert built({"table": reviews}) == REVIEWS
    assert len(proxy.reads) == 21


def test_a_table_with_row_policies_is_read_as_it_is_now(reviews, proxy):
    said = "Time travel on table reviews is forbidden as it has (or has had) row access policies."
    proxy.session_faults = [(StatusCode.PERMISSION_DENIED, said)]
    assert built({"table": reviews}) == REVIEWS
    assert ["table_modifiers" in each.read_session for each in proxy.sessions] == [True, False]
