"""An exported file gives its model's answers, wherever it is taken, and tells nothing of where it was made."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hcsoinn
from hcsoinn.main import main
from hcsoinn.models.saved import onnx_file
from tests.helpers import ROOT, as_options, page

onnxruntime = pytest.importorskip("onnxruntime")

import onnx  # noqa: E402
import onnx_ir as ir  # noqa: E402

from hcsoinn.models.saved import export, onnx_graph, onnx_int8  # noqa: E402

OUTPUTS = ["scores", "embedding", "probabilities", "known"]
BRANCHING_HEAD = """
class Head:
    def partial_fit(self, features, labels):
        self.means = features[:6]

    def class_scores(self, features):
        return features @ self.means.T if features.sum() > 0 else -features @ self.means.T
"""
STATE = """
    def state(self):
        return {"means": self.means}

    def restore(self, state):
        self.means = state["means"]
"""


@pytest.fixture(scope="module")
def folder(small, pictures, tmp_path_factory):
    """A frozen model that has forgotten one of its six classes."""
    path = tmp_path_factory.mktemp("private") / "my_model"
    hcsoinn.create(path, **small).learn(pictures / "train").forget("class-001").rename("class-002", "Äpfel 林檎")
    return path


@pytest.fixture(scope="module")
def model(folder):
    return hcsoinn.load(folder)


@pytest.fixture(scope="module")
def files(folder):
    paths = {"float32": folder.with_name("float32.onnx"), "int8": folder.with_name("int8.onnx")}
    assert main(["export", str(folder), str(paths["float32"])]) == 0
    assert main(["export", str(folder), str(paths["int8"]), "--int8"]) == 0
    return paths


@pytest.fixture(scope="module")
def pixels(model, queries):
    """Photos, and a black and a noisy image, whose ranges are very different."""
    photos = [model.network().preprocessing.pixels(Image.open(path)) for path in queries]
    noise = np.random.default_rng(0).integers(0, 256, photos[0].shape, np.uint8)
    return np.stack([*photos, 0 * noise, noise])


@pytest.fixture
def built(monkeypatch):
    """Skip the tracing, and have `export` check the given file."""

    def use(content):
        monkeypatch.setattr(export, "_build", lambda network, int8: (content, network.calibration()))

    return use


def run(file, pixels):
    return dict(zip(OUTPUTS, onnxruntime.InferenceSession(file).run(OUTPUTS, {"pixels": pixels}), strict=True))


def test_the_float32_file_answers_as_the_model(model, files, queries):
    shipped = hcsoinn.load(files["float32"])
    assert (shipped.classes, shipped.head) == (model.classes, model.head)
    assert shipped.predict(queries) == model.predict(queries)
    for method in ("scores", "predict_proba", "embed"):
        np.testing.assert_allclose(getattr(shipped, method)(queries), getattr(model, method)(queries), atol=1e-3)
    for rate in (0.5, 0.95):
        assert shipped.is_known(queries, rate).tolist() == model.is_known(queries, rate).tolist()


def test_the_graph_itself_gives_probabilities_and_the_known_flag(model, files, pixels):
    scores, _ = model.network()(pixels)
    outputs, calibration = run(files["float32"], pixels), model.network().calibration()
    np.testing.assert_allclose(outputs["probabilities"], calibration.probabilities(scores), atol=1e-3)
    assert outputs["known"].tolist() == calibration.is_known(scores).tolist()
    assert set(outputs["known"].tolist()) == {True, False}


def test_the_int8_file_is_small_and_near_the_model(model, files, queries):
    shipped, learned = hcsoinn.load(files["int8"]), [path for path in queries if path.parent.name != "class-001"]
    assert files["int8"].stat().st_size < 0.4 * files["float32"].stat().st_size
    assert shipped.predict(learned) == model.predict(learned)
    assert 1e-4 < np.abs(shipped.embed(queries) - model.embed(queries)).max() < 0.1


def test_no_int8_answer_depends_on_its_batch(files, pixels):
    together = run(files["int8"], pixels)["embedding"]
    for rows in ([0], [1, -1], [-2, 0, 5]):
        np.testing.assert_allclose(run(files["int8"], pixels[rows])["embedding"], together[rows], atol=1e-5)


def test_no_pair_of_int8_products_overflows_16_bits(files):
    """AVX2 multiplies unsigned by signed bytes, and adds each two neighbours with saturation."""
    graph = onnx.load(files["int8"]).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    matrices = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    assert len(matrices) == 6 * 4
    rng = np.random.default_rng(0)
    hard = [np.ones((7, 3)), np.array([[63.5], [63.5]]), np.zeros((4, 2)), rng.uniform(-1, 1, (64, 500))]
    for weights in [*matrices, *(onnx_int8.round_matrix(each.astype(np.float32))[0] for each in hard)]:
        for pair in np.split(255 * weights.astype(int), range(2, len(weights), 2)):
            assert pair.clip(min=0).sum(axis=0).max() < 2**15
            assert pair.clip(max=0).sum(axis=0).min() >= -(2**15)


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_a_file_is_standard_and_names_no_path(files, folder, pictures, small, kind):
    proto, content = onnx.load(files[kind]), files[kind].read_bytes()
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {each.domain for each in proto.opset_import} == {""}
    assert not proto.functions
    for private in (ROOT, sys.prefix, folder.parent.name, pictures.name, small["backbone_weights"], ".png", '.py"'):
        assert str(private).encode() not in content


@pytest.mark.parametrize(
    ("keys", "int8"),
    [
        ({"model_name": "dualprompt", "heads": ["FC"]}, False),
        ({"model_name": "ease", "heads": ["HC-SOINN"]}, True),
    ],
)
def test_a_trained_method_is_exported(cli, small, pictures, queries, keys, int8):
    model = hcsoinn.create("model", **small, **keys, max_epochs=1)
    for names in (["class-000", "class-001", "class-002"], ["class-003", "class-004"]):
        photos = [path for name in names for path in sorted(pictures.glob(f"train/{name}/*"))]
        model.learn(photos, [path.parent.name for path in photos])
    model.forget("class-001")
    status, output, _ = cli("export", "model", "m.onnx", *(["--int8"] if int8 else []), "--check", pictures / "test")
    shipped = hcsoinn.load("m.onnx")
    same = sum(ours == theirs for ours, theirs in zip(shipped.predict(queries), model.predict(queries), strict=True))
    assert status == 0
    assert f"on {same} of 18 images" in output
    np.testing.assert_allclose(shipped.scores(queries), model.scores(queries), atol=0.02 if int8 else 1e-4)
    # Each pass reads the same backbone, which is stored once.
    assert Path("m.onnx").stat().st_size < 1.5 * os.path.getsize(small["backbone_weights"])


def test_other_heads_are_traced_or_refused(cli, refusal, small, pictures):
    Path("euclidean.py").write_text(page("adding-a-head.md")[0][0] + STATE)
    Path("branching.py").write_text(BRANCHING_HEAD + STATE)
    heads = ["HC-SOINN", "Fusion", "KNN", "SLDA", "FeCAM", "euclidean.py", "branching.py"]
    model = hcsoinn.create("model", **small, heads=heads).learn(pictures / "train")
    features = torch.from_numpy(model.embed(sorted(pictures.glob("test/*/0.png"))))[:, None]
    for model.head in ("Fusion", "KNN", "SLDA", "FeCAM", "euclidean"):
        graph = export.trace_head(model.network(), None, features[:2])
        session = onnxruntime.InferenceSession(ir.to_proto(graph).SerializeToString())
        expected = model.network().state.scores(features, model.head)
        np.testing.assert_allclose(session.run(["scores"], {"features": features.numpy()})[0], expected, rtol=1e-3)
    error = refusal("export", "model", "m.onnx", "--head", "branching", *as_options({"heads": heads}))
    assert "the head branching cannot be exported" in error
    assert not Path("m.onnx").exists()


def test_code_that_fixes_the_batch_size_is_not_traced():
    with pytest.raises(onnx_graph.NotTraceable):
        onnx_graph.trace(lambda x: x + torch.zeros(len(x), 3), torch.nn.Module(), torch.ones(2, 3), "x", ["y"])


def test_what_cannot_be_a_file_is_refused_before_tracing(refusal, monkeypatch, folder, model, small, pictures):
    monkeypatch.setattr(onnx_graph, "trace", None)
    backbone = sum(each.nbytes for each in model.network().state.learner.parameters())
    monkeypatch.setattr(export, "MAX_BYTES", backbone // 2)
    assert re.search("holds 2 GB.*with --int8 it may fit", refusal("export", folder, "m.onnx"))
    monkeypatch.setattr(export, "MAX_BYTES", backbone + 1000)  # no room for the head
    assert "holds 2 GB" in refusal("export", folder, "m.onnx")
    hcsoinn.create("vote", **small, model_name="dualprompt", batchwise_prompt=True, max_epochs=1).learn(pictures)
    assert "batchwise_prompt" in refusal("export", "vote", "m.onnx")
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("kind", "layer", "fault"),
    [("float32", "fc1", "its embeddings differ"), ("int8", "fc1", "cosine of only"), ("int8", "head.", "its scores")],
)
def test_a_wrong_file_fails_the_check_and_the_old_one_stays(refusal, built, folder, files, kind, layer, fault):
    proto = onnx.load(files[kind])
    for weights in proto.graph.initializer:
        if layer in weights.name and len(weights.dims) == 2 and weights.data_type != onnx.TensorProto.INT64:
            weights.raw_data = onnx.numpy_helper.to_array(weights)[::-1].tobytes()
    built(proto.SerializeToString())
    shutil.copy(files["int8"], "m.onnx")
    assert fault in refusal("export", folder, "m.onnx", *(["--int8"] if kind == "int8" else []))
    assert Path("m.onnx").read_bytes() == files["int8"].read_bytes()


def test_only_an_earlier_export_is_replaced(cli, refusal, built, folder, files):
    built(files["float32"].read_bytes())
    shutil.copy(files["int8"], "m.onnx")
    served = hcsoinn.load("m.onnx")
    assert not served.reload()
    assert "on 8 of 8 learned photos" in cli("export", folder, "m.onnx")[1]
    assert Path("m.onnx").read_bytes() == files["float32"].read_bytes()
    assert served.reload()

    foreign = onnx.load("m.onnx")
    foreign.producer_name = "pytorch"
    onnx.save(foreign, "theirs.onnx")
    assert "did not write that file" in refusal("export", folder, "theirs.onnx")
    assert onnx.load("theirs.onnx") == foreign
    assert "ending in .onnx" in refusal("export", folder, "photo.jpg")
    assert "no folder" in refusal("export", folder, "missing/m.onnx")


def test_a_model_without_its_photos_or_embeddings_is_exported(cli, small, queries):
    shutil.copytree(ROOT / "tests/format-1/default", "old")
    weights = as_options({"backbone_weights": small["backbone_weights"]})
    status, output, _ = cli("export", "old", "old.onnx", *weights)
    assert status == 0
    assert "on 8 of 8 random patterns" in output
    (answer,) = json.loads(cli("predict", "old.onnx", queries[0], "--json")[1])
    assert (answer["probability"], answer["known"]) == (None, None)
    assert answer["label"] == json.loads(cli("predict", "old", queries[0], "--json", *weights)[1])[0]["label"]


def test_what_a_file_cannot_do_is_refused(refusal, monkeypatch, folder, files, queries):
    file, photo = files["int8"], queries[0]
    assert "ask the model's folder" in refusal("predict", file, photo, "--explain")
    assert "only the head HC-SOINN-W" in refusal("predict", file, photo, "--head", "NCM")
    assert "runs on the CPU" in refusal("predict", file, photo, "--device", "cuda")
    for argv in (["learn", file, photo.parent], ["forget", file, "a"], ["info", file], ["export", file, "m.onnx"]):
        assert "give the folder of a model" in refusal(*argv)
    monkeypatch.setattr(onnx_file, "find_spec", lambda name: None)
    for argv in (["predict", file, photo], ["export", folder, "m.onnx"]):
        assert "this needs onnxruntime" in refusal(*argv)


def test_a_damaged_or_foreign_file_gets_one_line(refusal, files, queries):
    def changed(**values):
        proto = onnx.load(files["int8"])
        metadata = {each.key: each.value for each in proto.metadata_props} | values
        onnx.helper.set_model_props(proto, {key: value for key, value in metadata.items() if value})
        return proto.SerializeToString()

    assert "m.onnx: No such file" in refusal("predict", "m.onnx", queries[0])
    cases = {
        b"": "cannot be read as an ONNX file",
        files["int8"].read_bytes()[:-5000]: "cannot be read as an ONNX file",
        changed(hcsoinn_format=None): "not written by export",
        changed(hcsoinn_format="2"): "upgrade",
        changed(classes='["one"]'): "is damaged",
        changed(calibration="{"): "is damaged",
    }
    for content, cause in cases.items():
        Path("m.onnx").write_bytes(content)
        assert cause in refusal("predict", "m.onnx", queries[0])


def test_a_server_needs_only_its_own_libraries(files, model, queries):
    """Any other library fails to import here, as it would there."""
    program = """
import sys
allowed = {*sys.stdlib_module_names, *"hcsoinn numpy PIL pi_heif _pi_heif tqdm filelock onnxruntime".split()}
class Server:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in allowed and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Server())
import hcsoinn, hcsoinn.main
print(*hcsoinn.load(sys.argv[1]).predict(sys.argv[2]))
sys.exit(hcsoinn.main.main(["predict", *sys.argv[1:], "--json"]))
"""
    done = subprocess.run([sys.executable, "-c", program, files["int8"], queries[0]], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    label, answers = done.stdout.decode().split(maxsplit=1)
    assert [label] == [json.loads(answers)[0]["label"]] == model.predict(queries[0])

    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["onnx"]
    full = {line.partition(";")[0] for line in [*(ROOT / "requirements.txt").read_text().splitlines(), *extra]}
    assert {line.partition(";")[0] for line in (ROOT / "requirements-server.txt").read_text().splitlines()} < full


def test_the_example_of_the_manual_gives_the_answer_of_predict(cli, capsys, files, queries):
    (example,), (_, predict) = page("shipping.md")
    shutil.copy(files["int8"], "shop.onnx")
    exif = Image.Exif()
    exif[0x0112] = 6  # taken with the phone upright
    gradient = Image.radial_gradient("L").crop((0, 0, 200, 120)).resize((57, 43)).convert("RGB")
    Image.blend(Image.open(queries[0]).resize((57, 43)), gradient, 0.3).save("photo.jpg", exif=exif)
    exec(example, names := {})
    label = capsys.readouterr().out.rsplit(maxsplit=2)[0]
    (answer,) = json.loads(cli(*predict, "--json")[1])
    assert len([line for line in example.splitlines() if line]) == 10
    assert (label, bool(names["known"][0])) == (answer["label"], answer["known"])
    assert names["probabilities"].max() == pytest.approx(answer["probability"], abs=1e-4)
    (embedding,) = names["session"].run(["embedding"], {"pixels": names["pixels"]})
    np.testing.assert_allclose(embedding, hcsoinn.load("shop.onnx").embed("photo.jpg"), atol=1e-5)
