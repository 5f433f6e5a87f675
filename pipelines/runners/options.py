"""Which runner Beam's flags choose, and whether a job could run there. It does not import Beam."""

import argparse
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardmill import storage
from shardmill.errors import UsageError, list_names

# DirectRunner would first try to download Prism, and then fall back to FnApiRunner.
_LOCAL = ("", "direct", "switchingdirect", "fnapi")
_FLAGS = (
    *("runner", "project", "region", "temp_location", "staging_location", "template_location"),
    *("environment_type", "dry_run", "direct_running_mode", "job_endpoint"),
)
_DATAFLOW_NEEDS = {"project": "ID", "region": "REGION", "temp_location": "gs://BUCKET/tmp"}


@dataclass(frozen=True)
class Runner:
    beam_args: Sequence[str]

    @functools.cached_property
    def flags(self) -> argparse.Namespace:
        if isinstance(self.beam_args, str):
            raise UsageError('beam_args is a list of flags, such as ["--runner=DataflowRunner"].')
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in _FLAGS:
            parser.add_argument(f"--{name}", nargs="?", default="", const="")
        for name in ("no_wait_until_finish", "streaming"):
            parser.add_argument(f"--{name}", action="store_true")
        return parser.parse_known_args(list(self.beam_args))[0]

    @property
    def name(self) -> str:
        return self.flags.runner.rpartition(".")[2].lower().removesuffix("runner")

    @property
    def is_local(self) -> bool:
        return self.name in _LOCAL

    @property
    def is_dataflow(self) -> bool:
        return self.name == "dataflow"

    @property
    def has_remote_workers(self) -> bool:
        is_here = self.flags.environment_type.upper() == "LOOPBACK" or self.name == "prism"
        return self.is_dataflow or not (self.is_local or is_here)

    @property
    def temp_location(self) -> str:
        return self.flags.temp_location or self.flags.staging_location

    @property
    def only_stages(self) -> bool:
        return self.is_dataflow and bool(self.flags.template_location or self.flags.dry_run)

    def check(self, paths: Mapping[str, str], base: str, more: Sequence[str] = ()) -> None:
        """Names all that is wrong at once. `paths` are those that workers use, by their keys."""
        problems = [*self._unreachable(paths, base), *more, *self._missing_flags()]
        if problems:
            raise UsageError(f"the job cannot run on {self.flags.runner}. {' '.join(problems)}")

    def _unreachable(self, paths: Mapping[str, str], base: str) -> list[str]:
        local = [
            f"{path} ({key})"
            for key, path in paths.items()
            if not storage.is_url(storage.resolve(path, base))
            and (self.is_dataflow or not path.startswith("file://"))
        ]
        if not (local and self.has_remote_workers):
            return []
        shared = "" if self.is_dataflow else ", or file:// for a disk that every worker mounts"
        return [
            f"Its workers cannot see local paths: {list_names(local)}. Use gs:// or s3://{shared}."
        ]

    def _missing_flags(self) -> list[str]:
        if not self.is_dataflow:
            return []
        given = vars(self.flags) | {"temp_location": self.temp_location}
        missing = [f"--{name}={what}" for name, what in _DATAFLOW_NEEDS.items() if not given[name]]
        problems = [f"Add {' '.join(missing)}."] if missing else []
        return problems + [
            f"--{name} must be a gs:// path, not {place}."
            for name in ("temp_location", "staging_location")
            if (place := getattr(self.flags, name)) and not place.startswith("gs://")
        ]
