"""A build on Prism."""

from tests.cluster import engines
from tests.cluster.programs import fetched


def test_the_rows_are_those_of_a_local_build(job, tmp_path_factory):
    with engines.prism(tmp_path_factory.mktemp("prism")) as flags:
        job.check([*flags, *job.worker_flags])


def test_beam_starts_it_for_workers_in_the_launcher(job):
    job.check(["--runner=PrismRunner", f"--prism_location={fetched('prism')}"])
