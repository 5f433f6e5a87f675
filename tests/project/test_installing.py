"""The package works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGED = ["src", "io_connectors", "pipelines", "transforms", "setup.py", "pyproject.toml"]
PACKAGED += ["MANIFEST.in", "README.md", "LICENSE", "requirements.txt", "trainer"]
LEFT_BY_TOOLS = ("__pycache__", ".egg-info", "build")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(target):
    def leave_out(folder, names):
        unpackaged = set(names) - set(PACKAGED) if Path(folder) == ROOT else set()
        return unpackaged | {name for name in names if name.endswith(LEFT_BY_TOOLS)}

    return shutil.copytree(ROOT, target, symlinks=True, ignore=leave_out)


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


def as_wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def as_git_url(checkout):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_recipe(package, checkout, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(checkout))
    shutil.rmtree(checkout)
    work.mkdir()
    (work / "a.csv").write_text("n\n1\n3\n")
    (work / "transforms.py").write_text("raise RuntimeError('this must not shadow anything')")
    (work / "r.yaml").write_text(
        "sources: [csv: {path: a.csv}]\nfeatures: {n: {ops: [z_score]}}\noutput: {path: out}"
    )
    script = "import shardmill as s; s.build('r.yaml'); print(s.__file__, s.open('out')[1]['n'])"
    printed = run(
        sys.executable, "-c", script, cwd=work, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert printed.split() == [str(site / "shardmill/__init__.py"), "1.0"]


def test_a_checkout_without_its_links_builds_no_wheel(checkout):
    (checkout / "src/shardmill/pipelines").unlink()
    done = subprocess.run([sys.executable, "setup.py", "--name"], cwd=checkout, capture_output=True)
    assert b"lacks pipelines" in done.stderr


def test_the_demo_learns(tmp_path):
    example = shutil.copytree(ROOT / "examples/reviews", tmp_path / "reviews")
    run(sys.executable, example / "make_data.py")
    run(sys.executable, "-m", "shardmill", "build", example / "recipe.yaml", "--overwrite")
    accuracy, *guesses = run(sys.executable, example / "train.py").splitlines()
    assert float(accuracy.split()[-1].rstrip("%")) > 85
    assert guesses == ["The tent is superb: good", "The lamp never worked: bad"]
