"""Kinds `image` and `text`, on tiny bases that are made up here."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from federation import recorded
from imaging import SITES, loaded, trained, write_site
from PIL import Image

from cosilo.core.errors import CosiloError
from cosilo.learning.model import Model
from cosilo.registry.export.files import write_model
from cosilo.silos.tables.prediction import predict_file

torch = pytest.importorskip("torch")
timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cough", "fracture", "with", "pain"]
PRIVACY = "[privacy]\nepsilon = 500\ndelta = 1e-5"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=3, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(folder / "text")
    (folder / "text/vocab.txt").write_text("\n".join(WORDS))
    arguments = {"channels": [32, 32, 32, 32]}
    timm.models._hub.save_for_hf(
        timm.create_model("resnet10t", **arguments),
        folder / "image",
        model_args=arguments,
        safe_serialization=True,
    )
    return [write_site(folder, name) for name in SITES]


def study(sites, kind, more="", base=None, training="rounds = 3\nbatch_size = 5"):
    features = f'{"scan" if kind == "image" else "note"} = "{kind}"\nage = "number"'
    model = f'kind = "{kind}"\nbase = "{base or sites[0].folder / kind}"\ntarget = "y"\n{more}'
    return f"[features]\n{features}\n[model]\n{model}\n[training]\nlearning_rate = 0.01\n{training}"


@pytest.mark.parametrize(
    ("kind", "more"),
    [("text", ""), ("text", "tune = 'all'"), ("image", ""), ("image", "tune = 'lora'")],
)
def test_it_learns_on_silos_that_differ_and_a_stored_model_predicts(sites, kind, more, monkeypatch):
    method, silos = loaded(sites, study(sites, kind, more, base=f"someone/{kind}"))
    monkeypatch.setenv("COSILO_BASES", str(folder := sites[0].folder))
    fit, _ = recorded(method, silos)
    assert fit.outcome.metrics["train_auroc"] > 0.9
    stored = Model.from_bytes(Model(method.analysis, fit.model).to_bytes())
    found = predict_file(stored, folder / "south.csv", files=folder / "south")["prediction"]
    expected = method.predict(fit.model, silos[1].train)["prediction"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not any(name.startswith(("buffer", "fixed")) for name in fit.model)
    if kind == "image":  # the last stage would see one point
        assert fit.model["side"] == 32
        assert not list(method.network(fit.model).module.encoder.model.layer4.parameters())
    elif not more:  # six layers of two blocks have adapters, and there is the head
        assert fit.model["weights"].size == 2 * 6 * 8 * (16 + 16) + (16 + 1) + 1


def test_the_text_encoder_is_the_bases_own_mean_of_tokens(sites):
    base, texts = sites[0].folder / "text", ["cough with pain", "fracture"]
    encoder = loaded([], study(sites, "text"))[0].network({}).module.encoder
    model = transformers.AutoModel.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    alone = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    torch.testing.assert_close(encoder(texts), torch.stack(alone))


def test_the_manuals_code_predicts_the_same_from_an_exported_adapter(sites, tmp_path, monkeypatch):
    method, silos = loaded(sites, study(sites, "text").replace('age = "number"', ""))
    fit, _ = recorded(method, silos)
    write_model(Model(method.analysis, fit.model), "", tmp_path / "adapter.safetensors")
    manual = (Path(__file__).parents[4] / "docs/experiments.md").read_text()
    code = manual.partition("### An adapter")[2].split("```")[1].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    exec(code, found := {"texts": silos[0].train["note"].to_list()})
    expected = method.predict(fit.model, silos[0].train)["prediction"]
    np.testing.assert_allclose(found["logits"].sigmoid()[:, 0].detach(), expected, atol=1e-5)
    assert expected.std() > 0.01  # far more than the tolerance


def test_a_scan_of_twelve_bits_in_a_png_of_sixteen_is_not_left_dark(sites, tmp_path):
    Image.fromarray(np.arange(4096, step=4, dtype=np.uint16).reshape(32, 32)).save(
        tmp_path / "a.png"
    )
    method = loaded([], study(sites, "image"))[0]
    scan = method.column(pl.Series([str(tmp_path / "a.png")]), method.media[0])[0]
    (picture,) = method.recipe.prepare((torch.tensor(scan),), False)
    torch.testing.assert_close(picture[0].flatten(), torch.linspace(0, 1, 1024))


@pytest.mark.parametrize(("kind", "more"), [("text", "tune = 'head'"), ("image", "size = 32")])
def test_it_has_a_private_form(sites, kind, more):
    text = study(sites, kind, more, training=f"rounds = 1\n{PRIVACY}\nbounds.age = [-4, 5]")
    fit = trained(sites, text)[1]
    assert fit.model["weights"].size == {"text": 16, "image": 32}[kind] + 2
    assert fit.outcome.metrics["train_auroc"] > 0.6


def _edit(**keys):
    def edit(base):
        file = base / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | keys))

    return edit


def _pickled(base):
    torch.save(safetensors.load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("text", _pickled, "pickle"),
        ("image", _pickled, "pickle"),
        ("text", _edit(auto_map={"AutoModel": "own.Model"}), "own code is never run"),
        ("text", _edit(num_hidden_layers=4), "lacks some of its weights"),
        ("text", lambda base: (base / "vocab.txt").unlink(), "no tokenizer"),
        ("image", _edit(architecture="local-dir:elsewhere"), "builds by itself"),
        ("image", _edit(model_args={"checkpoint_path": "weights"}), "builds by itself"),
        ("image", lambda base: (base / "model.safetensors").write_text("x"), "damaged"),
    ],
)
def test_a_base_is_only_ever_data(sites, kind, change, message, tmp_path):
    change(shutil.copytree(sites[0].folder / kind, tmp_path / "base"))
    with pytest.raises(CosiloError, match=message):
        trained(sites, study(sites, kind, base=tmp_path / "base"))


def test_the_vocabulary_is_pinned_with_the_weights(sites, tmp_path):
    first = loaded([], study(sites, "text"))[0].initial({})
    base = shutil.copytree(sites[0].folder / "text", tmp_path / "base")
    (base / "vocab.txt").write_text("\n".join(WORDS[:5] + WORDS[:4:-1]))
    with pytest.raises(CosiloError, match="pinned"):
        loaded([], study(sites, "text", base=base))[0].network(first)
