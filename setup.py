"""Packaging. Dependency ranges are here; requirements.txt pins a set known to work."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
LINKED_PACKAGES = ("io_connectors", "pipelines", "transforms")


def packages() -> list[str]:
    """Lists the packages, and refuses a checkout in which Git wrote the links as plain files."""
    found = find_packages(str(ROOT / "src"))
    missing = [name for name in LINKED_PACKAGES if f"shardmill.{name}" not in found]
    if missing:
        raise SystemExit(
            f"src/shardmill lacks {', '.join(missing)}, which are symbolic links to the top-level "
            "folders. Clone with `git clone -c core.symlinks=true`, or install from a wheel."
        )
    return found


def version() -> str:
    source = (ROOT / "src/shardmill/version.py").read_text(encoding="utf-8")
    return re.findall(r'^VERSION = "(.+)"', source, re.MULTILINE)[0]


# trainer/setup.py reads this too.
PROJECT = dict(  # noqa: C408
    name="shardmill",
    version=version(),
    description="Turns raw data into training data, exactly and fast.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    package_dir={"": "src"},
    packages=packages(),
    package_data={"shardmill": ["py.typed", "reports/templates/*"]},
    install_requires=[
        "apache-beam[gcp]>=2.78,<3",
        "array-record>=0.10,<1; sys_platform == 'linux' or platform_machine == 'arm64'",
        "cachetools>=6.0,<8",
        "charset-normalizer>=3.3,<4",
        "cloudpickle>=3.1,<4",
        "duckdb>=2,<3",
        "google-crc32c>=1.9.1,<2",
        "huggingface-hub>=1,<3",
        "isal>=1.7,<2",
        "jinja2>=3.1.6,<4",
        # Before 3.16, a model takes an extra key of a batch, such as a mask, for one of its inputs.
        "keras>=3.16,<4",
        "numba>=0.68,<1",
        "numpy>=2,<3",
        "packaging>=24",
        "pillow>=12,<14",
        "pyarrow>=25,<27",
        # It has no wheel for Linux on ARM, and installing must need no compiler.
        "pycld2>=0.42,<1; platform_machine != 'aarch64'",
        "pydantic>=2.11,<3",
        "pyyaml>=6,<7",
        "sentencepiece>=0.2,<0.3",
        "simplejpeg>=1.9,<2",
        "soundfile>=0.13,<1",
        "soxr>=1,<2",
        "tensorflow>=2.21,<2.22",
        "tensorflow-text>=2.21,<2.22",
        "tensorflow-transform>=1.21,<1.22",
        "tfx-bsl>=1.21,<1.22",
        # Release 1 is several times as fast, and `transformers` requires an earlier one.
        "tokenizers>=0.22,<2",
        "xxhash>=3.5,<5",
        "zstandard>=0.23,<1",
    ],
    extras_require={
        # The full install has this already, through Beam.
        "gcs": ["google-cloud-storage>=3,<4"],
        # These too.
        "images": ["pillow>=12,<14", "simplejpeg>=1.9,<2"],
        "pandas": ["pandas>=2.2"],
        "avro": ["fastavro>=1.12,<2", "cramjam>=2.9,<3", "backports.zstd>=1,<2"],
        "delta": ["deltalake>=1.7,<2"],
        "excel": ["python-calamine>=0.12,<1"],
        # The source calls two of its private functions.
        "iceberg": ["pyiceberg>=0.12,<0.13"],
        "kafka": ["confluent-kafka>=2.8,<3"],
        "s3": ["boto3>=1.36,<2"],
        "sql": ["adbc-driver-postgresql>=1.13,<2", "pymysql>=1.2.4,<2"],
        "dev": [
            "shardmill[avro,delta,excel,iceberg,kafka,s3,sql]",
            "build",
            "datasets",
            "grain",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "jax",
            "jsonschema",
            "megatron-core",
            "mkdocs>=1.6,<2",
            "mkdocs-material",
            "mypy",
            "openpyxl",
            "polars",
            "psutil",
            "pyiceberg[pyiceberg-core,sql-sqlite]",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "torch",
            "types-cachetools",
            "types-PyYAML",
            "uv",
            "webdataset",
        ],
    },
    entry_points={"console_scripts": ["shardmill = shardmill.cli.main:run"]},
)

if __name__ == "__main__":
    setup(**PROJECT)
