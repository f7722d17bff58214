# Owner(s): ["module: functorch"]
from ac_memory_utils import chain
from torch._functorch._activation_checkpointing.memory_model.graph import Fusion
from torch._functorch._activation_checkpointing.memory_model.simulator import Simulator
from torch.testing._internal.common_utils import run_tests, TestCase


def simulate(graph, saved):
    return Simulator(graph)(frozenset(saved))


class TestSimulator(TestCase):
    def test_saving_everything(self):
        graph, layers = chain([10, 20, 40])
        estimate = simulate(graph, layers)
        self.assertEqual(estimate.forward.memory, [10, 30, 70, 70])
        self.assertEqual(estimate.backward.memory, [71, 32, 12])
        self.assertEqual((estimate.peak, estimate.cost), (71, 0))

    def test_saving_nothing_rebuilds_every_layer_at_once(self):
        estimate = simulate(chain([10, 20, 40], [1, 2, 4])[0], [])
        self.assertEqual(estimate.forward.memory, [10, 30, 60, 40])
        self.assertEqual(estimate.backward.memory, [10, 30, 70, 71, 32, 12])
        self.assertEqual((estimate.peak, estimate.cost), (71, 7))

    def test_an_op_is_redone_just_before_its_first_use(self):
        graph, layers = chain([10, 10, 10, 10])
        estimate = simulate(graph, [layers[1]])
        self.assertEqual(estimate.backward.order, [2, 3, 5, 6, 7, 0, 8])
        self.assertEqual(estimate.peak, 31)

    def test_workspace_is_held_only_during_its_op(self):
        graph, layers = chain([10, 20], workspace=100)
        self.assertEqual(simulate(graph, layers).forward.memory, [110, 30, 30])

    def test_a_pinned_buffer_is_saved_unasked(self):
        graph, layers = chain([10, 20])
        graph.pinned = frozenset(layers[:1])
        estimate = simulate(graph, [])
        self.assertEqual((estimate.saved, estimate.cost), (graph.pinned, 1))

    def test_a_generator_state_is_held_until_its_replay(self):
        graph, layers = chain([10, 20], replay_bytes=5)
        self.assertEqual(simulate(graph, layers).backward.memory, [31, 12])
        self.assertEqual(simulate(graph, layers[1:]).backward.memory, [26, 16, 12])

    def test_an_input_is_copied_only_if_the_backward_reads_it(self):
        graph, layers = chain([10, 20])
        graph.copied_if_read = {0: 1000}
        self.assertEqual([simulate(graph, s).peak for s in (layers, [])], [31, 1031])

    def test_an_inlined_result_is_stored_only_if_it_is_saved(self):
        graph, layers = chain([10, 20], fusion=Fusion(inlined_in_forward=True))
        self.assertEqual(simulate(graph, []).forward.memory, [0, 20, 20])
        self.assertEqual(simulate(graph, layers).forward.memory, [10, 30, 30])


if __name__ == "__main__":
    run_tests()
