"""A registry with one image, on loopback: `registry.py ARCHIVE PORT`."""

import gzip
import hashlib
import json
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KIND = "application/vnd.docker."
MANIFEST = KIND + "distribution.manifest.v2+json"
served = {}


def offer(data, kind):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    served[digest] = data, kind
    return {"mediaType": kind, "size": len(data), "digest": digest}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = served.get(self.path.rpartition("/")[2])
        data, kind = found or (b"", "text/plain")
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", "sha256:" + hashlib.sha256(data).hexdigest())
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET


with tarfile.open(sys.argv[1]) as archive:
    (entry,) = json.load(archive.extractfile("manifest.json"))
    config = offer(archive.extractfile(entry["Config"]).read(), KIND + "container.image.v1+json")
    packed = (gzip.compress(archive.extractfile(name).read(), 1) for name in entry["Layers"])
    layers = [offer(layer, KIND + "image.rootfs.diff.tar.gzip") for layer in packed]
manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
served["1"] = served[offer(json.dumps(manifest).encode(), MANIFEST)["digest"]]
served[""] = b"{}", "application/json"
with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler) as server:
    print("ready", flush=True)
    server.serve_forever()
