"""The header is the one declaration of the C interface."""

from scripts import bindings
from uopd import abi
from uopd.library import library


def test_the_bindings_are_those_of_the_header():
    assert bindings.MODULE.read_text() == bindings.source(), "run scripts/bindings.py"


def test_the_library_has_every_function():
    assert all(getattr(library(), name).argtypes is not None for name in abi.FUNCTIONS)
