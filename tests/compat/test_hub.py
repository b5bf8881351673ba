"""`push_to_hub`, through the real client, against a local stand-in for the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from horizon import HorizonError, SFTConfig, SFTTrainer, Trainer, TrainingArguments
from tests.data.conftest import scratch  # noqa: F401
from tests.train.runs import ROWS, SETTINGS, small_model


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
        self.reply(listed if "/tree/" in self.path else {"id": "me/tuned", "sha": "0" * 40})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        server.tokens.add(self.headers["Authorization"])
        if server.refuses:
            self.reply({"error": "No rights"}, 403)
        elif self.path == "/api/repos/create":
            server.created = json.loads(body)
            self.reply({"url": f"{server.url}/me/{server.created['name']}"})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            server.branch = self.path.rpartition("/")[2]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del server.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{server.url}/me/tuned/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def reply(self, content, status=200):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(scratch, monkeypatch):  # noqa: F811
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files, server.tokens = f"http://127.0.0.1:{server.server_port}", {}, set()
        server.refuses = False
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_model_and_its_card_are_uploaded_and_it_loads(hub):
    hub.files |= {
        "model-00001-of-00002.safetensors": b"old",
        "model.safetensors.index.json": b"old",
        "LICENSE": b"mine",
    }
    hidden = {"hub_token": "hf_secret", "hub_private_repo": True, "hub_revision": "trial"}
    args = SFTConfig("out", hub_model_id="me/tuned", save_steps=1, **hidden, **SETTINGS)
    trainer = SFTTrainer(small_model(), args, train_dataset=ROWS)
    trainer.train()
    Path("out/private.jsonl").write_text("{}")
    trainer.push_to_hub(dataset_name="owner/rows")

    model = {"config.json", "generation_config.json", "model.safetensors", "trainer_state.json"}
    assert set(hub.files) == {*model, "README.md", "LICENSE"}
    assert hub.created["name"] == "tuned" and (hub.created.get("private") or hub.created["visibility"] == "private")
    assert hub.branch == "trial" and "Bearer hf_secret" in hub.tokens
    assert b"owner/rows" in hub.files["README.md"]
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    Path("downloaded").mkdir()
    for name in model:
        Path("downloaded", name).write_bytes(hub.files[name])
    downloaded = dict(AutoModelForCausalLM.from_pretrained("downloaded").named_parameters())
    assert all(value.equal(downloaded[name]) for name, value in trainer.model.named_parameters())


def test_saving_uploads_only_if_a_script_asks_for_it(hub):
    Trainer(small_model(), TrainingArguments(output_dir="kept", push_to_hub=True, **SETTINGS)).save_model()
    assert not hub.files
    args = SFTConfig("tuned", push_to_hub=True, hub_token="hf_secret", **SETTINGS)
    SFTTrainer(small_model(), args, train_dataset=ROWS).save_model()
    assert "model.safetensors" in hub.files


def test_a_refused_upload_says_where_the_model_is(hub):
    hub.refuses = True
    trainer = Trainer(small_model(), TrainingArguments(output_dir="out", hub_model_id="me/tuned", **SETTINGS))
    with pytest.raises(HorizonError, match=r"saved in out, but could not be uploaded to me/tuned .*403"):
        trainer.push_to_hub(token="hf_secret")
    assert Path("out/model.safetensors").exists()
