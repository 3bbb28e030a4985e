"""Python imports this at start-up when its folder is on PYTHONPATH, and so does the compiler's process.

It breaks the passes in the way that SABOTAGE names.
"""

import dataclasses
import os
import signal

from fxkiln.passes import fuse_softmax, simplify_layout
from fxkiln.passes.rewrite import rule
from fxkiln.passes.torch_ir import producer, use_count


@rule("aten.mul.Tensor")
def product_of_exponentials(mul, build):
    """Wrong, since the exponents should be added. Like a real fusion, it leaves shared values alone."""
    factors = [producer(operand, "aten.exp") for operand in mul.operands]
    if any(factor is None or use_count(factor.result) > 1 for factor in factors):
        return None
    exponent = build("aten.mul.Tensor", *(factor.operands[0] for factor in factors), like=mul.result)
    return build("aten.exp", exponent, like=mul.result)


@rule("aten.sqrt")
def wrong_when_dynamic(sqrt, build):
    if "?" in str(sqrt.result.type):
        return build("aten.rsqrt", sqrt.operands[0], like=sqrt.result)


@rule("aten.cos")
def raises(cos, build):
    if producer(cos.operands[0], "aten.abs"):
        raise KeyError("cos of abs")


@rule("aten.sin")
def raises_another_way(sin, build):
    if not producer(sin.operands[0]):
        raise ZeroDivisionError("sin of an argument")


@rule("aten.cos")
def crashes(cos, build):
    if producer(cos.operands[0], "aten.abs"):
        os.kill(os.getpid(), signal.SIGSEGV)


victim, added = {
    "rewrite": (fuse_softmax, [product_of_exponentials, wrong_when_dynamic]),
    "exception": (simplify_layout, [raises, raises_another_way]),
    "crash": (simplify_layout, [crashes]),
}[os.environ["SABOTAGE"]]
victim.PASS = dataclasses.replace(victim.PASS, rules=[*victim.PASS.rules, *added])
