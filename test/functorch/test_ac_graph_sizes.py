# Owner(s): ["module: functorch"]
import torch
from ac_budget_utils import mlp, mlp_inputs
from ac_planner_utils import inspect_joint
from torch._functorch._activation_checkpointing.graphs.size_ranges import (
    bytes_by_growth,
    SizeRange,
)
from torch._functorch._activation_checkpointing.graphs.sizes import GUESSED_SIZE, Sizes
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


def largest_tensor(joint):
    sizes = Sizes(joint.graph)
    return max(map(sizes.bytes_of, joint.graph.nodes)), bool(sizes.guessed)


@torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
)
class TestGraphSizes(TestCase):
    def test_a_selection_is_bounded_by_what_it_selects_from(self):
        def net(x, w):
            return (x[(x[:, 0] > 0).nonzero()[:, 0]] @ w.repeat(1, 4)).sin().sum()

        for dynamic in (False, True):
            found = inspect_joint(
                net, mlp_inputs(1, 9000), largest_tensor, dynamic=dynamic
            )
            self.assertEqual(found, (9000 * 128 * 4, False))

    def test_another_size_is_a_guess_unless_it_is_checked(self):
        for bound in (None, 100):

            def net(count, w, bound=bound):
                rows = count.item()
                torch._check(rows >= 2)
                if bound:
                    torch._check(rows <= bound)
                return (torch.ones(rows, 32) @ w).sin().sum()

            found = inspect_joint(
                net, [torch.tensor(7), mlp_inputs()[1]], largest_tensor
            )
            self.assertEqual(found, ((bound or GUESSED_SIZE) * 32 * 4, bound is None))

    def test_sizes_grow_to_the_next_power_of_two(self):
        def visit(joint):
            size_range = SizeRange(joint.graph)
            grown = [size_range.grown(share) for share in (0, 0.5, 1)]
            totals = [sum(bytes_by_growth(joint.graph, s).values()) for s in grown]
            return [sorted(sizes.values.values()) for sizes in grown], totals

        values, totals = inspect_joint(mlp(), mlp_inputs(1, 300), visit, dynamic=True)
        self.assertEqual(values, [[32, 300], [32, 406], [32, 512]])
        self.assertTrue(totals[0] < totals[1] < totals[2])

    def test_sizes_that_the_graph_is_not_valid_for(self):
        def net(x, w):
            return (x @ w).view(3, -1).sin().sum()

        def visit(joint):
            return SizeRange(joint.graph).grown(1)

        self.assertIsNone(inspect_joint(net, mlp_inputs(1, 300), visit, dynamic=True))


if __name__ == "__main__":
    run_tests()
