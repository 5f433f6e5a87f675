"""A build on Prism."""

import json
from pathlib import Path

from tests.cluster import engines
from tests.cluster.programs import fetched


def test_a_job_that_has_lost_its_worker_is_finished_by_the_next(job, tmp_path_factory):
    def lose_it(launcher):
        """Prism tries nothing again."""
        job.writers(launcher, 1)[0].kill()
        (job.signals / "hold").unlink()
        assert "the job failed" in launcher.communicate(timeout=120)[1]
        assert not job.bucket.keys("data/out/manifest.json")
        Path(f"{job.project}-gone").rename(job.project)
        recipe = json.loads((job.project / "recipe.json").read_text())
        return job.start(recipe, recipe["output"]["path"], *flags, *job.worker_flags)

    (job.signals / "hold").touch()
    with engines.prism(tmp_path_factory.mktemp("prism")) as flags:
        job.check([*flags, *job.worker_flags], lose_it)


def test_beam_starts_it_for_workers_in_the_launcher(job):
    job.check(["--runner=PrismRunner", f"--prism_location={fetched('prism')}"])
