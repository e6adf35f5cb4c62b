"""load_weights against what PyTorch writes."""

import gzip
import json
import os
import pickle
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from harness import BUILD, environment
from safetensors.torch import load_file, save_file
from torch import nn


def network(classes=5, width=4):
    model = nn.ModuleDict(
        {"conv": nn.Conv2d(3, width, 3), "bn": nn.BatchNorm2d(width), "fc": nn.Linear(width, classes)}
    )
    model["bn"](torch.randn(2, width, 3, 3))
    return model


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """One process serves all cases, because its start takes far longer than a case."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = environment({"GPUTRAIN_CACHE": tmp_path_factory.mktemp("cache")})
    with subprocess.Popen([BUILD / "bin/test-weights"], env=env, **pipes) as process:

        def load(file, into, head="", code=0, **more):
            save_file(into.state_dict(), "model.safetensors")
            request = {"folder": os.getcwd(), "weights": str(file), "head": head, **more}
            print(json.dumps(request), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert answer["code"] == code, answer["text"]
            return answer["text"], load_file("result.safetensors")

        yield load


def assert_equal(state, expected):
    torch.testing.assert_close(state, dict(expected), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_state_dicts_with_views_parameters_and_other_types(load, zipped, protocol):
    state = network().to(memory_format=torch.channels_last).state_dict()
    flat = torch.randn(40)
    state.update({"fc.weight": flat[3:23].view(4, 5).t(), "fc.bias": flat[25:35:2]})
    state.update({"bn.bias": nn.Parameter(torch.randn(4).bfloat16()), "conv.bias": torch.randn(4).half()})
    torch.save(state, "state.pth", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    notice, loaded = load("state.pth", network())
    assert notice == ""
    assert_equal(loaded, {name: tensor.detach() for name, tensor in state.items()})


@pytest.mark.parametrize(("key", "zipped"), [("state_dict", True), ("model", False)])
def test_a_training_checkpoint_of_a_wrapped_model(load, key, zipped):
    model = network()
    wrapped = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    checkpoint = {"epoch": 3, "loss": 0.5, "optimizer": {0: torch.ones(7).double()}, key: wrapped}
    torch.save(checkpoint, "state.pt", _use_new_zipfile_serialization=zipped)
    notice, loaded = load("state.pt", network())
    assert f"under '{key}'" in notice
    assert "prefix 'module.'" in notice
    assert_equal(loaded, model.state_dict())


def test_a_head_of_another_size_is_replaced_with_a_notice(load):
    stored, model = network(classes=1000).state_dict(), network()
    save_file(stored, "weights.safetensors")
    notice, loaded = load("weights.safetensors", model, "fc")
    assert "1000 outputs in the file and 5 in the model" in notice
    assert_equal(loaded, {**stored, **model["fc"].state_dict(prefix="fc.")})


def test_other_mismatches_are_listed_and_change_nothing(load):
    stored, model = network(width=6).state_dict(), network()
    stored["extra"] = stored.pop("conv.bias")
    save_file(stored, "weights.safetensors")
    message, loaded = load("weights.safetensors", model, "fc", code=2)
    assert "conv.weight is [6, 3, 3, 3] in the file and [4, 3, 3, 3] in the model" in message
    assert "conv.bias is not in the file" in message
    assert "extra is not in the model" in message
    assert_equal(loaded, model.state_dict())


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def without_head(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}


LOSS = {"criterion.weight": torch.ones(5)}
PACKINGS = {
    "compiled": (lambda s: {"state_dict": prefixed("model._orig_mod.", s)}, "prefix 'model._orig_mod.'"),
    "backbone": (lambda s: prefixed("module.backbone.", s), "prefix 'module.backbone.'"),
    "compiled layers": (lambda s: {name.replace(".", "._orig_mod."): tensor for name, tensor in s.items()}, ""),
    "loss beside": (lambda s: {"state_dict": prefixed("model.", s) | LOSS}, "no place for: criterion.weight"),
    "loss inside": (lambda s: s | LOSS | {"conv.total_ops": torch.ones(1)}, "conv.total_ops, criterion.weight"),
    "other key": (lambda s: {"epoch": 3, "best": torch.ones(1), "model_state": s}, "under 'model_state'"),
    "nested": (lambda s: {"model": {"name": "x"}, "state": {"weights": s}}, "under 'state.weights'"),
    "twice": (lambda s: prefixed("net.", s) | prefixed("encoder.", s), "prefix 'encoder.'"),
    "one fits": (lambda s: {"D": network(width=6).state_dict(), "G": s}, "under 'G'"),
    "usual key": (lambda s: {"ema": network().state_dict(), "model": s}, "under 'model'"),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_model_is_found_however_it_was_packed(load, packing):
    pack, expected = PACKINGS[packing]
    state = network().state_dict()
    torch.save(pack(state), "packed.ckpt")
    notice, loaded = load("packed.ckpt", network())
    assert expected in notice
    assert_equal(loaded, state)


@pytest.mark.parametrize("other_head", [None, "fc.0.weight", "projection_head.0.weight"])
def test_a_backbone_gets_a_fresh_head_only_where_one_is_allowed(load, other_head):
    stored, model = without_head(network().state_dict()), network()
    save_file(stored | ({other_head: torch.ones(8, 4)} if other_head else {}), "backbone.safetensors")
    notice, loaded = load("backbone.safetensors", model, "fc")
    assert "no head 'fc'" in notice
    assert other_head is None or other_head in notice
    assert_equal(loaded, stored | model["fc"].state_dict(prefix="fc."))
    assert "fc.weight is not in the file" in load("backbone.safetensors", model, code=2)[0]


def test_a_larger_network_two_that_fit_and_other_names_are_refused(load):
    model = network()
    torch.save(prefixed("model.", network().state_dict() | {"bn2.weight": torch.ones(4)}), "larger.pt")
    assert "bn2.weight is not in the model" in load("larger.pt", model, "fc", code=2)[0]
    torch.save({"student": network().state_dict(), "teacher": network().state_dict()}, "two.pt")
    assert "under 'student', 'teacher'" in load("two.pt", model, "fc", code=2)[0]
    torch.save({f"features.{index}.weight": torch.ones(1) for index in range(50)}, "other.pt")
    message, loaded = load("other.pt", model, "fc", code=2)
    assert "bn.bias is not in the file" in message
    assert "features.0.weight is not in the model" in message
    assert "and 45 more are not in the model" in message
    assert_equal(loaded, model.state_dict())


@pytest.mark.parametrize(("stem", "write"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_load_by_their_index_or_folder(load, stem, write):
    state = network().state_dict()
    places = {name: f"part-{number % 3}" for number, name in enumerate(state)}
    os.mkdir("hub")
    for part in set(places.values()):
        write({name: state[name] for name in state if places[name] == part}, f"hub/{part}")
    index = Path("hub", stem + ".index.json")
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    for path in (index, "hub"):
        assert_equal(load(path, network())[1], state)
    os.replace("hub/part-2", "hub/part-1")
    assert "the shard hub/part-1 lacks" in load("hub", network(), code=2)[0]
    index.write_text(json.dumps({"weight_map": dict.fromkeys(state, "part-2")}))
    assert "its shard part-2 is missing" in load("hub", network(), code=2)[0]
    index.write_text(json.dumps({"weight_map": dict.fromkeys(state, "../model.safetensors")}))
    assert "no file in its own folder" in load("hub", network(), code=2)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_sound_file_of_another_kind_is_named_and_not_called_damaged(load):
    Path("pointer").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 46807446\n")
    Path("page").write_text("\n<!DOCTYPE html><html></html>")
    Path("config").write_text('{"model_type": "resnet"}')
    Path("gzip").write_bytes(gzip.compress(b"weights"))
    Path("pickle").write_bytes(pickle.dumps({"fc": [1.0]}))
    with zipfile.ZipFile("zip", "w") as archive:
        archive.writestr("weights/model.pth", "")
    torch.save(network(), "whole")
    torch.save({"epoch": 1, "best": torch.ones(1), "model": network()}, "inner", _use_new_zipfile_serialization=False)
    torch.save([network().state_dict()], "list")
    torch.jit.script(nn.Linear(2, 2)).save("script")
    save_file({"fc.weight": torch.ones(2).to(torch.float8_e4m3fn)}, "fp8")
    os.mkdir("folder")
    causes = {
        "pointer": "Git LFS pointer",
        "page": "a web page",
        "config": "a JSON file",
        "gzip": "compressed with gzip",
        "pickle": "a pickle that torch.save did not write",
        "zip": "is a zip archive",
        "whole": "pickled whole model of the class ModuleDict",
        "inner": "pickled whole model",
        "list": "no dict of named tensors",
        "script": "TorchScript",
        "fp8": "unsupported type F8_E4M3",
        "folder": "a folder with no model.safetensors",
    }
    for file, cause in causes.items():
        message = load(file, network(), code=2)[0]
        assert cause in message
        assert "copy" not in message


def test_a_dict_that_holds_itself_is_refused_quickly(load):
    circle = {}
    circle.update({str(key): circle for key in range(100)})
    torch.save(circle, "circle.pt")
    assert "more than 500000 entries" in load("circle.pt", network(), code=2)[0]


def test_tied_weights_answer_to_either_name_and_must_agree(load):
    state = network().state_dict()
    save_file(state, "both.safetensors")
    tied = {"tie": ["bn.bias", "conv.bias"]}
    assert "bn.bias and conv.bias are tied" in load("both.safetensors", network(), code=2, **tied)[0]
    del state["conv.bias"]
    save_file(state, "one.safetensors")
    assert_equal(load("one.safetensors", network(), **tied)[1], state | {"conv.bias": state["bn.bias"]})


def test_only_a_file_that_says_so_may_lack_frozen_parameters(load):
    state, model = network().state_dict(), network()
    del state["conv.bias"]
    save_file(state, "plain.safetensors")
    save_file(state, "lean.safetensors", {"frozen": "left out"})
    assert_equal(load("lean.safetensors", model, frozen="conv.bias")[1], model.state_dict() | state)
    assert "conv.bias is not in the file" in load("lean.safetensors", model, code=2)[0]
    assert "conv.bias is not in the file" in load("plain.safetensors", model, code=2, frozen="conv.bias")[0]


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_in_a_file_does_not_run(load):
    model = network()
    torch.save({"state_dict": model.state_dict(), "settings": Code()}, "beside.pt")
    assert_equal(load("beside.pt", network())[1], model.state_dict())
    torch.save({"conv.weight": Code()}, "inside.pt")
    assert "'conv.weight' is not a plain tensor" in load("inside.pt", model, code=2)[0]
    assert not Path("ran").exists()


def test_a_whole_model_a_cut_file_and_an_unfetched_name_say_what_to_do(load):
    torch.save(network(), "whole.pt")
    assert "torch.save(model.state_dict()" in load("whole.pt", network(), code=2)[0]
    for zipped in (True, False):
        torch.save(network().state_dict(), "cut.pt", _use_new_zipfile_serialization=zipped)
        os.truncate("cut.pt", os.path.getsize("cut.pt") // 2)
        assert "cut.pt is not a whole" in load("cut.pt", network(), code=2)[0]
    assert "gputrain fetch resnet34" in load("resnet34", network(), code=2)[0]
