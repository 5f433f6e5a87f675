"""The trainer's install, made by pip in a new environment.

Pip's packages are those of this environment, packed again, so the test needs no index.
"""

import json
import os
import re
import shlex
import subprocess
import venv
import zipfile
from importlib import metadata

import pytest
import tensorflow as tf
from packaging.requirements import Requirement

import shardmill
from shardmill.cli.arguments import make_parser
from tests.dataset.fixtures.generate import HERE as STORED
from tests.io_connectors.formats.shards import FORMATS
from tests.project.test_installing import ROOT, as_git_url, copy_checkout

OFFERED = ["cachetools", "google-crc32c", "numpy", "pyarrow", "pydantic", "pyyaml", "xxhash"]
OFFERED += ["isal", "zstandard", "setuptools"]
FULL = "needs the full install of shardmill, and this is the trainer's. Run `pip install .`"


def pack(name, folder):
    """Makes wheels of an installed package and of those that it needs."""
    found = metadata.distribution(name)
    tag = re.search(r"^Tag: (\S+)", found.read_text("WHEEL"), re.MULTILINE)[1]
    wheel = folder / f"{found.name.replace('-', '_')}-{found.version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w", strict_timestamps=False) as archive:
        for file in found.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.write(file.locate(), file)
    for need in map(Requirement, found.requires or ()):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            pack(need.name, folder)


class Environment:
    def __init__(self, home):
        self.root, self.wheels = home / "environment", home / "wheels"
        self.checkout = copy_checkout(home / "checkout")
        self.wheels.mkdir()
        for name in OFFERED:
            pack(name, self.wheels)
        venv.create(self.root, with_pip=True)

    def run(self, program, *arguments):
        own = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PIP_"))}
        own |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels), "PIP_NO_CACHE_DIR": "1"}
        command = [self.root / "bin" / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=self.checkout, env=own)

    def output(self, program, *arguments):
        done = self.run(program, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, script, *arguments):
        return self.output("python", "-c", f"import shardmill, sys\n{script}", *arguments)

    def versions(self):
        listed = json.loads(self.output("pip", "list", "--format=json"))
        return {each["name"].lower(): each["version"] for each in listed}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    made = Environment(tmp_path_factory.mktemp("trainer"))
    documented = re.search(
        r"^pip install \./trainer.*", (ROOT / "docs/reference/loader.md").read_text(), re.M
    )
    made.output(*shlex.split(documented[0], comments=True))
    return made


def test_it_is_small_and_consistent(trainer):
    assert sum(path.lstat().st_blocks * 512 for path in trainer.root.rglob("*")) < 350e6
    assert not {"tensorflow", "apache-beam", "numba"} & trainer.versions().keys()
    assert "No broken requirements" in trainer.output("pip", "check")


def test_every_format_gives_batches(trainer):
    script = """
for path in sys.argv[1:]:
    rows = shardmill.open(path)
    assert rows.to_arrow()["lines"].to_pylist() == [[[1, None], [], None], [], None]
    (batch,) = rows.select(["id", "text", "pair"]).shuffle(0).batch(3)
    print(sorted(zip(batch["id"].tolist(), batch["text"], batch["pair"].tolist())))
"""
    expected = [(0, "b a b", [1.0, 2.0]), (1, "", [3.0, 4.0]), (2, None, [5.0, 6.0])]
    printed = trainer.python(script, *(STORED / name for name in FORMATS))
    assert printed.splitlines() == [str(expected)] * len(FORMATS)


def test_fitted_grown_and_shared_datasets_open(trainer, folder):
    (folder / "a.csv").write_text("id\n0\n1\n2\n")
    variants = {"even": {"rows": [{"filter": {"column": "id", "not_equals": 1}}]}}
    sources = [{"csv": {"path": "a.csv"}}]
    shardmill.build({"sources": sources, "variants": variants, "output": {"path": "out"}})
    script = """
fitted, grown, shared = sys.argv[1:]
print(next(iter(shardmill.open(fitted).pack("tokens", 4).batch(1)))["tokens"].tolist())
print(next(iter(shardmill.open(grown, follow=True).batch(4)))["id"].tolist())
print(shardmill.open(shared, variant="even").to_arrow()["id"].to_pylist())
"""
    printed = trainer.python(script, STORED / "fitted", STORED / "grown", folder / "out")
    assert printed.splitlines() == ["[[2, 3, 2, 0]]", "[0, 1, 2, 3]", "[0, 2]"]


def test_steps_need_no_pandas(trainer):
    """Parts of Arrow import it, and only the full install has it."""
    script = """
rows = shardmill.open(sys.argv[1]).fill_nulls({"price": 2.5}).select(["price", "day", "cost"])
doubled = rows.map(lambda row: {**row, "price": row["price"] * 2}).filter(lambda r: r["price"] < 9)
(batch,) = doubled.batch(2)
print(batch["price"].tolist(), *batch["day"], *batch["cost"])
"""
    assert trainer.python(script, STORED / "parquet") == "[5.0, -1.0] NaT 1969-12-31 None 0.00\n"


def test_torch_and_jax_take_its_batches(trainer):
    """They come from this environment, after everything that the new one has."""
    script = """
sys.path.append(sys.argv[2])
import jax, torch
batches = shardmill.open(sys.argv[1]).select(["id"]).batch(3)
(tensors,) = torch.utils.data.DataLoader(batches.to_torch(), batch_size=None, num_workers=1)
print(tensors["id"].sum().item(), jax.numpy.sum(next(iter(batches))["id"]))
assert not {"tensorflow", "apache_beam", "numba"} & set(sys.modules)
"""
    packages = metadata.distribution("torch").locate_file("")
    assert trainer.python(script, STORED / "binary", packages).split() == ["3", "3"]


def test_everything_else_says_what_to_install(trainer, folder):
    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        example = tf.train.Example()
        example.features.feature["n"].int64_list.value.append(1)
        writer.write(example.SerializeToString())
    shardmill.index(folder)
    batches = f"shardmill.open({str(STORED / 'tar')!r}).batch(2)"
    expected = {
        "from shardmill import build; build('recipe.yaml')": f"shardmill.build {FULL}",
        "shardmill.load_transform('out')": f"shardmill.load_transform {FULL}",
        "shardmill.stream('recipe.yaml')": f"shardmill.stream {FULL}",
        "shardmill.Recipe.from_file('recipe.yaml')": f"shardmill.Recipe {FULL}",
        "class Own(shardmill.BaseSaver): pass": f"shardmill.BaseSaver {FULL}",
        "from shardmill.io_connectors import Read; Read()": f"Read {FULL}",
        "from shardmill.transforms import Apply; Apply()": f"Apply {FULL}",
        f"shardmill.open({str(STORED / 'shared')!r}, variant='letters')": f"run, which {FULL}",
        f"shardmill.open({str(folder)!r})": f"indexed in place {FULL}",
        f"{batches}.to_tf()": "`pip install tensorflow`",
        f"{batches}.to_torch()": "`pip install torch`",
        "shardmill.open('gs://bucket/out')": 'pip install "./trainer[gcs]"',
        "shardmill.open('s3://bucket/out')": 'pip install "./trainer[s3]"',
    }
    script = """
from shardmill import *
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except shardmill.UsageError as error:
        print(error)
"""
    messages = trainer.python(script, *expected).splitlines()
    for message, part in zip(messages, expected.values(), strict=True):
        assert part in message


def test_two_commands_work_and_the_others_say_what_to_install(trainer):
    inspected = json.loads(trainer.output("shardmill", "inspect", STORED / "fitted", "--json"))
    assert inspected["sample"]["rows"][0] == {"id": 0, "tokens": [2, 3, 2]}
    assert json.loads(trainer.output("shardmill", "verify", STORED / "tar", "--json"))["ok"]
    commands = re.findall(r"^    (\w+)", make_parser().format_help(), re.MULTILINE)
    assert {"build", "report", "init"} < set(commands)
    for command in set(commands) - {"inspect", "verify"}:
        help_text = trainer.output("shardmill", command, "--help")
        example = shlex.split(help_text.partition("example:")[2].partition(">")[0])
        done = trainer.run(*example)
        assert done.returncode == 2
        assert done.stderr.startswith(f"error: `shardmill {command}` {FULL}")
        assert done.stderr.count("\n") == 1


def test_the_full_install_replaces_it_and_the_git_url_brings_it_back(trainer):
    done = trainer.run("pip", "install", "--dry-run", ".")
    assert "No matching distribution found for apache-beam" in done.stderr
    trainer.output("pip", "install", "--no-deps", ".")
    assert trainer.versions()["shardmill"] == shardmill.__version__
    assert len(list(trainer.root.glob("lib/*/site-packages/shardmill*-info"))) == 1
    assert trainer.python("print(shardmill.Recipe.__module__)") == "shardmill.recipe.model\n"
    trainer.output("pip", "install", f"{as_git_url(trainer.checkout)}#subdirectory=trainer")
    assert trainer.versions()["shardmill"] == f"{shardmill.__version__}+trainer"
    assert trainer.python("print(len(shardmill.open(sys.argv[1])))", STORED / "tar") == "3\n"
