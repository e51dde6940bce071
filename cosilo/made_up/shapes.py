"""Made-up images: shapes on a noisy ground."""

from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image, ImageDraw

from ..silos.config import SiloConfig

SHAPES = {"disc": 24, "square": 4, "triangle": 3}  # their corners
DISCS = [f"disc-{size}.png" for size in range(3, 13)]
_SIDE, _EACH = 28, 200


def _mask(shape: str, circle: tuple[float, float, float]) -> Image.Image:
    mask = Image.new("L", (_SIDE, _SIDE))
    ImageDraw.Draw(mask).regular_polygon(circle, SHAPES[shape], fill=255)
    return mask


def draw_discs(folder: Path) -> None:
    """For any study's column of images, in the order of their size."""
    folder.mkdir()
    for size, name in enumerate(DISCS, 3):
        _mask("disc", (_SIDE / 2, _SIDE / 2, size)).save(folder / name)


def draw_shapes(silos: Path) -> None:
    """For an example's silos, each with most of one shape: NAME/SHAPE/*.png and, where the table
    is a CSV file, that file and NAME/masks/*.png."""
    for place, config in enumerate(map(SiloConfig.load, sorted(silos.glob("*.toml")))):
        rng, folder, rows = np.random.default_rng(place), silos / config.name, []
        (table,) = (silos / str(source.path) for source in config.tables.values())
        for i, shape in enumerate(rng.choice([*SHAPES], _EACH, p=np.roll([0.7, 0.2, 0.1], place))):
            mask = _mask(shape, (rng.uniform(11, 17), rng.uniform(11, 17), rng.uniform(7, 11)))
            values = rng.normal(50 + 15 * place, 15, mask.size) + np.asarray(mask) / 2
            files = {f"{shape}/{i}.png": Image.fromarray(values.clip(0, 255).astype(np.uint8))}
            files |= {f"masks/{i}.png": mask} if table.suffix else {}
            for name, image in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                image.save(folder / name)
            rows.append((shape, *files))
        if table.suffix:
            pl.DataFrame(rows, ["label", "image", "mask"], orient="row").write_csv(table)
