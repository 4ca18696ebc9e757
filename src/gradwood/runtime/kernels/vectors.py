"""SIMD vectors for kernels. compiler/vectors.py defines and describes them."""

from gradwood.runtime.kernels.jit import intrinsic

add_pair = intrinsic("vectors.add_pair")
count = intrinsic("vectors.count")
full = intrinsic("vectors.full")
gather = intrinsic("vectors.gather")
load = intrinsic("vectors.load")
load_pair = intrinsic("vectors.load_pair")
look_up = intrinsic("vectors.look_up")
store = intrinsic("vectors.store")
where = intrinsic("vectors.where")
