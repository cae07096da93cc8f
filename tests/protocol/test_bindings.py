"""The header is the one declaration of the C interface."""

import pytest

from scripts import bindings
from uopd import abi
from uopd.library import library


@pytest.mark.clang
def test_the_bindings_are_those_of_the_header():
    assert bindings.MODULE.read_text() == bindings.source(), "run scripts/bindings.py"


def test_the_library_has_every_function():
    assert all(getattr(library(), name).argtypes is not None for name in abi.FUNCTIONS)
