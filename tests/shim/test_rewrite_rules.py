"""Under DEV=UOPD, tinygrad's rewrite rules are interpreted until they are hot."""

from tinygrad.helpers import Context
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from uopd.backend.tinygrad.rules import HOT

FIRST_RESULT = """
    import gc, sys, types
    from tinygrad import Tensor
    assert (Tensor([1.0, 2.0]) * 2 + 1).tolist() == [3, 5]
    functions = [each for each in gc.get_objects() if type(each) is types.FunctionType]
    print(sum(f.__name__ == "compiled_match" for f in functions), "uopd" in sys.modules)
"""

# Every line of program text that a small training step gives, with rules hot after so many tries.
PROGRAMS = """
    import uopd.backend.tinygrad.rules
    uopd.backend.tinygrad.rules.HOT = {tries}
    from tinygrad import Device, Tensor
    from tinygrad.codegen import to_program
    from tinygrad.uop.ops import Ops
    x, w = Tensor.empty(2, 3, 9, 9), Tensor.empty(4, 3, 3, 3)
    (gradient,) = x.conv2d(w, padding=1).relu().max_pool2d().softmax().square().sum().gradient(w)
    for call in gradient.schedule_linear().src:
        if call.src[0].op is Ops.SINK:
            print(to_program(call.src[0], Device.default.renderer).src[2].arg)
"""


def test_a_first_result_compiles_few_rules_and_other_devices_are_left_alone(daemon):
    ours, theirs = (
        daemon.run(FIRST_RESULT, env={"DEV": name}).stdout.split() for name in ("UOPD", "PYTHON")
    )
    assert (ours[1], theirs[1]) == ("True", "False")
    assert int(ours[0]) < int(theirs[0]) / 4


def test_programs_do_not_depend_on_which_rules_are_hot(daemon):
    at_once, never = (daemon.run(PROGRAMS.format(tries=tries)).stdout for tries in (0, 10**9))
    assert at_once == never and at_once.count("program ") > 3


def test_a_hot_rule_goes_on_in_compiled_code():
    def other_term(ctx, a, b):
        return b if a is ctx else None

    x, y, z = (UOp.variable(name, 0, 9) for name in "xyz")
    total = x + y
    matcher = PatternMatcher([(UPat(Ops.ADD, src=[UPat.var("a"), UPat.var("b")]), other_term)])
    (entry,) = matcher.pdict[Ops.ADD]
    with Context(DEV="UOPD"):
        for tries in range(0, 2 * HOT, 3):
            assert (getattr(entry[1], "__name__", "") == "compiled_match") == (tries > HOT)
            assert [matcher.rewrite(total, term) for term in (x, y, z)] == [y, x, None]
