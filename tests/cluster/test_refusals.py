"""An MLflow server that says no is not one that is away."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from bisweep.errors import SweepStopped
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking import mirror as sync
from bisweep.orchestrator.tracking import tracker
from bisweep.orchestrator.tracking.store import Store, quiet_mlflow


class ReadOnly(BaseHTTPRequestHandler):
    """Answers searches, knows no experiment, and meets every write with the server's `refusal`."""

    def do_GET(self):
        self.answer(404, error_code="RESOURCE_DOES_NOT_EXIST", message="no such experiment")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, code = (200, None) if self.path.endswith("/search") else self.server.refusal
        self.answer(status, **{"error_code": code, "message": "not for you"} if code else {})

    def answer(self, status, **body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ReadOnly) as running:
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("refusal", [(403, "PERMISSION_DENIED"), (400, "INVALID_PARAMETER_VALUE")])
def test_a_store_that_takes_no_writes_is_refused_before_any_work(server, command, tmp_path, refusal):
    server.refusal = refusal
    said = command("sweep", "toy-minimax", "--tracking-uri", server.url, "--out", tmp_path / "out", expect=2)
    assert f"{refusal[1]}: not for you" in said.stderr and "--name" in said.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("refusal", "waited", "shown"),
    [
        ((503, "TEMPORARILY_UNAVAILABLE"), 900, "is not answering"),
        ((403, "PERMISSION_DENIED"), 5, "PERMISSION_DENIED: not for you"),
        (None, 5, "ZeroDivisionError"),
    ],
)
def test_only_an_outage_is_waited_out(server, tmp_path, monkeypatch, refusal, waited, shown):
    server.refusal, slept = refusal, []
    clock = SimpleNamespace(monotonic=lambda: 20 * len(slept), sleep=slept.append)
    monkeypatch.setattr(tracker, "time", clock)
    if not refusal:
        monkeypatch.setattr(sync, "Mirror", lambda *arguments: 1 / 0)
    spec = SimpleNamespace(tracking_uri=server.url, experiment="mine", id="0")
    with quiet_mlflow(), closing(Ledger(tmp_path)) as ledger:
        following = tracker.Tracker(Store(tmp_path, spec, server.url), ledger)
        with pytest.raises(SweepStopped, match="cannot write to MLflow"):
            following.flush()
    assert waited < clock.monotonic() <= waited + 20
    assert shown in following.delay()
