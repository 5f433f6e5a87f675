"""Long rows, which several threads load."""

import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from shardmill import DatasetError
from shardmill.loader import parallel
from tests.io_connectors.formats.shards import FORMATS
from tests.loader.datasets import plain, resumed, write
from tests.loader.test_resources import damage, loader_threads, run_python

TOKENS = np.random.default_rng(0).integers(0, 70_000, (300, 1000))
COLUMNS = {"id": np.arange(300), "tokens": pa.array(list(TOKENS))}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)
    monkeypatch.setattr(parallel, "_LONG_ROW_BYTES", 2000)


@pytest.mark.parametrize("format", FORMATS)
def test_threads_change_neither_batches_nor_states(tmp_path, monkeypatch, format):
    batches = write(tmp_path, COLUMNS, 200_000, format).shuffle(1).repeat(2).batch(7)
    threads, iterator = loader_threads(), iter(batches)
    seen = [(next(iterator), iterator.state_dict())]
    assert len(loader_threads() - threads) == 5
    seen += [(batch, iterator.state_dict()) for batch in iterator]
    assert loader_threads() <= threads
    for batch, _ in seen:
        assert np.array_equal(batch["tokens"], TOKENS[batch["id"]])
    assert plain(resumed(batches, seen[70][1])) == plain(batch for batch, _ in seen[71:])
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
    alone = iter(batches)
    assert [(batch["id"].tolist(), alone.state_dict()) for batch in alone] == [
        (batch["id"].tolist(), state) for batch, state in seen
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_writing_to_a_batch_changes_no_other(tmp_path, format):
    for batch in write(tmp_path, COLUMNS, format=format).take(20).repeat(9).batch(8):
        assert np.array_equal(batch["tokens"], TOKENS[batch["id"]])
        batch["tokens"][:], batch["id"][:] = -1, -1


@pytest.mark.parametrize("ragged", [False, True])
def test_tensors_keep_their_values_while_later_ones_load(tmp_path, ragged):
    batches = write(tmp_path, COLUMNS, 200_000).shuffle().repeat(3).batch(8)
    held = list(batches.to_tf(ragged=ragged))
    order = np.concatenate([batch["id"] for batch in batches])
    assert np.array_equal(np.concatenate([each["tokens"].numpy() for each in held]), TOKENS[order])


def test_a_function_is_called_from_one_thread(tmp_path):
    callers = set()

    def note(row):
        callers.add(threading.get_ident())
        return row

    rows = write(tmp_path, COLUMNS)
    for chain in rows.map(note), rows.filter(lambda row: bool(note(row))):
        batches = chain.batch(2)
        callers.clear()
        assert len(list(batches)) == 150
        assert len(callers) == 1


def test_damage_shows_after_the_batches_before_it(tmp_path):
    dataset, threads, seen = write(tmp_path, COLUMNS, 200_000), loader_threads(), []
    path, whole = damage(dataset)
    iterator = iter(dataset.batch(2))
    with pytest.raises(DatasetError, match=path.name):
        seen.extend(number for batch in iterator for number in batch["id"])
    assert seen
    assert loader_threads() <= threads
    path.write_bytes(whole)
    seen.extend(number for batch in iterator for number in batch["id"])
    assert seen == list(range(300))


def test_closing_ends_every_thread(tmp_path):
    threads = loader_threads()
    with iter(write(tmp_path, COLUMNS).repeat().batch(4)) as iterator:
        next(iterator)
    assert loader_threads() <= threads


def test_a_trainer_may_outlive_the_main_thread(tmp_path):
    write(tmp_path, {"blob": [bytes(100_000)] * 300})
    script = """
import sys, threading, shardmill
batches = shardmill.open(sys.argv[1]).batch(4)
next(iter(batches))
def train():
    threading.main_thread().join()
    print(len(list(batches)))
threading.Thread(target=train).start()
"""
    assert run_python(script, tmp_path).stdout == "75\n"


@pytest.mark.parametrize(("size", "most"), [(1, 5), (30 << 20, 2), (1 << 30, 1)])
def test_large_loads_are_not_started_together(size, most):
    planned = []

    def jobs():
        for number in range(20):
            planned.append(number)
            yield partial(SimpleNamespace, number=number, nbytes=size)
        raise KeyError("the plan")

    loads, ahead = parallel.run_in_order(jobs(), 4), []
    for number in range(20):
        assert next(loads).number == number
        ahead.append(len(planned) - number)
    assert max(ahead) == most
    with pytest.raises(KeyError, match="the plan"):
        next(loads)
