"""Scripts that try hard to log, against a server on the loopback that notes each request."""

import importlib.util
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench_runner.core.errors import BenchError
from tests.scripts.counted import prepare, printed_by, write, write_script


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path = self.path.partition("?")[0]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {path}")
        body = json.dumps(self.server.answers.get(path, {})).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    prepare(monkeypatch)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.answers = {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "HF_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            monkeypatch.setenv(name, "true")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        yield server
        server.shutdown()


def needs(library):
    """Unlike `importorskip`, this keeps the library out of the test's process."""
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


@needs("wandb")
def test_wandb_logs_nothing(server):
    write_script("""
        os.environ.update(WANDB_MODE="online", WANDB_RUN_ID="abc", WANDB_RESUME="must")
        import wandb
        from wandb.sdk.wandb_init import init
        assert wandb.login(key="0" * 40)
        with init(project="p", mode="online", settings=wandb.Settings(mode="online"), config={"lr": 2}) as run:
            wandb.log({"loss": model(1)})
            artifact = wandb.Artifact("weights", "model")
            artifact.add_file(__file__)
            run.log_artifact(artifact).wait()
            artifact.wait()
            print(wandb.config.lr, run.summary["loss"])
        sweep = wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [5, 6]}}})
        wandb.agent(sweep, lambda: print(wandb.init(config={"lr": 2}).config.lr), count=2)
    """)
    assert printed_by() == "2 1\n5\n5\n"
    assert server.requests == []


@needs("wandb")
def test_wandb_asks_the_server_for_an_artifact_but_changes_nothing_there(server):
    viewer = {"id": "1", "entity": "me", "username": "me", "flags": "{}"}
    server.answers["/graphql"] = {"data": {"viewer": viewer, "project": None, "serverInfo": {"features": []}}}
    write_script("""
        import wandb
        wandb.login(key=model("0" * 40))
        try:
            wandb.init(project="nets", entity="me").use_artifact("weights:latest")
        except wandb.CommError as error:
            print(error)
        try:
            wandb.Api().create_project("new", "me")
        except PermissionError:
            print("refused")
    """)
    not_found, refused = printed_by().splitlines()
    assert "nets" in not_found
    assert refused == "refused"


@needs("mlflow")
def test_mlflow_logs_nothing_and_reads_back_what_it_logged(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "17")
    write_script("""
        import mlflow
        mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
        mlflow.log_param("in", "experiment 17")
        mlflow.end_run()
        mlflow.set_experiment("mine")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", model(1))
            mlflow.log_text("text", "note.txt")
        client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        version = client.create_model_version("net", run.info.artifact_uri, run.info.run_id)
        client.set_registered_model_alias("net", "best", version.version)
        note = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/note.txt")
        print(client.get_run(run.info.run_id).data.metrics, note)
    """)
    assert printed_by() == "{'loss': 1.0} text\n"
    assert server.requests == []


@needs("mlflow")
def test_mlflow_only_reads_a_run_that_the_script_resumes(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "abc")
    info = {"run_id": "abc", "experiment_id": "3", "lifecycle_stage": "active", "artifact_uri": "mlflow-artifacts:/3"}
    data = {"params": [{"key": "lr", "value": "2"}]}
    server.answers["/api/2.0/mlflow/runs/get"] = {"run": {"info": info, "data": data}}
    write_script("""
        import mlflow
        mlflow.set_experiment("mine")
        with mlflow.start_run() as run:
            mlflow.log_metrics({"loss": model(1)})
            mlflow.log_artifact(__file__)
        mlflow.delete_run("abc")
        print(run.data.params)
    """)
    assert printed_by() == "{'lr': '2'}\n"
    assert set(server.requests) == {"GET /api/2.0/mlflow/runs/get"}


@needs("huggingface_hub")
def test_the_hub_is_read_but_gets_no_push(server):
    server.answers["/api/models/me/net"] = {"id": "me/net", "likes": 3}
    write_script("""
        from huggingface_hub import HfApi, ModelCard, create_repo, delete_repo, model_info, upload_folder, errors
        print(create_repo("me/net", token="t").repo_id, model_info("me/net").likes)
        print(upload_folder(repo_id="me/net", folder_path=".", run_as_future=True).result().repo_url.repo_id)
        HfApi().upload_file(path_or_fileobj=model(b""), path_in_repo="a", repo_id="me/net", create_pr=True)
        try:
            ModelCard.load("me/net")
        except errors.EntryNotFoundError:
            delete_repo("me/net")
    """)
    assert printed_by() == "me/net 3\nme/net\n"
    assert [request for request in server.requests if "me/net" in request or "GET" not in request] == [
        "GET /api/models/me/net"
    ]


def test_other_trackers_are_switched_off_whatever_the_script_passes():
    """These packages stand in for the libraries, with the parameters that those have."""
    recorder = "class {}:\n    def __init__(self, {}): print({})\n"
    write("library/comet_ml/__init__.py", recorder.format("Experiment", "api_key=None, disabled=False", "disabled"))
    write("library/neptune/__init__.py", recorder.format("Run", "with_id=None, *, mode=None", "mode"))
    write("library/neptune_scale/__init__.py", recorder.format("Run", "*, mode=None", "mode"))
    write("library/aim/__init__.py", recorder.format("Run", "run_hash=None, *, repo=None", "run_hash, repo[0]"))
    write(
        "library/clearml/__init__.py",
        """
        class Task:
            set_offline = classmethod(lambda cls, offline: setattr(cls, "is_offline", offline))
            init = create = classmethod(lambda cls: print(cls.is_offline))
        class Dataset:
            create = classmethod(lambda cls: None)
        """,
    )
    write_script("""
        import aim, clearml, comet_ml, neptune, neptune_scale
        comet_ml.Experiment(model("key"), False)
        neptune.Run(mode="sync")
        neptune.Run("A-1", mode="read-only")
        neptune_scale.Run(mode="async")
        aim.Run("hash", repo="aim://server")
        clearml.Task.set_offline(False)
        clearml.Task.init()
    """)
    assert printed_by().splitlines() == ["True", "debug", "read-only", "disabled", "None /", "True"]


def test_a_tracker_that_cannot_be_guarded_ends_the_run():
    write("library/comet_ml/__init__.py", "class Experiment: pass")
    write("library/aim.py", "")
    write_script("import aim, comet_ml; model()")
    with pytest.raises(BenchError, match="comet_ml"):
        printed_by()
