"""The life of a request: credentials, limits, faults, the operation, latency, the reply."""

import asyncio
import math
import random
import time
from collections import defaultdict
from urllib.parse import parse_qsl

from aiohttp import web

from stager.simulator.auth import API_VERSION, TOKEN_PATHS, Authorizer, TokenEndpoint
from stager.simulator.blobs import Container
from stager.simulator.messages import Refusal, Reply, Request, Stats, http_date, parse
from stager.simulator.network import ReplySender
from stager.simulator.operations import delete_blob, get_blob, get_block_list, list_blobs, put_blob
from stager.simulator.settings import NO_FAULT, Fault, Settings


class TokenBucket:
    """Starts full, and may go into debt, since one reply can be larger than it."""

    def __init__(self) -> None:
        self._level = math.inf
        self._filled_at = 0.0

    def has_room(self, rate: float | None, burst: float, now: float) -> bool:
        if rate is None:
            self._level = math.inf
        else:
            self._level = min(self._level + (now - self._filled_at) * rate, max(1, rate * burst))
        self._filled_at = now
        return self._level >= 1

    def spend(self, amount: int) -> None:
        self._level -= amount


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.containers = defaultdict(Container, {settings.container: Container()})
        self.authorizer = Authorizer()
        self._tokens = TokenEndpoint(self.authorizer)
        self.faults: list[Fault] = []
        self.stats = Stats()
        self.log: list[Request] = []
        self._sender = ReplySender(self.stats)
        self._requests = TokenBucket()
        self._egress = TokenBucket()
        self._partitions: defaultdict[str, TokenBucket] = defaultdict(TokenBucket)
        self._chance = random.Random(settings.seed)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        request, stats = parse(http), self.stats
        self._record(request)
        stats.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, stats.in_flight)
        try:
            reply, fault = self._answer(request, await self._receive(http))
            if delay := self._latency() + fault.delay:
                await asyncio.sleep(delay)
            headers = reply.headers
            headers.setdefault("Date", http_date(int(self.settings.now())))
            headers["Server"] = "Windows-Azure-Blob/1.0 stager-simulator"
            headers["x-ms-request-id"] = f"00000000-0000-0000-0000-{stats.requests:012x}"
            headers["x-ms-version"] = request.headers.get("x-ms-version", API_VERSION)
            request.status = None if fault.reset else reply.status
            return await self._sender.send(http, reply, fault, self.settings)
        finally:
            stats.in_flight -= 1

    async def handle_token(self, http: web.BaseRequest) -> web.StreamResponse:
        request = parse(http)
        if request.path not in TOKEN_PATHS:
            return web.Response(status=404)
        request.kind, request.name, request.container = "token", TOKEN_PATHS[request.path][0], ""
        request.query = {**request.query, **dict(parse_qsl(await http.text()))}
        self._record(request)
        fault = self._fault_for(request)
        reply = self._tokens.answer(request, self.settings, fault)
        await asyncio.sleep(fault.delay)
        request.status = None if fault.reset else reply.status
        # Tokens take no share of the storage link, and are not counted among its bytes.
        return await ReplySender(Stats()).send(http, reply, fault, self.settings)

    def _record(self, request: Request) -> None:
        self.stats.count(request.kind)
        if self.settings.log:
            self.log.append(request)

    def _fault_for(self, request: Request) -> Fault:
        """The first rule that strikes. Later ones do not see the request."""
        fault = next((fault for fault in self.faults if fault.strikes(request)), NO_FAULT)
        if fault is not NO_FAULT:
            self.stats.faults += 1
        if fault.callback:
            fault.callback(request)
        return fault

    async def _receive(self, http: web.BaseRequest) -> bytes:
        if not http.can_read_body:
            return b""
        if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await http.content.read()
        self.stats.bytes_received += len(body)
        return body

    def _answer(self, request: Request, body: bytes) -> tuple[Reply, Fault]:
        try:
            if not f"{request.path}/".startswith(f"/{self.settings.account}/"):
                raise Refusal("InvalidUri")
            self.authorizer.check(request, self.settings)
            self._admit(request.name)
        except Refusal as refusal:
            return refusal.reply, NO_FAULT

        def usual() -> Reply:
            try:
                return self._operate(request, body)
            except Refusal as refusal:
                return refusal.reply

        fault = self._fault_for(request)
        reply = fault.reply(usual)
        if request.method == "GET":
            self._egress.spend(reply.length)
        return reply, fault

    def _latency(self) -> float:
        settings = self.settings
        if settings.tail_share and self._chance.random() < settings.tail_share:
            return settings.latency + settings.tail_latency
        return settings.latency

    def _admit(self, name: str) -> None:
        settings, now = self.settings, time.monotonic()
        partitions = [
            (self._partitions[prefix], limit)
            for prefix, limit in settings.partition_limits.items()
            if name.startswith(prefix)
        ]
        if not self._requests.has_room(settings.request_limit, settings.burst, now):
            message = "Operations per second is over the account limit."
        elif not self._egress.has_room(settings.egress_limit, settings.burst, now):
            message = "Egress is over the account limit."
        elif not all(bucket.has_room(limit, settings.burst, now) for bucket, limit in partitions):
            message = "The server is busy."  # Azure names only the account's limits
        else:
            self._requests.spend(1)
            for bucket, _ in partitions:
                bucket.spend(1)
            return
        self.stats.throttled += 1
        headers = {} if settings.retry_after is None else {"Retry-After": str(settings.retry_after)}
        raise Refusal("ServerBusy", headers, Message=message)

    def _operate(self, request: Request, body: bytes) -> Reply:
        settings, method, comp = self.settings, request.method, request.query.get("comp")
        if not request.container:
            raise Refusal("InvalidUri")
        on_container = not request.name and not comp and request.query.get("restype") == "container"
        if on_container and method == "PUT":
            if request.container in self.containers:
                raise Refusal("ContainerAlreadyExists")
            self.containers[request.container] = Container()
            return Reply(201)
        if (container := self.containers.get(request.container)) is None:
            raise Refusal("ContainerNotFound")
        match request.kind:
            case "get" | "head":
                return get_blob(container, request, settings)
            case "list":
                return list_blobs(container, request, settings)
            case "put":
                return put_blob(container, request, settings, body)
            case "delete":
                return delete_blob(container, request, settings)
            case _ if (method, comp) == ("GET", "blocklist"):
                return get_block_list(container, request)
            case _ if on_container and method in ("GET", "HEAD"):
                return Reply(200, {"ETag": '"0x1"', "Last-Modified": http_date(0)})
            case _:
                raise Refusal("UnsupportedHttpVerb")
