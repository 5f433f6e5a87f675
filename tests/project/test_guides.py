"""The README, the tutorial and each guide can be followed in an empty folder."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import shardmill
from shardmill.cli.arguments import parse_arguments
from shardmill.io_connectors.source import SOURCES
from shardmill.recipe.syntax import parse
from tests.project.pages import DOCS, GUIDES, ROOT, blocks_of, name_of


def comparable(output):
    """Times and sizes vary between runs and releases."""
    return " ".join(re.sub(r"[\d.]+ (s|[kM]?B)\b", "…", output).split())


@pytest.fixture
def follow(folder, cli, capfd):
    """Runs a block, and returns what it has printed."""
    known = {"__name__": "__main__"}

    def run(block):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.kind == "yaml":
            keys = parse(block.text, "block").value
            assert SOURCES.parse(keys[0]) if isinstance(keys, list) else shardmill.Recipe.of(keys)
        elif block.kind == "python":
            program = compile(block.text, "block", "exec")
            capfd.readouterr()
            exec(program, known) if block.runs else None
            return capfd.readouterr().out
        return "".join(command(words, block.runs) for words in block.commands)

    def command(words, runs):
        if not runs:
            assert parse_arguments(words).beam_args
            return ""
        words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
        done = cli(*words)
        assert done.code == 0, (words, done.err)
        if target:
            Path(target).write_text(done.out)
        # Ahead of the summary come lines of progress, which depend on how long each pass takes.
        return done.out + "".join(done.err.partition("Built ")[1:])

    return run


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_gives_the_output_that_it_shows(page, follow):
    blocks = blocks_of(page)
    assert blocks[0].runs
    assert any(block.output for block in blocks)
    for block in blocks:
        printed = follow(block)
        assert not block.output or comparable(printed) == comparable(block.output)


def test_the_readme_builds_is_edited_and_builds_again(follow):
    follow(blocks_of(DOCS / "tutorial.md")[0])
    commands, recipe, program = blocks_of(ROOT / "README.md")
    follow(commands)
    follow(recipe)
    assert shardmill.build("reviews.yaml").changed
    follow(program)
    fresh = shardmill.build("reviews.yaml", overrides={"output.path": "fresh/out/reviews"})
    assert comparable(repr(fresh).replace("fresh/", "")) == comparable(recipe.output)


def test_the_scheduled_task_tells_its_outcomes_apart(follow, monkeypatch):
    airflow = mock.Mock(AirflowFailException=PermissionError)
    for name in ("pendulum", "airflow", "airflow.exceptions", "airflow.sdk"):
        monkeypatch.setitem(sys.modules, name, airflow)
    data, recipe, *_, program = blocks_of(DOCS / "guides/daily-builds.md")
    follow(data)
    follow(recipe)
    exec(program.text, dag := {})
    dag["COMMAND"][:1] = [sys.executable, "-m", "shardmill"]
    assert dag["build"]()["rows_written"] == 200
    Path("days/2.csv").write_text("text,stars\n" + "Fine,3\n" * 9 + "1,2,3\n")
    with pytest.raises(RuntimeError, match=r"2\.csv:11"):
        dag["build"]()
    Path("days").rename("gone")
    with pytest.raises(PermissionError, match="no file matches"):
        dag["build"]()
