"""Public models from Hugging Face, which a test skips without, and a Hub and a cache of the tests' own."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download


def require_model(name, *files):
    """Download `files` by name, as a mirror may have no listing, and return their folder."""
    try:
        paths = [hf_hub_download(name, file) for file in files]
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return Path(paths[0]).parents[files[0].count("/")]


def use_cache(cache, assign=setattr):
    """Work offline from `cache`. huggingface_hub has read its environment variables already."""
    assign(constants, "HF_HUB_CACHE", str(cache))
    assign(constants, "HF_HUB_OFFLINE", True)


def publish(folder, cache, name, *refs):
    """Put `folder` in `cache` as huggingface_hub would, as links to blobs. Returns `name@commit`."""
    files = {
        file.relative_to(folder): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()
    }
    commit = hashlib.sha1(b"".join(files.values())).hexdigest()
    home = cache / f"models--{name.replace('/', '--')}"
    for file, content in files.items():
        blob, link = home / "blobs" / hashlib.sha256(content).hexdigest(), home / "snapshots" / commit / file
        _write(blob, content)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    for ref in refs or ["main"]:
        _write(home / "refs" / ref, commit.encode())
    return f"{name}@{commit}"


def _write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


class _HubHandler(BaseHTTPRequestHandler):
    """The two routes of the Hub that a download takes, for what was published in the server's `store`."""

    def do_GET(self):
        path, server = unquote(urlparse(self.path).path), self.server
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        route = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if route is None or (listing and not server.has_listing):
            return self._answer(404)
        name, revision, file = route.groups(default="main")
        home = server.store / f"models--{name.replace('/', '--')}"
        commit = ref.read_text() if (ref := home / "refs" / revision).is_file() else revision
        snapshot = home / "snapshots" / commit
        if not snapshot.exists():
            return self._answer(404, X_Error_Code="RevisionNotFound" if home.exists() else "RepoNotFound")
        if listing:
            names = (str(each.relative_to(snapshot)) for each in snapshot.rglob("*") if each.is_file())
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in names]}
            return self._answer(200, json.dumps(info).encode())
        if name in server.gated:
            return self._answer(403, X_Error_Code="GatedRepo")
        if not (snapshot / file).is_file():
            return self._answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            server.downloads.append(file)
        blob = (snapshot / file).resolve()
        return self._answer(200, blob.read_bytes(), X_Repo_Commit=commit, ETag=f'"{blob.name}"')

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(store, cache, monkeypatch):
    """Point huggingface_hub at a local server of `store`. The server lists its `downloads`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler) as server:
        server.store, server.has_listing, server.gated, server.downloads = store, True, set(), []
        address = f"http://127.0.0.1:{server.server_port}"
        use_cache(cache, monkeypatch.setattr)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"HF_HUB_OFFLINE": False, "ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_offline_cache(folder):
    """For a rank, which has imported huggingface_hub before its environment could be set."""
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(folder), True
