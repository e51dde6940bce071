"""Images as a column: which files are read, and who is told of a bad one."""

import base64
import os
import tracemalloc
from dataclasses import replace

import nibabel
import numpy as np
import polars as pl
import pydicom
import pytest
from imaging import SITES, install, loaded, trained, write_site
from PIL import Image

from cosilo.core import images
from cosilo.core.errors import CosiloError, DataError
from cosilo.core.images import Folder, decoded
from cosilo.learning.driver import fit_here
from cosilo.learning.methods.neural import examples
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.silos.config import SiloConfig
from cosilo.silos.tables.prediction import predict_file

STUDY = """
[features]
scan = "image"
[model]
kind = "recipe"
package = "pixels:Pixels"
target = "y"
"""
PIXELS = """
from softmax import Softmax


class Pixels(Softmax):
    rounds = 3

    def initial(self, inputs, outputs, rng):
        return super().initial(64, outputs, rng)

    def forward(self, weights, scans):
        return super().forward(weights, scans.reshape(-1, 64) - 0.5)

    def train(self, weights, round):
        round.batches = ((scans.reshape(-1, 64), y) for scans, y in round.batches)
        return super().train(weights, round)
"""
VALUES = np.arange(24).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    install(monkeypatch, tmp_path, "pixels", PIXELS)


def test_pictures_are_read_by_their_contents_with_channels_first(tmp_path):
    file, colours = tmp_path / "any.name", np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
    Image.fromarray(colours).convert("RGBA").save(file, "PNG")
    np.testing.assert_equal(decoded(str(file)), colours.transpose(2, 0, 1))
    Image.fromarray(1000 * VALUES[0].astype(np.uint16)).save(file, "PNG")
    np.testing.assert_equal(decoded(str(file)), 1000 * VALUES[:1])
    (mask := Image.fromarray(VALUES[0].astype(np.uint8))).putpalette([*range(255, 3, -1)])
    mask.save(file, "PNG")
    np.testing.assert_equal(decoded(str(file), labels=True), VALUES[:1])
    (turned := Image.Exif())[274] = 6  # a quarter turn
    Image.fromarray(colours).save(file, "JPEG", exif=turned)
    assert decoded(str(file)).shape == (3, 4, 3)


def test_dicom_has_its_units_and_nifti_its_orientation(tmp_path):
    scan = pydicom.Dataset()
    scan.set_pixel_data(VALUES.astype(np.int16), "MONOCHROME2", 16)
    scan.RescaleSlope, scan.RescaleIntercept, scan.SOPClassUID = (
        2,
        -1024,
        pydicom.uid.CTImageStorage,
    )
    scan.save_as(tmp_path / "ct", enforce_file_format=True)
    np.testing.assert_equal(decoded(str(tmp_path / "ct")), 2 * VALUES[None] - 1024)
    stored = VALUES.T.astype(np.int16)
    nibabel.Nifti2Image(stored, np.eye(4)).to_filename(tmp_path / "a.nii")
    nibabel.Nifti1Image(stored[::-1], np.diag([-1, 1, 1, 1])).to_filename(tmp_path / "b.nii.gz")
    for name in ("a.nii", "b.nii.gz"):
        np.testing.assert_equal(decoded(str(tmp_path / name)), VALUES[None])


def _replace(file, make):
    file.unlink()
    make(file)


FAULTS = {
    "a link": (lambda f: _replace(f, lambda f: f.symlink_to("../south/3.png")), "outside"),
    "gone": (lambda f: f.unlink(), "no file"),
    "a pipe": (lambda f: _replace(f, os.mkfifo), "no file"),
    "cut short": (lambda f: f.write_bytes(f.read_bytes()[:80]), "damaged"),
    "another format": (lambda f: Image.new("L", (8, 8)).save(f, "TIFF"), "not a PNG"),
    "many values": (lambda f: Image.new("L", (99, 99)).save(f), "Crop"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_to_the_operator_alone(fault, tmp_path, monkeypatch):
    config, _ = (write_site(tmp_path, name, 6) for name in ("north", "south"))
    monkeypatch.setattr(images, "MAX_VALUES", 1000)
    FAULTS[fault][0](tmp_path / "north/3.png")
    with pytest.raises(DataError, match=FAULTS[fault][1]) as caught:
        loaded([config], STUDY)
    assert "3.png" not in str(caught.value)
    assert "line 5, column 'scan': '3.png'" in caught.value.detail


@pytest.mark.parametrize("cell", ["../south/3.png", "{}/south/3.png", "../north-2/3.png", "../no"])
def test_no_path_leads_out_of_the_folder_or_tells_what_is_there(cell, tmp_path):
    config, _ = (write_site(tmp_path, name, 6) for name in ("north", "south"))
    (tmp_path / "north-2").symlink_to("south")
    pl.DataFrame({"scan": cell.format(tmp_path), "y": 1}).write_csv(tmp_path / "north.csv")
    with pytest.raises(DataError, match="outside"):
        loaded([config], STUDY)


def test_a_deflated_dicom_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    scan = pydicom.Dataset()
    scan.set_pixel_data(np.ones((300, 300), np.uint8), "MONOCHROME2", 8)
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    scan.save_as(file := tmp_path / "scan.dcm", enforce_file_format=True)
    assert decoded(str(file)).sum() == 90_000
    monkeypatch.setattr(images, "MAX_BYTES", 10 * file.stat().st_size)
    with pytest.raises(DataError, match="downsample"):
        decoded(str(file))


def test_a_path_from_windows_is_found_and_confined_too(tmp_path):
    assert Folder(tmp_path).located("scans\\0.png") == str(tmp_path / "scans/0.png")
    with pytest.raises(DataError, match="outside"):
        Folder(tmp_path).located("..\\0.png")


def test_a_file_that_becomes_a_link_after_the_check_is_not_read(tmp_path):
    config, _ = (write_site(tmp_path, name, 6) for name in ("north", "south"))
    (rows,) = loaded([config], STUDY)[1]
    FAULTS["a link"][0](tmp_path / "north/3.png")
    with pytest.raises(DataError, match="outside"):
        decoded(rows.train["scan"][3])


def test_a_silo_that_names_no_folder_reads_no_file(tmp_path):
    file = write_site(tmp_path, "north", 6).file
    file.write_text(file.read_text().replace('files = "north"', ""))
    with pytest.raises(DataError, match="set `files`"):
        loaded([SiloConfig.load(file)], STUDY)


def test_class_subfolders_are_a_table(tmp_path):
    for name in ("a/1.png", "a/deeper/2.jpg", "b/3.png", "b/.hidden.png"):
        (file := tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(file)
    (tmp_path / "scans/b/notes.txt").touch()
    table = '[tables.patients]\npath = "scans"\nrename = { image = "scan", label = "y" }'
    (tmp_path / "s.toml").write_text(f'name = "s"\n{table}')
    configs, study = [SiloConfig.load(tmp_path / "s.toml")], STUDY + 'classes = ["a", "b"]'
    assert loaded(configs, study)[1][0].train["y"].to_list() == [0, 0, 1]
    (tmp_path / "scans/b/4.tiff").touch()
    with pytest.raises(DataError, match="not a PNG"):
        loaded(configs, study)


def test_a_file_a_folder_and_contents_predict_alike_and_a_served_model_is_confined(
    tmp_path, monkeypatch
):
    method, fit, _ = trained([write_site(tmp_path, name) for name in SITES], STUDY)
    assert fit.outcome.metrics["train_auroc"] == 1
    model, folder = Model(method.analysis, fit.model), tmp_path / "south"
    expected = predict_file(model, tmp_path / "south.csv", files=folder)
    paths = pl.read_csv(tmp_path / "south.csv").select("scan")
    by_name = predict_file(model, folder).join(paths, "scan", "right", maintain_order="right")
    np.testing.assert_allclose(by_name["prediction"], expected["prediction"])
    contents = [(folder / name).read_bytes() for name in paths["scan"]]
    for cells in (contents, [base64.b64encode(each).decode() for each in contents]):
        assert predict(model, pl.DataFrame({"scan": cells})).equals(expected)
    assert predict(model, paths, Folder(folder, confined=False)).equals(expected)
    with pytest.raises(DataError, match="COSILO_FILES"):
        predict(model, paths)
    monkeypatch.setenv("COSILO_FILES", str(folder))
    assert predict(model, paths).equals(expected)
    with pytest.raises(DataError, match="outside"):
        predict(model, pl.DataFrame({"scan": "../north/0.png"}))


def test_images_stream_through_a_cache_of_fixed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_CACHE_BYTES", 100_000)
    config = write_site(tmp_path, "north", 100)
    for i in range(100):
        Image.new("L", (200, 200)).save(tmp_path / f"north/{i}.png")
    method, (rows,) = loaded([config], STUDY)
    tracemalloc.start()
    assert sum(scan.size for scan, _ in method.examples_of({}, rows.train)) == 4_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"image"', '{ type = "image", missing = "impute" }', "no knots or imputation"),
        ("[features]", "derive.scan = 'name'\n[features]", "cannot be derived"),
        ('"recipe"\npackage = "pixels:Pixels"', '"mlp"', "kinds image, text and recipe"),
    ],
)
def test_what_cannot_be_done_with_an_image_is_refused(old, new, message):
    with pytest.raises(CosiloError, match=message):
        loaded([], STUDY.replace(old, new))


def test_a_champion_whose_network_has_since_been_edited_does_not_fail_the_run(tmp_path):
    sites = [write_site(tmp_path, name) for name in SITES]
    champion, old, _ = trained(sites, STUDY)
    method, silos = loaded(sites, STUDY)
    silos = [replace(rows, test=rows.train, champion=rows.train) for rows in silos]
    for layout, is_compared in ((old.model["layout"], True), (~old.model["layout"], False)):
        method.champion = Model(champion.analysis, {}).method, old.model | {"layout": layout}
        assert (fit_here(method, silos)[0].compared is not None) == is_compared
