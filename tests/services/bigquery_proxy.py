"""Stands before the BigQuery emulator, to record calls, inject faults and do what it does not.

As the real service may, it deals a table's rows out differently in each session, and sends many
small batches. It also honours offsets, which the emulator ignores.
"""

import contextlib
import http.client
import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import numpy as np
import pyarrow as pa
from google.cloud.bigquery_storage_v1 import BigQueryReadClient, types

from tests.services.bigquery import variables

BATCH_ROWS = 50
DROP = "drop"
"""In place of a status: passes the request on, and hangs up before the answer."""


class Proxy:
    def __init__(self, emulator):
        self._emulator = emulator
        self.calls, self.sessions, self.reads = [], [], []
        self.batches_sent = 0
        self.rest_faults = []
        """Each is a pattern of "METHOD path", a status and a reason, and is used once."""
        self.edit_answer = lambda call, answer: None
        self.session_faults = []
        """Each is a gRPC status and a message, and is used once."""
        self.read_fault = lambda request, batches_sent: None
        self.rows = None
        """To serve in place of the emulator's."""
        self.stream_count, self.stream_bytes = 4, 16 << 20
        self._streams, self._job_ids = {}, set()

    @property
    def jobs(self):
        """The configuration of each query that was sent to be run."""
        sent = [call.body["configuration"] for call in self.calls if call.path.endswith("/jobs")]
        return [each["query"] for each in sent if not each.get("dryRun")]

    def expire_sessions(self):
        self._streams.clear()

    def answer(self, method, path, data):
        call = SimpleNamespace(
            method=method, path=path.partition("?")[0], body=json.loads(data or "{}")
        )
        self.calls.append(call)
        faults = (f for f in self.rest_faults if re.search(f[0], f"{method} {call.path}"))
        if fault := next(faults, None):
            self.rest_faults.remove(fault)
            if fault[1] != DROP:
                return _refusal(*fault[1:])
        if job := call.body.get("jobReference", {}).get("jobId"):
            if job in self._job_ids:
                return _refusal(409, "duplicate")
            self._job_ids.add(job)
        upstream = http.client.HTTPConnection("127.0.0.1", self._emulator.rest_port)
        with contextlib.closing(upstream):
            upstream.request(method, path, data, {"Content-Type": "application/json"})
            response = upstream.getresponse()
            answer = json.loads(response.read())
        if response.status == 200:
            self.edit_answer(call, answer)
        return (DROP if fault else response.status), answer

    def create_session(self, request, context):
        self.sessions.append(request)
        if self.session_faults:
            context.abort(*self.session_faults.pop(0))
        try:
            rows = self._fetch(request) if self.rows is None else self.rows
        except Exception as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:200])
        order = np.random.default_rng(len(self.sessions)).permutation(len(rows))
        count = min(self.stream_count, request.max_stream_count, len(rows))
        own = {f"{uuid.uuid4().hex}/streams/{n}": rows.take(order[n::count]) for n in range(count)}
        self._streams |= own
        return types.ReadSession(
            streams=[{"name": name} for name in own],
            arrow_schema={"serialized_schema": rows.schema.serialize().to_pybytes()},
            estimated_total_bytes_scanned=count * self.stream_bytes,
        )

    def _fetch(self, request):
        with grpc.insecure_channel(f"127.0.0.1:{self._emulator.read_port}") as channel:
            transport = BigQueryReadClient.get_transport_class("grpc")(channel=channel)
            client = BigQueryReadClient(transport=transport)
            session = client.create_read_session(request, retry=None)
            answers = [one for each in session.streams for one in client.read_rows(each.name)]
        schema = pa.ipc.read_schema(pa.py_buffer(session.arrow_schema.serialized_schema))
        parts = [pa.py_buffer(each.arrow_record_batch.serialized_record_batch) for each in answers]
        return pa.Table.from_batches([pa.ipc.read_record_batch(p, schema) for p in parts], schema)

    def read_rows(self, request, context):
        self.reads.append(request)
        if (rows := self._streams.get(request.read_stream)) is None:
            problem = f"there was an error operating on '{request.read_stream}': session expired at"
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{problem} 2024-08-21T00:06:18")
        schema = {"serialized_schema": rows.schema.serialize().to_pybytes()}
        for sent, start in enumerate(range(request.offset, len(rows), BATCH_ROWS)):
            if fault := self.read_fault(request, sent):
                context.set_trailing_metadata(fault[2:])
                context.abort(*fault[:2])
            (batch,) = rows.slice(start, BATCH_ROWS).combine_chunks().to_batches()
            self.batches_sent += 1
            yield types.ReadRowsResponse(
                row_count=len(batch),
                arrow_record_batch={"serialized_record_batch": batch.serialize().to_pybytes()},
                arrow_schema=None if sent else schema,
                stats={"progress": {"at_response_end": (start + len(batch)) / len(rows)}},
            )


def _refusal(status, reason):
    error = {"reason": reason, "message": f"Refused: {reason}"}
    return status, {"error": {"code": status, "message": error["message"], "errors": [error]}}


class _Rest(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.proxy.answer(self.command, self.path, data)
        if status != DROP:
            content = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxying(emulator, monkeypatch):
    proxy = Proxy(emulator)
    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            proxy.create_session,
            types.CreateReadSessionRequest.deserialize,
            types.ReadSession.serialize,
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(
            proxy.read_rows, types.ReadRowsRequest.deserialize, types.ReadRowsResponse.serialize
        ),
    }
    service = "google.cloud.bigquery.storage.v1.BigQueryRead"
    with ThreadPoolExecutor(16) as pool, ThreadingHTTPServer(("127.0.0.1", 0), _Rest) as rest:
        reader = grpc.server(pool, [grpc.method_handlers_generic_handler(service, methods)])
        ports = rest.server_port, reader.add_insecure_port("127.0.0.1:0")
        for name, value in variables(*ports).items():
            monkeypatch.setenv(name, value)
        rest.proxy = proxy
        reader.start()
        threading.Thread(target=rest.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            rest.shutdown()
            reader.stop(None).wait()
