# Owner(s): ["module: functorch"]
"""Padded spans, the guards that sliced graphs leave, and the setting for them."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, mlp, mlp_inputs, train_step
from ac_planner_utils import inspect_joint
from test_ac_slicing import inputs, lowest
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.kernels import workspace
from torch._functorch._activation_checkpointing.peak.space import PlanSpace
from torch._functorch._activation_checkpointing.rewrites.slicing import variants
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


def head(x, y, w, v, pad=(), value=0.0):
    logits = x[0] @ w.t()
    if not pad:
        return F.cross_entropy(logits, y[0])
    labels = F.pad(y[0], pad[2:] or (0, 0), value=3)
    return F.cross_entropy(F.pad(logits, pad, value=value), labels)


def padded_as_inductor_does(x, y, w, v):
    logits = F.pad(x[0], (0, 0, 0, 5)) @ F.pad(w.t(), (0, 7))
    return F.cross_entropy(logits[:-5, :-7], y[0])


def padded_before_a_reshape(x, y, w, v):
    logits = (x.flatten(0, 1) @ F.pad(w.t(), (0, 7)))[:, :-7]
    return F.cross_entropy(logits.view(*y.shape, -1).mT, y)


def padded_after_a_reshape(x, y, w, v):
    logits = F.pad((x @ w.t()).tanh().flatten(0, 1), (0, 1), value=-1e9)
    return F.cross_entropy(logits, y.flatten())


PADDED = {
    "before_a_reshape": padded_before_a_reshape,
    "after_a_reshape": padded_after_a_reshape,
    "classes": functools.partial(head, pad=(0, 1), value=-1e9),
    "both": functools.partial(head, pad=(2, 3, 1, 2), value=0.5),
    "cropped": functools.partial(head, pad=(0, 0, -2, 1), value=1.0),
    "operands": padded_as_inductor_does,
}


@instantiate_parametrized_tests
class TestSlicedVariants(TestCase):
    @parametrize("name", list(PADDED))
    @parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
    def test_padding(self, name, backend):
        want = train_step(PADDED[name], inputs(), None, tangent=0.5)
        with mock.patch.object(variants, "MOST_SLICES", 4):
            got, sliced = lowest(PADDED[name], inputs(), backend, tangent=0.5)
        assert_same_step(got, want, tolerance=1e-5)
        self.assertEqual([span["gradients_in_forward"] for span in sliced], [True])
        self.assertEqual(got.backward_ops("mm"), [])

    def test_a_loop_whose_only_op_has_several_results(self):
        def statistics(x, w):
            variance, mean = torch.var_mean(F.conv2d(x, w), (0, 2, 3))
            return variance + mean

        def sliced_ops(joint):
            found = variants.sliced_variants(joint, Sizes(joint.graph))
            return {span["op"] for one in found for span in one.build().sliced}

        shapes = (8, 3, 32, 32), (16, 3, 1, 1)
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        self.assertEqual(inspect_joint(statistics, tensors, sliced_ops), {"var_mean"})

    def test_only_the_chosen_variant_leaves_guards(self):
        def guards(joint, choose):
            sizes = Sizes(joint.graph)
            space, known = PlanSpace(joint, sizes), sizes.shape_env.guards
            before = len(known)
            space.decide(choose(space))
            return {str(guard.expr) for guard in known[before:]}

        def variant(space, index, build_all):
            built = list(space.variants(last_only=not build_all))
            return space.frontier(0, [built[index]])[0]

        def added(index, build_all):
            choose = functools.partial(variant, index=index, build_all=build_all)
            visit = functools.partial(guards, choose=choose)
            return inspect_joint(static_head, inputs(1, 70), visit, dynamic=True)

        def static_head(x, y, w, v):
            torch._dynamo.mark_static(w)
            return head(x, y, w, v)

        self.assertEqual(added(0, True), set())
        finest = added(-1, True)
        self.assertEqual(finest, added(-1, False))
        self.assertTrue(finest)

    def test_a_batch_too_short_for_its_slices_is_compiled_again(self):
        def net(x, y, w, v):
            torch._dynamo.mark_static(w)
            return head(x, y, w, v)

        with mock.patch.object(variants, "MOST_SLICES", 4):
            got, sliced = lowest(net, inputs(1, 40), dynamic=True)
        self.assertTrue(sliced)
        for length in range(30, 1, -1):
            tensors = inputs(1, length)
            want = torch.autograd.grad(head(*tensors), tensors[2])
            self.assertEqual(got.run(tensors)[1][1], want[0])

    def test_the_unsliced_graph_is_not_probed_beyond_the_limit(self):
        tensors, limit = inputs(1, 1024), 2**20
        workspace._measured.clear()
        with mock.patch.object(variants, "MOST_SLICES", 16):
            train_step(head, tensors, "aot_eager", activation_memory_peak_limit=limit)
        taken = [call.traffic() for call, _ in workspace._measured]
        self.assertLessEqual(max(taken), limit)

    @parametrize("value", ["False", 0, None])
    def test_the_setting_must_be_a_bool(self, value):
        with self.assertRaisesRegex(Exception, "slicing must be True or False, got"):
            train_step(
                mlp(),
                mlp_inputs(1),
                "aot_eager",
                activation_memory_peak_limit="1GiB",
                activation_memory_slicing=value,
            )


if __name__ == "__main__":
    run_tests()
