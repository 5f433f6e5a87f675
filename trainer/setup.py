"""The trainer's install: the same package, with only the dependencies of `shardmill.open`.

It keeps the name, so that pip replaces it with the full install, and no two packages share a file.
Its own folder and version keep pip and its cache from taking the one for the other.
"""

import re
import runpy
from pathlib import Path

from setuptools import setup

DEPENDENCIES = {
    *("cachetools", "google-crc32c", "numpy", "pyarrow", "pydantic", "xxhash"),
    # A variant and `shardmill inspect` look at the stored recipe, which imports these.
    *("isal", "pyyaml", "zstandard"),
}
EXTRAS = ("gcs", "images", "pandas", "s3")

full = runpy.run_path(str(Path(__file__).resolve().parents[1] / "setup.py"))["PROJECT"]
ranges = {re.split(r"[^\w-]", each)[0]: each for each in full["install_requires"]}
own = {
    "version": f"{full['version']}+trainer",
    "package_dir": {"shardmill": "../src/shardmill"},
    "install_requires": [ranges[name] for name in sorted(DEPENDENCIES)],
    "extras_require": {name: full["extras_require"][name] for name in EXTRAS},
}
setup(**full | own)
