import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cosilo.core.arrays import pack, unpack
from cosilo.core.errors import CosiloError

DTYPES = st.sampled_from(["?", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"])
SHAPES = arrays.array_shapes(min_dims=0, min_side=0)


@given(
    st.dictionaries(st.text("ab._é", min_size=1), arrays.arrays(DTYPES, SHAPES).map(np.transpose))
)
def test_the_format_is_that_of_the_safetensors_library(named):
    theirs = safetensors.numpy.load(pack(named, {"format": 1}))
    ours, about = unpack(safetensors.numpy.save(theirs))
    assert about == {"format": 1} and ours.keys() == named.keys()
    for name, array in named.items():
        np.testing.assert_array_equal(ours[name], array, strict=True)


@pytest.mark.parametrize("kept", [0, 5, 30, -1, -20])
def test_a_file_that_is_cut_short_is_called_damaged(kept):
    with pytest.raises(CosiloError, match="damaged"):
        unpack(pack({"x": np.ones(4)})[:kept])
