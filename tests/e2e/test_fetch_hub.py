"""gputrain fetch hf:, against a Hub on loopback that keeps its large files on a second server, as the real one does."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from harness import descendants, run, started, wait_until
from language_data import write_token_file

OLD, NEW = "a" * 40, "b" * 40
TOKEN = "hf_madeUpForThisTest"
WEIGHTS = bytes(range(256)) * 400
WANTED = {
    "config.json": b"{}",
    "tokenizer_config.json": b"{ }",
    "model.safetensors": WEIGHTS,
    "a b/ü#.txt": b"x",
    "empty": b"",
}
COPIES = ("pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors", "original/consolidated.00.pth")
PAGE = 4


def is_large(content):
    return len(content) > 1000


def digest(content):
    if is_large(content):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


def entry(path, content):
    large = {"oid": "0" * 40, "lfs": {"oid": digest(content)}} if is_large(content) else {}
    return {"type": "file", "path": path, "size": len(content), "oid": digest(content), **large}


class Handler(BaseHTTPRequestHandler):
    def answer(self, body, status=200, limit=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body[:limit])

    def do_GET(self):
        hub = self.server.hub
        path, _, query = self.path.partition("?")
        if self.server is not hub:
            return self.send_large(hub)
        if "/lab/tiny/" not in path:
            return self.send_error(401)
        action, revision, *rest = map(unquote, path.partition("/lab/tiny/")[2].split("/"))
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.send_error(404)
        if action == "revision":
            return self.answer(json.dumps({"sha": commit}).encode())
        if action == "tree":
            start = int(query.partition("cursor=")[2] or 0)
            entries = [{"type": "directory", "path": "onnx"}, *(entry(*file) for file in hub.commits[commit].items())]
            link = {"Link": f'<{hub.url}{path}?cursor={start + PAGE}>; rel="next"'} if entries[start + PAGE :] else {}
            return self.answer(json.dumps(entries[start : start + PAGE]).encode(), **link)
        if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(403 if self.headers["Authorization"] else 401)
        name = "/".join(rest)
        hub.sent.append(name)
        if is_large(hub.commits[commit][name]):
            return self.answer(b"", 302, Location=hub.store)
        self.answer(hub.swapped.get(name, hub.commits[commit][name]))

    def send_large(self, hub):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.store_saw.append((start, self.headers["Authorization"]))
        hub.may_send.wait(60)
        if not hub.budgets:
            return self.send_error(503)
        part = {"Content_Range": f"bytes {start}-{len(WEIGHTS) - 1}/{len(WEIGHTS)}"} if start else {}
        content = hub.swapped.get("model.safetensors", WEIGHTS)
        self.answer(content[start:], 206 if start else 200, hub.budgets.pop(0), **part)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with contextlib.ExitStack() as stack:
        hub, store = (stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) for _ in range(2))
        for server in (hub, store):
            server.hub = hub
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
        hub.url, hub.store = f"http://127.0.0.1:{hub.server_port}", f"http://localhost:{store.server_port}/large"
        hub.commits = {OLD: {**WANTED, **dict.fromkeys(COPIES, b"copy")}, NEW: {**WANTED, "config.json": b"{1}"}}
        hub.refs, hub.gated, hub.budgets, hub.swapped = {"main": OLD, "refs/pr/1": NEW}, False, [None], {}
        hub.sent, hub.store_saw, hub.may_send = [], [], threading.Event()
        hub.may_send.set()
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("GPUTRAIN_CACHE", "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield hub


def fetch(name="hf:lab/tiny", code=0, env=None):
    result = run("gputrain", "fetch", "--json", name, code=code, env=env)
    return result.stderr if code else Path(json.loads(result.stdout)[0]["path"])


def resolved(name="hf:lab/tiny", code=0):
    result = run("test-tokens", name, write_token_file("data", [[1, 2]]), 8, code=code)
    return result.stderr if code else Path(json.loads(result.stdout)["model"])


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_it_resumes_leaves_out_copies_and_repairs(hub):
    hub.budgets = [1000]
    assert "503" in fetch(code=1)
    assert "run `gputrain fetch hf:lab/tiny`" in resolved(code=2)
    hub.budgets = [None, None]
    folder = fetch()
    assert [start for start, _ in hub.store_saw] == [0, 1000, 1000]
    assert files_in(folder) == WANTED and folder.name == OLD and resolved() == folder
    (folder / "config.json").unlink()
    (folder / "model.safetensors").write_bytes(WEIGHTS[::-1])
    assert "config.json is missing" in resolved(code=2)
    hub.sent.clear()
    assert files_in(fetch()) == WANTED and hub.sent == ["config.json", "model.safetensors"]


def test_a_name_stays_at_its_commit_and_a_revision_follows_the_hub(hub):
    assert fetch().name == fetch("hf:lab/tiny@main").name == OLD
    hub.refs["main"] = NEW
    hub.sent.clear()
    assert [fetch(f"hf:lab/tiny{revision}").name for revision in ("", "@main", "@refs/pr/1", f"@{OLD}")] == [
        OLD,
        NEW,
        NEW,
        OLD,
    ]
    assert hub.sent == ["config.json"]
    assert [resolved(f"hf:lab/tiny{revision}").name for revision in ("", "@refs/pr/1")] == [OLD, NEW]
    assert "with the revision v9" in fetch("hf:lab/tiny@v9", code=2)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_wrong_file_is_refused(hub, name):
    hub.swapped[name] = WANTED[name][::-1]
    assert f"{name} does not have the" in fetch(code=1)
    assert not list(Path("cache").rglob(name))


def test_a_gated_repository_and_a_token_that_stays_secret(hub):
    hub.gated = True
    message = fetch(code=2)
    assert "lab/tiny is gated" in message and "accept its terms" in message and "set HF_TOKEN" in message
    (Path.home() / ".curlrc").write_text("verbose\n")
    message = fetch(code=2, env={"HF_TOKEN": "hf_other"})
    assert "your token is valid" in message and "hf_other" not in message
    hub.may_send.clear()
    with started("gputrain", "fetch", "hf:lab/tiny", env={"HF_TOKEN": TOKEN + "\n"}) as process:
        wait_until(lambda: hub.store_saw)
        commands = str(descendants(process.pid))
        hub.may_send.set()
        assert process.wait(60) == 0
    assert "curl" in commands and TOKEN not in commands + process.log.read_text() + str(files_in(Path("cache")))
    assert hub.store_saw == [(0, None)]
    # As `hf auth login` leaves it.
    (Path.home() / ".cache/huggingface").mkdir(parents=True)
    (Path.home() / ".cache/huggingface/token").write_text(TOKEN)
    assert fetch(f"hf:lab/tiny@{NEW}").name == NEW


def test_the_cache_of_hugging_faces_own_programs_is_used(hub):
    theirs = Path.home() / ".cache/huggingface/hub/models--lab--tiny"
    snapshot = theirs / "snapshots" / OLD
    for folder in (snapshot, theirs / "blobs", theirs / "refs"):
        folder.mkdir(parents=True)
    (theirs / "refs/main").write_text(OLD)
    for name in ("config.json", "tokenizer_config.json", "model.safetensors"):
        if name == "model.safetensors":
            assert "gputrain fetch" in resolved(code=2)
        (theirs / "blobs" / digest(WANTED[name])).write_bytes(WANTED[name])
        (snapshot / name).symlink_to(f"../../blobs/{digest(WANTED[name])}")
    assert resolved() == snapshot
    (snapshot / "config.json").write_bytes(b"[]")
    folder = fetch()
    assert files_in(folder) == WANTED and sorted(hub.sent) == ["a b/ü#.txt", "config.json"]
    assert (folder / "model.safetensors").samefile(snapshot / "model.safetensors")
    assert (snapshot / "config.json").read_bytes() == b"[]"


def test_data_sets_and_wrong_names(hub):
    assert set(files_in(fetch("hf:datasets/lab/tiny"))) == {*WANTED, *COPIES}
    assert "has no lab/tniy that you may read" in fetch("hf:lab/tniy", code=2)
    for name in ("hf:", "hf:tiny", "hf:lab/..", "hf:lab/tiny@", "hf:lab/tiny@../x", "hf://lab/tiny"):
        assert "write hf:ORG/NAME" in fetch(name, code=2)
    hub.commits[NEW]["../outside"] = b"x"
    assert "cannot be read" in fetch(f"hf:lab/tiny@{NEW}", code=1)
