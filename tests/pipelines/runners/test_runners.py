"""The same recipe on other runners. A local build says what is right."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from importlib import metadata
from io import BytesIO
from pathlib import Path

import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import shardmill
from shardmill.pipelines import progress
from shardmill.pipelines.runners import launcher, remote, staging
from shardmill.pipelines.runners.dependencies import Dependencies, code_to_stage
from shardmill.pipelines.stages import Map, run_in_threads
from shardmill.storage.objects import Unavailable
from tests.services.dataflow import staged_files, work_on
from tests.services.servers import free_port, serving

FEATURES = {
    "id": {},
    "z": {"from": "id", "ops": ["z_score"]},
    "text": {"ops": ["words", "vocabulary"]},
}


def recipe_in(gcs, **keys):
    """Each source is a task of its own."""
    rows = [f"{n},w{n % 11} w{n % 3}\n" for n in range(600)]
    texts = ["id,text\n" + "".join(rows[start : start + 150]) for start in range(0, 600, 150)]
    sources = [{"csv": {"path": gcs.put(f"in/{n}.csv", text)}} for n, text in enumerate(texts)]
    return {"sources": sources, "features": FEATURES, "output": {"path": f"{gcs.url}/out"}} | keys


def assert_same_shards_as_a_local_build(gcs, recipe):
    shardmill.build(recipe, overrides={"output.path": "local"})
    keys = [url.removeprefix(f"{gcs.url}/") for url in shardmill.open(f"{gcs.url}/out").files]
    assert len(keys) == 4
    assert list(map(gcs.get, keys)) == [Path(p).read_bytes() for p in shardmill.open("local").files]


def test_two_workers_elsewhere_write_the_same_shards_and_report_faults(
    gcs, folder, tmp_path_factory
):
    jobs, pool = free_port(), free_port()
    beam, python = "apache_beam.runners", [sys.executable, "-m"]
    service = [*python, f"{beam}.portability.local_job_service_main", f"--port={jobs}"]
    workers = [*python, f"{beam}.worker.worker_pool_main", f"--service_port={pool}"]
    flags = [
        "--runner=PortableRunner",
        f"--job_endpoint=localhost:{jobs}",
        "--direct_num_workers=2",
    ]
    flags += ["--environment_type=EXTERNAL", f"--environment_config=localhost:{pool}"]
    elsewhere = tmp_path_factory.mktemp("workers")
    flags += ["--job_server_timeout=200"]
    # The pool starts its workers with whichever `python` it finds first.
    variables = {"TMPDIR": str(elsewhere), "PATH": os.path.dirname(sys.executable)}
    options = {"cwd": elsewhere, "env": os.environ | variables}
    with serving(service, jobs, **options), serving(workers, pool, **options):
        result = shardmill.build(recipe := recipe_in(gcs), beam_args=flags)
        assert (result.rows_written, result.rows_scanned) == (600, 1200)
        assert not os.listdir(folder) + gcs.keys(".shardmill/out/cache/jobs")
        gcs.put("bad.csv", "id\n1\nx\n")
        bad = {"sources": [{"csv": {"path": f"{gcs.url}/bad.csv"}}], "columns": {"id": "int64"}}
        with pytest.raises(shardmill.DataError, match=r'bad.csv:3: column "id": "x"'):
            shardmill.build(bad | {"output": {"path": f"{gcs.url}/bad"}}, beam_args=flags)
    assert_same_shards_as_a_local_build(gcs, recipe)


def test_a_dataflow_job_runs_from_what_it_stages(gcs, dataflow, folder, tmp_path_factory, cli):
    (folder / "cleaning.py").write_text(
        "def loud(texts):\n    import helping.upper\n    return helping.upper.each(texts)\n"
    )
    (folder / "helping").mkdir()
    (folder / "helping/upper.py").write_text("import jax\neach = lambda a: [t.upper() for t in a]")
    (folder / "private.py").write_text("KEY = 'not for workers'")
    model = {"type": "WordLevel", "vocab": {"?": 0, "w1": 1, "w2": 2}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    tokenizer["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    more = {
        "loud": {"from": "text", "ops": [{"python": {"function": "cleaning:loud"}}]},
        "ids": {"from": "text", "ops": [{"tokenizer": {"pretrained": "tokenizer.json"}}]},
    }
    (folder / "r.json").write_text(json.dumps(recipe_in(gcs, features=FEATURES | more)))
    dataflow.counters = {"rows_scanned": 1200}

    def work(job):
        hidden = folder.rename(f"{folder}-hidden")
        try:
            work_on(staged_files(gcs), tmp_path_factory.mktemp("worker"), "run")
        finally:
            hidden.rename(folder)

    dataflow.on_submit = work
    done = cli("build", "r.json", "--json", "--", *dataflow.flags(gcs))
    link = "https://console.cloud.google.com/dataflow/jobs/europe-west1/job-1?project=tests"
    assert f"Dataflow job: {link}\n" in done.err, done.err
    result = json.loads(done.out)
    assert (result["rows_written"], result["rows_scanned"], result["job"]) == (600, 1200, link)
    assert_same_shards_as_a_local_build(gcs, "r.json")
    files = staged_files(gcs)
    assert "pickled_main_session" not in files
    own = zipfile.ZipFile(BytesIO(files[f"shardmill_job-{shardmill.__version__}-py3-none-any.whl"]))
    assert [n for n in own.namelist() if n.endswith(".py")] == ["cleaning.py", "helping/upper.py"]
    pins = files["requirements.txt"].decode().split()
    for name in ("tensorflow", "apache-beam", "google-cloud-storage", "jax"):
        assert f"{name}=={metadata.version(name)}" in pins
    assert not [pin for pin in pins if pin.startswith(("pytest", "shardmill", "boto3"))]


def test_a_job_that_is_not_waited_for_says_so(gcs, dataflow, folder, cli):
    (folder / "r.json").write_text(json.dumps(recipe_in(gcs, features={"id": {}})))
    image = "--sdk_container_image=example.invalid/worker:1"
    for flag, jobs in (("--template_location=job.json", 0), ("--no_wait_until_finish", 1)):
        flag = flag.replace("job.json", str(folder / "job.json"))
        done = cli("build", "r.json", "--json", "--", *dataflow.flags(gcs), flag, image)
        assert (done.code, json.loads(done.out)["finished"]) == (0, False), done.err
        assert ("has not been waited for" in done.err) == bool(jobs)
        assert ("job.json. No job was started." in done.err) != bool(jobs)
        assert len(dataflow.jobs) == jobs
    assert "requirements.txt" not in staged_files(gcs)


@pytest.mark.parametrize(
    ("state", "refusal", "words"),
    [
        ("JOB_STATE_FAILED", None, "the job failed.*logs are at https://console"),
        ("JOB_STATE_CANCELLED", None, "the job was cancelled"),
        ("JOB_STATE_DONE", 403, "could not be submitted to DataflowRunner.*403"),
    ],
)
def test_a_job_that_does_not_finish_is_an_error(gcs, dataflow, state, refusal, words):
    dataflow.state, dataflow.fault = state, lambda request: refusal
    with pytest.raises(shardmill.ShardmillError, match=words):
        shardmill.build(recipe_in(gcs, features={"id": {}}), beam_args=dataflow.flags(gcs))


def stream_in(gcs):
    source = {"watch": {"path": f"{gcs.url}/in/*.jsonl"}}
    keys = {"columns": {"id": "int64"}, "features": {"id": {}}}
    return {"sources": [source], "output": {"path": f"{gcs.url}/out"}} | keys


@pytest.mark.parametrize("state", ["JOB_STATE_CANCELLED", "JOB_STATE_DRAINED"])
def test_a_stream_that_is_stopped_has_not_failed(gcs, dataflow, state):
    dataflow.state = state
    assert shardmill.build(stream_in(gcs), beam_args=dataflow.flags(gcs)).finished


def test_the_launcher_ends_a_stream_that_only_a_person_can_mend(gcs, dataflow, monkeypatch):
    def fail(job):
        (run,) = progress._watched
        error = json.dumps(["DataError", "a.jsonl:1: a new column", []])
        gcs.put(f"out/_shardmill/staged/spill/{run}.json", error)

    monkeypatch.setattr(remote, "ERROR_SECONDS", 0.05)
    dataflow.state, dataflow.on_submit = "JOB_STATE_RUNNING", fail
    with pytest.raises(shardmill.DataError, match="a new column"):
        shardmill.build(stream_in(gcs), beam_args=dataflow.flags(gcs))
    assert dataflow.state == "JOB_STATE_CANCELLED"


def test_an_image_of_the_users_needs_no_pins(folder):
    options = PipelineOptions(["--environment_type=DOCKER", "--environment_config=acme/worker"])
    staging.stage_dependencies(options, Dependencies(), str(folder))
    assert os.listdir(folder) == [f"shardmill-{shardmill.__version__}-py3-none-any.whl"]


def test_a_worker_leaves_a_passing_fault_to_its_runner(gcs, monkeypatch):
    def elsewhere(stages, state, *_):
        """A runner's retries, in a process that is not the launcher's."""
        with monkeypatch.context() as patch:
            patch.setattr(progress, "_watched", {})
            gcs.proxy.fault = lambda request: 503 if "2.csv" in request.path else None
            with pytest.raises(Unavailable) as raised:
                run_in_threads(stages[: list(map(type, stages)).index(Map) + 1], state)
            gcs.proxy.fault = lambda request: None
            assert "2.csv" in str(raised.value)
            return run_in_threads(stages, state)

    monkeypatch.setattr(launcher, "run_in_threads", elsewhere)
    assert shardmill.build(recipe_in(gcs, features={"id": {}})).rows_written == 600


def test_a_job_that_cannot_be_followed_is_not_said_to_have_failed(gcs, dataflow, folder, cli):
    (folder / "r.json").write_text(json.dumps(recipe_in(gcs, features={"id": {}})))
    dataflow.state = "JOB_STATE_RUNNING"
    dataflow.fault = lambda request: 403 if "/messages" in request.path else None
    done = cli("build", "r.json", "--", *dataflow.flags(gcs))
    assert done.code == 1
    assert "It may still be running" in done.err
    assert "Traceback" not in done.err


def test_a_misspelt_flag_does_not_pass_unnoticed(gcs, dataflow, folder, cli):
    (folder / "r.json").write_text(json.dumps(recipe_in(gcs, features={"id": {}})))
    command = ("build", "r.json", "--", *dataflow.flags(gcs))
    done = cli(*command, "--dry-run=True")
    assert (done.code, "Spell it --dry_run." in done.err) == (2, True), done.err
    done = cli(*command, "--dry_run=True", "--max_num_worker=3", "--worker_machine_type=e2-small")
    assert 'does not know --max_num_worker. Did you mean "max_num_workers"' in done.err
    assert done.err.count("warning") == 1
    assert "This was a dry run. No job was started." in done.err
    assert not dataflow.jobs


def test_local_paths_and_missing_flags_are_all_named_before_anything_is_touched(folder, cli):
    (folder / "r.yaml").write_text(
        "sources: [csv: {path: [gs://b/a.csv, data/b.csv]}]\noutput: {path: out/x}"
    )
    done = cli("build", "r.yaml", "--", "--runner", "DataflowRunner", "--project=p")
    assert done.code == 2
    assert "data/b.csv (sources.0.csv.path.1), out/x (output.path)" in done.err
    assert "Add --region=REGION --temp_location=gs://BUCKET/tmp." in done.err
    assert "file://" in cli("build", "r.yaml", "--", "--runner=FlinkRunner").err
    assert os.listdir(folder) == ["r.yaml"]


def test_a_module_that_is_neither_beside_the_recipe_nor_from_an_index_is_copied(
    folder, monkeypatch
):
    (folder / "lib/acme").mkdir(parents=True)
    (folder / "lib/acme/__init__.py").write_text("import json, yaml")
    (folder / "lib/acme/words.txt").write_text("the")
    monkeypatch.syspath_prepend(folder / "lib")
    contents = code_to_stage(Dependencies(frozenset({"acme.ops"}), str(folder)))
    assert sorted(contents.files) == ["acme/__init__.py"]
    assert contents.packages == {"PyYAML"}


def test_the_graph_has_one_size_for_any_number_of_files_and_vouches_for_the_rest(
    gcs, dataflow, tmp_path_factory
):
    flags = [*dataflow.flags(gcs), "--no_wait_until_finish", "--sdk_container_image=a.invalid/b"]
    source, sizes = {"csv": {"path": f"{gcs.url}/in"}}, []
    recipe = {"sources": [source], "features": FEATURES, "output": {"path": f"{gcs.url}/out"}}
    for files in (range(2), range(2, 200)):
        for number in files:
            gcs.put(f"in/{number}-{os.urandom(20).hex()}.csv", f"id,text\n{number},a b\n")
        for key in gcs.keys("tmp") + gcs.keys(".shardmill/out/cache/jobs"):
            gcs.delete(key)
        shardmill.build(recipe, beam_args=flags)
        sizes.append(len(staged_files(gcs)["pipeline.pb"]))
    assert abs(sizes[1] - sizes[0]) < 200
    for key in gcs.keys(".shardmill/out/cache/jobs"):
        gcs.put(key, pickle.dumps("another program's"))
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        work_on(staged_files(gcs), tmp_path_factory.mktemp("worker"), "run")
    (error,) = gcs.keys("out/_shardmill/staged/spill")
    assert b"has been deleted or changed since the job was submitted" in gcs.get(error)
