"""Molecules as sparse vectors: Rogers and Hahn, "Extended-Connectivity Fingerprints" (2010)."""

from array import array
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl

from ....core.arrays import Array
from ....core.errors import CosiloError

MAX_SMILES = 5000  # characters; RDKit's ring search can take minutes on far longer ones
_RADIUS = 2
# RDKit's name for each, and about its mean and deviation among drug-like molecules. They are public
# so that no sum is needed, and a stored model depends on them.
DESCRIPTORS = {
    "amw": (350, 120),
    "NumHeavyAtoms": (25, 9),
    "CrippenClogP": (3, 2),
    "CrippenMR": (95, 35),
    "tpsa": (75, 40),
    "NumHBD": (1.5, 1.5),
    "NumHBA": (4.5, 2.5),
    "NumRotatableBonds": (5, 3.5),
    "NumRings": (3, 1.5),
    "NumAromaticRings": (2, 1.2),
    "NumHeteroatoms": (7, 3.5),
    "FractionCSP3": (0.35, 0.25),
}
_FARTHEST = 3  # deviations, towards which those of a peptide or a salt are drawn in

Sparse = Any  # scipy.sparse.csr_array, which is imported late


def rdkit() -> ModuleType:
    try:
        import rdkit as package
    except ImportError:
        raise CosiloError(
            "Kind 'multitask' needs RDKit to read molecules. Install it with: pip install rdkit"
        ) from None
    found: ModuleType = package
    return found


def _molecules(smiles: pl.Series) -> Iterator[Any]:
    """RDKit's molecule for each SMILES, or None for one that cannot be read."""
    rdkit()
    from rdkit import Chem, rdBase

    parser = Chem.SmilesParserParams()
    parser.parseName = False  # or "CC O" would be read as ethane, named "O"
    with rdBase.BlockLogs():  # RDKit prints the SMILES that it cannot read
        for text in smiles.str.strip_chars():
            plain = text and text.isascii() and text.isprintable() and len(text) <= MAX_SMILES
            yield Chem.MolFromSmiles(text, parser) if plain else None


def fingerprints(smiles: pl.Series, bits: int, descriptors: bool = False) -> tuple[Sparse, Array]:
    """A row of log(1 + count) and any descriptors for each molecule, and if it could be read."""
    rdkit()
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
    from rdkit.Chem.rdMolDescriptors import Properties
    from scipy.sparse import csr_array, hstack

    properties, (centers, scales) = Properties([*DESCRIPTORS]), np.array([*DESCRIPTORS.values()]).T
    described = np.zeros((len(smiles), len(DESCRIPTORS) * descriptors), np.float32)
    morgan = GetMorganGenerator(radius=_RADIUS, fpSize=bits)
    places, counts, ends = array("i"), array("f"), array("q", [0])
    for row, molecule in enumerate(_molecules(smiles)):
        if molecule is not None:
            if descriptors:
                apart = (np.array([*properties.ComputeProperties(molecule)]) - centers) / scales
                described[row] = _FARTHEST * np.tanh(apart / _FARTHEST)
            found = morgan.GetCountFingerprint(molecule).GetNonzeroElements()
            places.extend(found.keys())
            counts.extend(found.values())
        ends.append(len(places))
    matrix = csr_array((np.log1p(counts), places, ends), shape=(len(smiles), bits))
    matrix = hstack([matrix, csr_array(described)], "csr") if descriptors else matrix
    return matrix, np.diff(ends) > 0


def scaffolds(smiles: pl.Series) -> pl.Series:
    """Each molecule's rings and their linkers (Bemis and Murcko, 1996).

    No ring and a lone benzene ring are each a fifth of a typical library, too much to go to one
    side. Such a molecule's scaffold is its whole skeleton, whatever its elements and bond orders.
    """
    rdkit()
    from rdkit import Chem

    def skeleton(molecule: Any) -> str:
        bare = Chem.RWMol()
        for _ in range(molecule.GetNumAtoms()):
            bare.AddAtom(Chem.Atom(0))
        for bond in molecule.GetBonds():
            bare.AddBond(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), Chem.BondType.SINGLE)
        # The longest piece, so that a salt goes with its acid or base.
        return max(sorted(str(Chem.MolToSmiles(bare)).split(".")), key=len)

    def scaffold(molecule: Any) -> str:
        if not molecule.GetRingInfo().NumRings():
            return skeleton(molecule)
        Chem.RemoveStereochemistry(molecule)
        core = Chem.MurckoDecompose(molecule)
        core.ClearComputedProps()
        core.UpdatePropertyCache(strict=False)
        found = str(Chem.MolToSmiles(core))
        return skeleton(molecule) if found == "c1ccccc1" else found

    found = [None if molecule is None else scaffold(molecule) for molecule in _molecules(smiles)]
    return pl.Series(found, dtype=pl.String)
