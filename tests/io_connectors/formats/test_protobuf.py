"""Decoding many variable-length integers at once."""

import numpy as np
import pytest

from shardmill.io_connectors.formats.tfrecord import protobuf, varints

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "bits", [7, 8, 9, 14, 15, 16, 17, 21, 22, 28, 29, 32, 33, 35, 56, 57, 63, 64]
)
@pytest.mark.parametrize("count", [0, 1, 2, 5, 150_000])
def test_runs_come_back(bits, count):
    random = np.random.default_rng(count)
    values = random.integers(0, 2**bits, count, np.uint64)
    values = (values >> random.integers(0, bits, count, np.uint64)).view(np.int64)
    values[:1] = np.uint64(2**bits - 1).view(np.int64)
    runs = np.sort([0, 0, *random.integers(0, count + 1, 20), count, count])
    data, offsets = protobuf.encode_varints(values)
    decoded, found = varints.decode_varints(data, offsets[runs])
    assert np.array_equal(decoded, values)
    assert np.array_equal(found, runs)


@pytest.mark.parametrize("most", [200, 30_000, 65_535, 65_536, 2**32, 2**63 - 1])
def test_the_bytes_of_protocol_buffers_itself_are_read(most):
    from tensorflow.core.example.feature_pb2 import Int64List

    values = [most, 0, 127, 128, *np.random.default_rng(0).integers(0, most, 500).tolist()]
    for own in values, [*values, -1, -(2**63)]:
        message = np.frombuffer(Int64List(value=own).SerializeToString(), np.uint8)
        # After the tag and a length of two bytes.
        data = message[3:]
        assert varints.decode_varints(data, np.array([0, len(data)]))[0].tolist() == own
