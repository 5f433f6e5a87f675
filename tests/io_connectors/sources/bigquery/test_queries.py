import json
import re
import time

import pytest

import shardmill
from shardmill.errors import RecipeError
from shardmill.io_connectors import BigQuery
from tests.io_connectors.sources.bigquery.recipes import (
    IDS,
    REVIEWS,
    billing,
    built,
    describing,
    ids,
    recipe,
    saved,
)
from tests.io_connectors.sources.reading import read
from tests.services.bigquery_proxy import DROP


@pytest.fixture
def query(reviews, request):
    """Its text is each test's own, so that none finds the result of another."""
    return f"SELECT id, price * 4 AS quarters FROM `{reviews}` -- {request.node.name}"


def source_of(query, **options):
    return BigQuery(query=query, billing_project="acme", **options)


def failing(reason, times):
    left = [reason] * times

    def edit(call, answer):
        if left and "CREATE TABLE" in json.dumps(call.body):
            answer["status"]["errorResult"] = {"reason": left.pop(), "message": "It went wrong"}

    return edit


def test_a_query_on_the_emulator_alone(query):
    assert built({"query": query}).to_pydict() == {"id": IDS, "quarters": IDS}


def test_it_runs_once_for_all_passes_into_a_table_that_expires(query, proxy):
    result = shardmill.build(
        recipe({"query": query, "max_billed_bytes": "1GB"}, rows=[{"dedup": {"by": "id"}}])
    )
    assert (result.rows_scanned, result.rows_written) == (2000, 1000)
    (job,) = proxy.jobs
    head, text = job["query"].split("\n")
    assert head.startswith("CREATE TABLE `acme.shardmill_temp_us.shardmill_")
    assert "expiration_timestamp = TIMESTAMP_ADD(CURRENT_TIMESTAMP(), INTERVAL 24 HOUR)" in head
    assert (text, job["maximumBytesBilled"]) == (query, "1000000000")


def test_the_result_goes_where_the_query_runs(query, proxy):
    def in_europe(call, answer):
        answer.get("jobReference", {})["location"] = "europe-west1"

    proxy.edit_answer = in_europe
    assert ids(read(source_of(query)).rows) == IDS
    (dataset,) = (call.body for call in proxy.calls if call.path.endswith("/datasets"))
    assert dataset["datasetReference"]["datasetId"] == "shardmill_temp_europe_west1"
    assert (dataset["location"], dataset["defaultTableExpirationMs"]) == (
        "europe-west1",
        "86400000",
    )
    jobs = [call.body["jobReference"] for call in proxy.calls if call.path.endswith("/jobs")]
    assert jobs[-1]["location"] == "europe-west1"


def test_results_are_closed_to_the_rest_of_the_project(query, proxy):
    owners = [{"role": "OWNER", "specialGroup": "projectOwners"}]
    others = [{"role": "READER", "specialGroup": "projectReaders"}]

    def with_default_access(call, answer):
        if "datasetReference" in answer and call.method != "PATCH":
            answer["access"] = owners + others

    proxy.edit_answer = with_default_access
    assert ids(read(source_of(query)).rows) == IDS
    assert [call.body["access"] for call in proxy.calls if call.method == "PATCH"] == [owners]


def test_a_dataset_of_ones_own(query, proxy):
    assert ids(read(source_of(query, temp_dataset="shop")).rows) == IDS
    assert proxy.jobs[0]["query"].startswith("CREATE TABLE `acme.shop.shardmill_")
    assert not any(call.path.endswith("/datasets") for call in proxy.calls)


def test_without_a_version_each_run_runs_it(query, proxy):
    assert all(shardmill.build(recipe({"query": query})).changed for _ in range(2))
    assert len(proxy.jobs) == 2


def test_with_a_version_commands_share_one_run(query, proxy, cli):
    file = saved({"query": query, "version": "1"})
    assert cli("preview", file).code == 0
    assert [shardmill.build(file).changed for _ in range(2)] == [True, False]
    assert len(proxy.jobs) == 1
    read(source_of(query, version="2"))
    assert len(proxy.jobs) == 2


def test_a_result_that_would_expire_within_a_session_is_made_again(query, proxy):
    source = source_of(query, version="1")
    for hours, jobs in ((24, 1), (7, 1), (5, 2)):
        proxy.edit_answer = describing(expirationTime=str(int(time.time() + hours * 3600) * 1000))
        assert ids(read(source).rows) == IDS
        assert len(proxy.jobs) == jobs


def test_a_lost_answer_does_not_run_it_twice(query, proxy):
    source = source_of(query)

    def after_the_dry_run(call, answer):
        if call.body.get("configuration", {}).get("dryRun"):
            proxy.rest_faults.append(("POST .*/jobs", DROP, ""))

    proxy.edit_answer = after_the_dry_run
    assert ids(read(source).rows) == IDS
    sent = [
        call.body["jobReference"]["jobId"] for call in proxy.calls if "jobReference" in call.body
    ]
    assert sent[1:] == [sent[1]] * 2


def test_it_waits_for_a_job_that_is_running(query, proxy):
    states = ["PENDING", "RUNNING", "RUNNING"]

    def slowly(call, answer):
        if states and answer.get("jobReference", {}).get("jobId", "").startswith("shardmill"):
            assert not proxy.sessions
            answer["status"]["state"] = states.pop(0)

    proxy.edit_answer = slowly
    assert ids(read(source_of(query)).rows) == IDS
    assert not states


def test_a_job_that_fails_in_passing_runs_again(query, proxy):
    proxy.edit_answer = failing("backendError", 2)
    assert ids(read(source_of(query)).rows) == IDS
    assert len(proxy.jobs) == 3


@pytest.mark.parametrize(
    ("reason", "problem"),
    [("invalidQuery", "It went wrong"), ("bytesBilledLimitExceeded", "max_billed_bytes: ")],
)
def test_a_job_that_fails_for_good_is_reported(query, proxy, reason, problem):
    proxy.edit_answer = failing(reason, 9)
    with pytest.raises(RecipeError, match=problem):
        built({"query": query})
    assert len(proxy.jobs) == 1


def test_only_a_select_is_run(bigquery, proxy):
    table = bigquery.load(REVIEWS)
    with pytest.raises(RecipeError, match=r"query: expected one SELECT .* DELETE"):
        built({"query": f"DELETE FROM `{table}` WHERE true"})
    assert bigquery.sql(f"SELECT COUNT(*) AS n FROM `{table}`") == [{"n": 1000}]
    assert not proxy.jobs


def test_a_mistake_in_the_query_is_the_recipes(reviews, cli):
    result = cli("check", saved({"query": f"SELECT prize FROM `{reviews}`"}))
    assert result.code == 2
    assert "sources.0.bigquery.query: " in result.err
    assert "prize" in result.err


def test_a_query_needs_a_project(query):
    with pytest.raises(RecipeError, match="Set billing_project"):
        BigQuery(query=query).partitions("/")


def test_looking_at_a_costly_query_bills_nothing(query, proxy, cli):
    proxy.edit_answer, file = billing(3 * 10**12), saved({"query": query})
    for command, code in (("check", 0), ("plan", 0), ("preview", 2)):
        result = cli(command, file)
        assert result.code == code
        assert "the query would bill 3.0 TB" in result.out + result.err
    assert json.loads(cli("plan", file, "--json").out)["billed"][0]["bytes"] == 3 * 10**12
    assert not proxy.jobs
    assert cli("preview", file, "--run-queries").code == 0
    assert json.loads(cli("plan", file, "--json", "--run-queries").out)["recipe"]["rows"] == 1000


def test_a_price_that_is_only_a_lower_bound_is_not_trusted(query, proxy, cli):
    proxy.edit_answer = billing(0, totalBytesProcessedAccuracy="LOWER_BOUND")
    assert "0 B or more" in cli("preview", saved({"query": query})).err
    assert not proxy.jobs


def test_a_query_above_the_limit_is_not_run(query, proxy):
    proxy.edit_answer = billing(2 * 10**9)
    with pytest.raises(RecipeError, match=r"would bill 2.0 GB, and the limit is 1.0 GB"):
        built({"query": query, "max_billed_bytes": "1GB"})
    assert not proxy.jobs


def test_a_view_is_read_with_a_query_of_the_used_columns(bigquery, reviews, proxy, cli):
    view = bigquery.new_name()
    bigquery.sql(f"CREATE VIEW `{view}` AS SELECT * FROM `{reviews}`")
    source = {"table": view, "where": "id < 5 -- a few"}
    assert "which is read with a query" in cli("check", saved(source)).out
    assert built(source, features={"id": {}}) == REVIEWS.select(["id"])[:5]
    (job,) = proxy.jobs
    assert f"\nSELECT `id` FROM `{view}` WHERE (" in job["query"]


def test_check_tries_the_statement_that_would_run(query, proxy, cli):
    file = saved({"query": query, "temp_dataset": "shop"})
    assert cli("check", file).code == 0
    tried = [call.body["configuration"] for call in proxy.calls if call.path.endswith("/jobs")]
    assert all(each["dryRun"] for each in tried)
    assert re.fullmatch(f"CREATE TABLE .* AS\n{re.escape(query)}", tried[-1]["query"]["query"])
    proxy.edit_answer = failing("invalidQuery", 1)
    done = cli("check", file)
    assert done.code
    assert "It went wrong" in done.err
