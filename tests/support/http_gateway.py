"""A gateway's two servers over a real engine, on a thread of their own, for blocking clients."""

import asyncio
import contextlib
import threading
from dataclasses import dataclass

import openai
import uvloop

from warmfleet.controller.store.link import StoreLink
from warmfleet.controller.store.service import StoreService
from warmfleet.controller.store.table import RecordTable
from warmfleet.core.options import EngineOptions, GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import GatewayAccess
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.grpc_server import serve_grpc
from warmfleet.gateway.http_app import Probes, build_app
from warmfleet.gateway.http_exchange import RouteContext
from warmfleet.gateway.http_server import serve_http
from warmfleet.gateway.quotas import TenantQuotas
from warmfleet.models import open_checkpoint
from warmfleet.wire.channels import Credentials
from warmfleet.workers.engine.local import LocalBackend


class Site:
    """An event loop and a store. Any number of gateways can stand in front of its backend."""

    def __init__(self, model, backend):
        self.model, self.backend = model, backend
        self.store, self._credentials = None, Credentials.create()
        self._loop = uvloop.new_event_loop()  # as a gateway's is
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def locate_store(self):
        if self.store is None:
            self.store = StoreService(RecordTable(), self._credentials, "127.0.0.1")
            await self.store.start()
        return self.store.address

    async def stop_store(self):
        store, self.store = self.store, None
        if store is not None:
            await store.stop()

    def close(self):
        self.call(self.stop_store())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @contextlib.contextmanager
    def gateway(self, backend=None, **values):
        values = {"http_port": 0, "grpc_port": 0, "served_model_name": "tiny", **values}
        options = GatewayOptions(**values)
        gateway = Gateway(self, [])
        checkpoint = open_checkpoint(self.model)
        store = StoreLink(self._credentials, lambda: self.locate_store())
        access = GatewayAccess(options)
        quotas = TenantQuotas(access.keyring, lambda: store.rates)
        frontend = Frontend(
            backend or self.backend, checkpoint, options, [gateway], store.adviser, quotas=quotas
        )
        gateway.frontend = frontend

        async def metrics(shows_tenants):
            return b"up 1\n"

        catalog = Catalog([ServedFleet.of(frontend, gateway, options, store)])
        catalog.check_rates = quotas.check
        context = RouteContext(catalog, access.keyring)
        gateway.app = build_app(context, Probes(lambda: gateway.ready, metrics), options)
        gateway.http = self.call(serve_http(gateway.app, options, access))
        gateway.grpc = self.call(serve_grpc(catalog, options, access))
        try:
            yield gateway
        finally:
            self.call(frontend.drain(0))
            self.call(gateway.http.stop(0))
            self.call(gateway.grpc.stop(0))
            self.call(store.close())


class Engine(Site):
    """With a real engine."""

    def __init__(self, model, **options):
        engine = EngineOptions(model=model, dtype="float32", **options)
        super().__init__(model, LocalBackend.start(engine))

    def close(self):
        self.backend.close()
        super().close()


@dataclass
class Gateway:
    """Also the frontend's observer, and the fleet whose cache an admin call resets."""

    engine: Site
    records: list
    refusals: tuple = ()
    ready: bool = True
    resets: int = 0
    app: object = None
    frontend: Frontend = None
    http: object = None
    grpc: object = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.http.port}"

    @property
    def address(self):
        return f"127.0.0.1:{self.grpc.port}"

    def client(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def anthropic(self, api_key="none"):
        import anthropic  # It takes a second, which most tests can do without.

        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0)

    async def reset_cache(self):
        self.resets += 1

    def on_finished(self, record):
        self.records.append(record)

    def on_refused(self, reason, tenant=None):
        self.refusals += (reason,)

    def _ignore(self, *facts):
        pass

    on_started = on_first_token = on_token = _ignore


HOLD = object()


class FaultyBackend:
    """`fault` maps a request's id to None to run it, an error to fail it, or HOLD to ignore it."""

    worker = None
    attempts = ()
    num_preemptions = 0

    def __init__(self, backend, fault=lambda request_id: HOLD):
        self.spec, self.enable_prefix_caching = backend.spec, True
        self._backend, self.fault, self.adapters = backend, fault, backend.adapters

    def submit(self, submission, sink):
        self.last_sink = sink
        fault = self.fault(submission.request_id)
        if not fault:
            return self._backend.submit(submission, sink)
        if fault is not HOLD:
            asyncio.get_running_loop().call_soon(sink.on_error, fault)
        return self

    def cancel(self, choice=None):
        pass
