"""What happens on a jax that has changed. Each case changes it in a process of its own."""

import re
import types
from pathlib import Path

import jax
import pytest
from jax.experimental import pallas as pl

import qjax
from qjax._compat.kernels import written_refs
from qjax._compat.lookup import Drift, primitives
from qjax.lowering.compiler.rules import RULES
from tests.support.backends import some_quick
from tests.support.operands import output_of, start_python

_PROLOGUE = """
import warnings, jax, jax.numpy as jnp, numpy as np, pytest
from jax.experimental import pallas as pl
from jax._src.state import types as effects
{change}
from tests.support.operands import assert_close, normal, weights
import qjax

X, (W, DENSE) = normal(20, 64), weights((40, 64))

def swap_halves(x_ref, y_ref):
    y_ref[...] = x_ref[...]
    old = y_ref[0]
    y_ref[0] = jnp.sin(y_ref[1])
    y_ref[1] = old

def own_kernel():
    return qjax.pallas_call(swap_halves, jax.ShapeDtypeStruct((2, 64), jnp.float32))(X[:2])
"""

_FALLS_BACK = """
with pytest.warns(RuntimeWarning, match=f"slower xla.*{REASON}") as record:
    assert_close(qjax.qmatmul(X, W), X @ DENSE.T)
    assert_close(qjax.qmatmul(X[:3], W, config=qjax.Config(tile_m=2)), X[:3] @ DENSE.T)
    assert_close(jax.grad(lambda x: (x @ W.T).sum())(X), np.ones((20, 40)) @ DENSE)
assert len([w for w in record if "qjax" in str(w.message)]) == 1
explanation = qjax.explain(X, W)
assert explanation.backend == "xla" and REASON in explanation.others["cpu"]
with pytest.raises(ValueError, match=REASON):
    qjax.qmatmul(X, W, backend="cpu")
"""

_REFUSES_A_KERNEL = """
with pytest.raises(NotImplementedError, match=REASON):
    own_kernel()
"""

# How jax changes, and what qjax must then say.
CHANGES = {
    "an effect is gone": ("del effects.WriteEffect", "types.WriteEffect"),
    "writes have another effect": (
        "effects.WriteEffect = type('Other', (effects.RefEffect,), {})",
        "which refs",
    ),
    "a primitive has a new parameter": (
        "from jax._src import core; from jax.extend.core.primitives import get_p\n"
        "make = core.JaxprEqn.__init__\n"
        "def with_hint(self, *args):\n"
        "    make(self, *args)\n"
        "    self.params = self.params | ({'hint': 0} if self.primitive is get_p else {})\n"
        "core.JaxprEqn.__init__ = with_hint",
        "parameters of `get`",
    ),
    "a setting is gone": (
        "import types, sys, jax._src.config as real\n"
        "sys.modules[real.__name__] = copy = types.ModuleType(real.__name__)\n"
        "vars(copy).update(vars(real)); del copy._check_vma",
        "_check_vma",
    ),
    "a primitive has moved": ("import jax.extend.core.primitives as p; del p.swap_p", "swap_p"),
    "XLA refuses the FFI's version": (
        "from qjax.lowering.cpu import xla_ffi; xla_ffi.API_VERSION['major'] = 99",
        "FFI handler",
    ),
}


def run(change, checks, reason=""):
    code = _PROLOGUE.format(change=change) + f"REASON = {reason!r}\n{checks}\nprint('done')"
    assert output_of(start_python("-c", code)).endswith("done\n")


@pytest.mark.parametrize("name", some_quick(CHANGES, ["a primitive has moved"]))
def test_a_default_product_warns_once_and_runs_on_xla_and_a_kernel_is_refused(name):
    change, reason = CHANGES[name]
    run(change, _FALLS_BACK + _REFUSES_A_KERNEL, reason)


@pytest.mark.slow
def test_a_new_primitive_in_qjaxs_own_kernel():
    change = """
from jax.extend.core import Primitive
from jax.interpreters import mlir
new_p, div = Primitive("quotient"), jax.lax.div
new_p.def_abstract_eval(lambda x, y: x)
mlir.register_lowering(new_p, mlir.lower_fun(div, multiple_results=False))
jax.lax.div = new_p.bind
"""
    run(change, _FALLS_BACK, "quotient")


@pytest.mark.slow
def test_a_users_format_that_lacks_a_rule_is_not_blamed_on_jax():
    checks = """
from qjax.formats import Field, Format, Terms, float16, packed
odd = Format(
    name="odd", block_size=32, max_code=15, levels=lambda code: jax.lax.lgamma(code + 1.0),
    fields=(Field("q", packed(byte=0, count=32, bits=4)), Field("d", packed(byte=16, bits=16))),
    decode=lambda f: Terms(f.q, float16(f.d)),
)
w = qjax.from_bytes(np.zeros((40, 36), np.uint8), odd, shape=(40, 64))
with pytest.raises(ValueError, match="decode uses `lgamma`"):
    qjax.qmatmul(X, w, backend="cpu")
assert qjax.explain(X, W).backend == "cpu"

from qjax.lowering import dispatch
from tests.support.backends import H100, problem_for
odd = problem_for("odd", 1, 64, 64)
assert "decode uses `lgamma`" in dispatch.unsupported_reason("gpu", odd, H100)
assert dispatch.plan(odd, H100, None, None).backend == "xla"
assert dispatch.plan(problem_for("q4_0", 1, 64, 64), H100, None, None).backend == "gpu"
"""
    run("", checks)


def test_a_branch_that_does_not_declare_its_write_is_refused():
    def kernel(y_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            y_ref[0] = 1.0

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), "float32"), grid=(2,))
    body = jax.make_jaxpr(call)().eqns[0].params["jaxpr"]
    assert written_refs(body)[-1] == body.invars
    silent = types.SimpleNamespace(eqns=[body.eqns[-1].replace(effects=frozenset())])
    with pytest.raises(Drift, match="which refs `cond` writes"):
        written_refs(silent)


@pytest.mark.slow
def test_what_only_has_another_name_changes_nothing():
    change = """
warnings.filterwarnings("error", ".*qjax")
effects.WriteEffect.__name__, jax.lax.add_p.name = "Stores", "plus"
del jax.interpreters.batching.primitive_batchers
"""
    checks = """
assert_close(own_kernel(), [np.sin(X[1]), X[0]])
assert_close(jax.vmap(lambda x: qjax.qmatmul(x, W, backend="cpu"))(X), X @ DENSE.T)
"""
    run(change, checks)


@pytest.mark.slow
def test_without_a_table_of_rules_only_that_transformation_fails():
    change = """
del jax.interpreters.batching.fancy_primitive_batchers
with pytest.warns(UserWarning, match="vmap of qjax's operations will fail.*fancy_primitive"):
    import qjax
"""
    checks = """
assert_close(qjax.qmatmul(X, W, backend="cpu"), X @ DENSE.T)
with pytest.raises(NotImplementedError, match="Batching rule"):
    jax.vmap(lambda x: x @ W.T)(X)
"""
    run(change, checks)


def test_a_vmap_whose_out_axes_cannot_be_read_gets_a_warning():
    checks = """
jax.vmap = lambda function, vmap=jax.vmap: vmap(function)
qjax._compat.mapping._function_with.cache_clear()
with pytest.warns(UserWarning, match="only the axis 0"):
    jax.vmap(lambda _: W)(X)
"""
    run("", checks)


def test_this_jax_has_every_primitive_that_the_compiler_names():
    assert len(RULES) > 80
    # Those that a later jax added may be absent from both.
    assert not any(hasattr(jax.lax, name.removesuffix("_p")) for name in primitives._gone)
    assert jax.__version_info__ < (0, 12, 2) or primitives._gone == set()


def test_no_other_file_uses_private_api_or_knows_jaxs_objects_by_name():
    pattern = (
        r"jax\._src|\bbatching\.|interpreters import .*(?:batching|xla)|primitive\.name (?:==|in)"
    )
    files = Path(qjax.__file__).parent.rglob("*.py")
    assert {f.parent.name for f in files if re.search(pattern, f.read_text())} == {"_compat"}
