"""AzureML's management API on loopback, held to azure-ai-ml's own request builders and models."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

SUBSCRIPTION, GROUP, WORKSPACE = "00000000-1111-2222-3333-444444444444", "vision", "lab"
LONG = f"azureml://subscriptions/{SUBSCRIPTION}/resourcegroups/{GROUP}/workspaces/{WORKSPACE}"
CONFIG = {"subscription_id": SUBSCRIPTION, "resource_group": GROUP, "workspace_name": WORKSPACE}
JOB = {
    "AZUREML_ARM_SUBSCRIPTION": SUBSCRIPTION,
    "AZUREML_ARM_RESOURCEGROUP": GROUP,
    "AZUREML_ARM_WORKSPACE_NAME": WORKSPACE,
}
_SCOPE = {"subscription_id": SUBSCRIPTION, "resource_group_name": GROUP}


class Management:
    def __init__(self, sim):
        # Imported here because it is slow to load, and most tests do without it.
        from azure.ai.ml._ml_client import ServiceClient102024PreviewTsp
        from azure.ai.ml._restclient.arm_ml_service import models
        from azure.ai.ml._restclient.arm_ml_service.operations import _operations

        self.models, self._operations = models, _operations
        self._api_version = ServiceClient102024PreviewTsp.keywords["api_version"]
        self.calls = []  # the SDK's name for each operation that was asked for
        self.misfits = []  # requests that the SDK would not have sent
        self.refusals = {}  # by operation, statuses to answer with first
        self.assets = {}
        self.secret = lambda: models.SasDatastoreSecrets(sas_token=f"?{sim.sas('rlw')}")
        account = {"account_name": sim.account, "endpoint": "core.windows.net", "protocol": "https"}
        keyed = account | {"credentials": models.AccountKeyDatastoreCredentials()}
        keyless = account | {"credentials": models.NoneDatastoreCredentials()}
        self.datastores = {
            "blobs": models.AzureBlobDatastore(container_name=sim.container, **keyed),
            "other": models.AzureBlobDatastore(container_name="other", **keyed),
            "lake": models.AzureDataLakeGen2Datastore(filesystem=sim.container, **keyless),
            "share": models.AzureFileDatastore(file_share_name="code", **keyed),
        }

    def answer(self, method, target, headers, body):
        operation, arguments = self._match(method, target)
        self.calls.append(operation)
        if not headers.get("Authorization", "").startswith("Bearer simulated-token-"):
            return _error(401)
        if self.refusals.get(operation):
            return _error(self.refusals[operation].pop(0))
        if body:
            assert headers["Content-Type"] == "application/json"
        path = urlsplit(target).path
        if operation is None or arguments["workspace_name"] != WORKSPACE:
            return _error(404)
        return getattr(self, f"_{operation}")(arguments, path, json.loads(body or "null"))

    def _match(self, method, target):
        """The operation for which the SDK builds exactly this request."""
        url = urlsplit(target)
        assert parse_qs(url.query) == {"api-version": [self._api_version]}
        parts = [*url.path.split("/"), "", "", "", "", ""]
        workspace = {"workspace_name": parts[8]}
        named = workspace | {"name": parts[10]}
        candidates = {
            "workspaces_get": workspace,
            "datastores_list": workspace,
            "datastores_get": named,
            "datastores_list_secrets": named,
            "data_containers_get": named,
            "data_versions_get": named | {"version": parts[12]},
            "data_versions_create_or_update": named | {"version": parts[12]},
        }
        for operation, arguments in candidates.items():
            built = getattr(self._operations, f"build_{operation}_request")(**_SCOPE, **arguments)
            if (built.method, urlsplit(built.url).path) == (method, url.path):
                return operation, arguments
        raise AssertionError(f"azure-ai-ml has no request {method} {target}")

    def _workspaces_get(self, arguments, path, body):
        return 200, self.models.Workspace(properties=self.models.WorkspaceProperties()).as_dict()

    def _datastore(self, name):
        return self.models.Datastore(properties=self.datastores[name]).as_dict() | {"name": name}

    def _datastores_list(self, arguments, path, body):
        return 200, {"value": list(map(self._datastore, self.datastores))}

    def _datastores_get(self, arguments, path, body):
        name = arguments["name"]
        return (200, self._datastore(name)) if name in self.datastores else _error(404)

    def _datastores_list_secrets(self, arguments, path, body):
        expected = self.models.SecretExpiry(expirable_secret=True, expire_after_hours=1)
        assert body == expected.as_dict()
        return 200, self.secret().as_dict()

    def _data_containers_get(self, arguments, path, body):
        versions = [version for name, version in self.assets if name == arguments["name"]]
        if not versions:
            return _error(404)
        container = {"properties": {"dataType": "uri_folder", "latestVersion": versions[-1]}}
        assert self.models.DataContainer(container).properties.latest_version == versions[-1]
        return 200, container

    def _data_versions_get(self, arguments, path, body):
        asset = self.assets.get((arguments["name"], arguments["version"]))
        return (200, asset) if asset else _error(404)

    def _data_versions_create_or_update(self, arguments, path, body):
        sent = self.models.DataVersionBase(body).properties
        fields = ("data_uri", "description", "tags", "properties")
        rebuilt = self.models.UriFileDataVersion(**{name: getattr(sent, name) for name in fields})
        assert body == self.models.DataVersionBase(properties=rebuilt).as_dict()
        asset = body | {"id": path, "name": arguments["version"], "systemData": {}}
        self.assets[arguments["name"], arguments["version"]] = asset
        return 201, asset

    def asset(self, name, version):
        """As azure-ai-ml presents it to its users."""
        from azure.ai.ml.entities import Data

        return Data._from_rest_object(self.models.DataVersionBase(self.assets[name, version]))


def _error(status):
    return status, {"error": {"code": "UserError", "message": f"Refused with {status}."}}


@contextlib.contextmanager
def running_management(sim):
    service = Management(sim)

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                status, reply = service.answer(self.command, self.path, self.headers, body)
            except AssertionError as misfit:
                service.misfits.append((self.command, self.path, body, misfit))
                status, reply = _error(400)
            data = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        service.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield service
        finally:
            server.shutdown()
