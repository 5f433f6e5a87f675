"""A store in memory that speaks enough of S3, delays each answer and counts what it is asked.

moto takes milliseconds for a request, and sorts the whole bucket for each page of a listing.
"""

import asyncio
import contextlib
import multiprocessing
import os
import re
import socket
import zlib
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from sortedcontainers import SortedDict

DELAY = 0.03
URL = "s3://bucket"

_PROCESSES = multiprocessing.get_context("fork")
_ENTRY = (
    "<Contents><Key>{}</Key><LastModified>2099-01-01T00:00:00.000Z</LastModified><ETag>{}</ETag>"
    "<Size>{}</Size><StorageClass>STANDARD</StorageClass></Contents>"
)


class SlowBucket:
    """It has a process of its own, so that it shares no interpreter with what is measured."""

    def __init__(self, objects=(), delay=DELAY):
        self._objects = SortedDict({key: _stored(data) for key, data in objects})
        self._delay = delay
        self._counts = _PROCESSES.Array("q", 3, lock=False)
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.endpoint = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    @property
    def counts(self):
        """The requests so far, the bytes that it has sent, and those that it has received."""
        return tuple(self._counts)

    @contextlib.contextmanager
    def running(self):
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "anonymous")
        os.environ.update(keys, AWS_ENDPOINT_URL=self.endpoint, AWS_DEFAULT_REGION="us-east-1")
        process = _PROCESSES.Process(target=lambda: asyncio.run(self._serve()), daemon=True)
        process.start()
        try:
            yield self
        finally:
            process.kill()
            self._socket.close()

    def put(self, key, data):
        urlopen(Request(f"{self.endpoint}/bucket/{quote(key)}", data, method="PUT")).close()

    async def _serve(self):
        await (await asyncio.start_server(self._talk, sock=self._socket)).serve_forever()

    async def _talk(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
                method, target, _ = first.split()
                headers = {a.lower(): b for a, b in (each.split(": ", 1) for each in lines)}
                if "expect" in headers:
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await asyncio.sleep(self._delay)
                status, data, tag = self._answer(method, urlsplit(target), headers, body)
                head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(data)}\r\nETag: {tag}\r\n"
                writer.write(f"{head}Last-Modified: Thu, 01 Jan 2099 00:00:00 GMT\r\n\r\n".encode())
                writer.write(sent := b"" if method == "HEAD" else data)
                for place, count in enumerate((1, len(sent), len(body))):
                    self._counts[place] += count

    def _answer(self, method, url, headers, body):
        key = unquote(url.path).partition("/bucket")[2].removeprefix("/")
        if method == "POST":
            for each in ElementTree.fromstring(body).iterfind(".//{*}Key"):
                self._objects.pop(each.text, None)
            return 200, b"<DeleteResult/>", ""
        if not key:
            return 200, self._page(dict(parse_qsl(url.query))).encode(), ""
        data, tag = self._objects.get(key, (None, ""))
        if data is None and (method in ("GET", "HEAD") or "x-amz-copy-source" in headers):
            return 404, b"", ""
        if headers.get("if-match", tag) != tag or (tag and "if-none-match" in headers):
            return 412, b"", ""
        if method == "DELETE":
            self._objects.pop(key, None)
            return 204, b"", ""
        if "x-amz-copy-source" in headers:
            return 200, b"<CopyObjectResult/>", tag
        if method == "PUT":
            self._objects[key] = _stored(body)
            return 200, b"", self._objects[key][1]
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("range", "")):
            return 206, memoryview(data)[int(span[1]) : int(span[2]) + 1], tag
        return 200, data, tag

    def _page(self, query):
        prefix, entries, more = query.get("prefix", ""), [], ""
        for key in self._objects.irange(query.get("continuation-token", prefix)):
            if not key.startswith(prefix):
                break
            if len(entries) == int(query["max-keys"]):
                more = f"<NextContinuationToken>{key}</NextContinuationToken>"
                break
            data, tag = self._objects[key]
            entries.append(_ENTRY.format(key, tag, len(data)))
        return f"<ListBucketResult>{''.join(entries)}{more}</ListBucketResult>"


def _stored(data):
    return data, f'"{zlib.crc32(data):08x}"'
