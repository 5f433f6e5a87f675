import pytest

from tests.cluster.apache_kafka import broker_in
from tests.cluster.jobs import Job


@pytest.fixture
def job(gcs, folder):
    return Job(gcs, folder)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with broker_in(tmp_path_factory.mktemp("kafka")) as started:
        yield started


@pytest.fixture
def kafka(broker):
    """In the place of the mock, with no topics."""
    yield broker
    broker.clear()
