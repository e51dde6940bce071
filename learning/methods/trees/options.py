"""`[model]` for trees."""

from pydantic import Field

from ...training.supervised import TargetOptions


class TreeOptions(TargetOptions):
    leaves: int = Field(31, ge=2, le=1024, description="The most leaves in a tree.")
    depth: int = Field(6, ge=1, le=32, description="The most levels in a tree; each is one sum.")
    min_leaf: int = Field(
        20, ge=1, description="The fewest rows in a leaf, over all silos. Never under `min_cell`."
    )
    l2: float = Field(1.0, ge=0, description="Added to a leaf's curvature, to shrink its value.")
    pruning: float = Field(
        1.0,
        ge=0,
        description="A split must gain this many times what chance would give. 0 takes any gain.",
    )
    bins: int = Field(128, ge=2, le=255, description="The most bins of a numeric feature.")
