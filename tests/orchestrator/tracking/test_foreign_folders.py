"""A folder from someone else is data, and one's own keeps no secret."""

import json
import pickle
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.store import learned
from bisweep.orchestrator.store.secrets import public_command, public_uri, redacted
from bisweep.orchestrator.tracking import outputs

SWEEP = ["sweep", "cleaning-digits", "--space", "quick", "--methods", "bome", "--trials", 1, "--steps", 2]
SWEEP += ["--seeds", 1, "--no-controls", "--out", "out", "--json"]
pytestmark = pytest.mark.usefixtures("trained", "unrendered")


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def edit_spec(**changes):
    path = Path("out/sweep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def listener():
    """A server of the test's own, which notes each request and refuses it."""

    class Noting(BaseHTTPRequestHandler):
        def refuse(self):
            server.requests.append(self.headers.get("Authorization"))
            self.send_error(403)

        do_GET = do_POST = do_PUT = refuse

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Noting) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_a_server_that_the_user_names_is_contacted(command, listener, monkeypatch):
    command(*SWEEP)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "mine")
    sql(
        "out/mlflow.db",
        f"UPDATE runs SET artifact_uri = '{listener.url}/api/2.0/mlflow-artifacts/artifacts/x'",
    )
    assert "sends artifacts out of the folder" in command("report", "out").stderr
    assert "keeps artifacts on another machine" in command("ui", "out", expect=2).stderr
    edit_spec(tracking_uri=listener.url)
    assert "Name that server with --tracking-uri" in command("ui", "out").stdout
    assert "only a store that you name" in command("report", "out").stderr
    assert "the MLflow store was" in command(*SWEEP, expect=2).stderr
    assert listener.requests == []
    command("report", "out", "--tracking-uri", listener.url)
    assert set(listener.requests) == {"Bearer mine"}


def test_a_folder_cannot_name_paths_outside_itself(command):
    command(*SWEEP, "--seeds", 0)
    sql("out/ledger.db", "UPDATE runs SET key = '../../' || key")
    assert "is not bisweep's" in command(*SWEEP, expect=2).stderr
    edit_spec(id="../..")
    assert "is not bisweep's" in command(*SWEEP, expect=2).stderr


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("whose", ["mine", "theirs"])
def test_a_waiting_model_is_unpickled_only_if_this_account_wrote_it(command, trained, monkeypatch, whose):
    with monkeypatch.context() as outage:
        outage.setattr(outputs.Outputs, "_send_model", lambda *arguments: 1 / 0)
        command(*SWEEP)
    (waiting,) = Path("out/learned").glob("*.model.pkl")
    if whose == "theirs":
        waiting.write_bytes(pickle.dumps(Touches()))
    learned._written_here.clear()
    trained.clear()
    assert command(*SWEEP).json["winners"]["bome"]["seeds"][0]["model"]
    assert len(trained) == (whose == "theirs") and not Path("unpickled").exists() and not waiting.exists()


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("postgresql://me:s3cret@db:5432/x", "postgresql://me@db:5432/x"),
        ("postgresql://me:s3/cret@db/x", "postgresql://me@db/x"),
        ("postgresql://me:s3@cret@db/x", "postgresql://me@db/x"),
        ("postgresql://me:s3%40cret@db/x", "postgresql://me@db/x"),
        ("postgresql://me:s3#c?ret@db/x", "postgresql://me@db/x"),
        (
            "postgresql+psycopg2://me@db/x?password=s3cret&sslmode=require",
            "postgresql+psycopg2://me@db/x?sslmode=require",
        ),
        ("mysql://me@db/x?passwd=s3cret", "mysql://me@db/x"),
        ("mssql+pyodbc:///?odbc_connect=Server%3Ddb%3BPWD%3Ds3cret", "mssql+pyodbc:///"),
        ("https://me:s3/cret@host/mlflow", "https://host/mlflow"),
        ("https://s3cret@host:8080?token=s3cret", "https://host:8080"),
        ("s3://key:s3/cret@bucket/runs", "s3://bucket/runs"),
        ("http://localhost:5000/a@b", "http://localhost:5000/a@b"),
    ],
)
def test_no_secret_is_stored_or_shown(uri, public):
    assert public_uri(uri) == public_uri(public) == public
    assert "ret" not in public_command(f"bisweep sweep t '--tracking-uri={uri}' --storage '{uri}'")
    assert "cret" not in redacted(f"cannot reach {uri}, nor with {uri[12:]}", uri)


def test_a_secret_that_an_earlier_release_stored_is_not_reported(command):
    sweep("toy-coreset", methods=["bome"], trials=1, steps=1, seeds=0, out="out")
    document = json.loads(Path("out/sweep.json").read_text())
    uri = "postgresql://me@db/x?password=s3cret"
    document["plan"] |= {"criterion": "distance", "maximise": False}
    edit_spec(
        **document | {"format": 2, "tracking_uri": uri, "command": f"bisweep sweep --tracking-uri '{uri}'"}
    )
    assert "s3cret" not in Path(command("report", "out").stdout.strip()).read_text()
    assert Results("out").spec.tracking_uri == "postgresql://me@db/x"


def test_a_database_of_another_mlflow_is_migrated_only_by_its_own_sweep(command, tracked):
    command(*SWEEP)
    sql("out/mlflow.db", "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    before = Path("out/mlflow.db").read_bytes()
    assert "another version of MLflow" in command("report", "out").stderr
    assert "from a newer MLflow" in command("ui", "out", expect=2).stderr
    elsewhere = command(*SWEEP, "--out", "other", "--tracking-uri", "sqlite:///out/mlflow.db", expect=2)
    assert "would lock older clients out" in elsewhere.stderr
    assert Path("out/mlflow.db").read_bytes() == before
    assert any("kept as mlflow.db.newer-1" in warning for warning in command(*SWEEP).json["warnings"])
    assert len(tracked("out")[1]) == 2
