# Owner(s): ["module: functorch"]
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, measured_peak, mlp, mlp_inputs, train_step
from ac_planner_utils import planner_warnings, UNSLICED
from torch._functorch import config
from torch._functorch._activation_checkpointing.knapsack import dp_knapsack
from torch._functorch._activation_checkpointing.report import files, graph_report
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import run_tests, TestCase


NET, INPUTS = mlp(F.dropout), mlp_inputs(layers=8, batch=1024)


@config.patch(UNSLICED)
class TestPlanReport(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name, "made on demand")

    def take_reports(self):
        reports = []
        for file in self.folder.iterdir():
            reports.append(json.loads(file.read_text()))
            file.unlink()
        return reports

    def step(self, *args, net=NET, inputs=INPUTS, **settings):
        settings["activation_memory_report_dir"] = str(self.folder)
        step = train_step(net, inputs, "aot_eager", *args, **settings)
        (report,) = self.take_reports()
        return step, report

    def test_report_describes_the_plan_and_does_not_change_it(self):
        for budget, solver in ((1.0, "dp"), (0.0, "dp"), (0.3, "exact"), (0.2, "peak")):
            want = train_step(NET, INPUTS, "aot_eager", budget, solver)
            step, report = self.step(budget, solver)
            assert_same_step(step, want)
            self.assertEqual(str(step.backward), str(want.backward))
            peak = report["plan"]["peak_bytes"]
            self.assertEqual(measured_peak(step.run) / peak, 1.0, atol=0.02, rtol=0)
            self.assertEqual(max(map(max, report["timeline"].values())), peak)
            redone = len(step.backward_ops("mm")) - 15
            self.assertEqual(report["plan"]["share_redone"], redone / 8)

    def test_says_which_solver_ran_or_why_none_did(self):
        outcomes = [
            self.step(budget, solver)[1]["solver"]
            for budget, solver in ((0.2, "greedy"), (0.2, "peak"), (1, "dp"), (0, "dp"))
        ]
        self.assertEqual([o["ran"] for o in outcomes], ["greedy", "peak", None, None])
        self.assertIn("budget of 1", outcomes[2]["reason"])
        self.assertIn("budget of 0", outcomes[3]["reason"])
        outcome = self.step(0.9, net=mlp(lambda h: h.sin().cos()))[1]["solver"]
        self.assertIn("the min-cut met the budget", outcome["reason"])

    def test_each_listed_limit_gives_the_listed_plan(self):
        rows = self.step()[1]["limits"]
        self.assertGreater(len(rows), 2)
        for row in rows[:3]:
            plan = self.step(activation_memory_peak_limit=row["limit"])[1]["plan"]
            self.assertEqual(plan, {key: row[key] for key in plan})

    def test_knapsack_replays_to_the_same_plan(self):
        step, report = self.step(0.4, net=mlp())
        instance = report["knapsack"]
        _, _, redone = dp_knapsack(
            instance["memory"], instance["runtime"], instance["max_memory"]
        )
        self.assertEqual(len(step.backward_ops("mm")) - 15, len(redone))
        self.assertEqual(set(zip(instance["op"], instance["bytes"])), {("mm", 2**17)})

    def test_says_what_had_to_be_saved(self):
        def net(state, x, *weights):
            x = x * torch.rand(32) * state.clone()
            state.add_(1)
            return NET(x, *weights)

        report = self.step(0.0, net=net, inputs=[torch.ones(32), *INPUTS])[1]
        reasons = {tensor["required"] for tensor in report["tensors"]}
        self.assertEqual(
            reasons, {None, "random op", "updated input", "generator state"}
        )

    def test_a_limit_that_cannot_be_met_is_reported_first(self):
        with self.assertRaisesRegex(RuntimeError, "lowest peak"):
            self.step(activation_memory_peak_limit="1KiB")
        (report,) = self.take_reports()
        self.assertIn(report["limits"][0]["limit"], report["error"])

    def test_goes_to_the_structured_trace(self):
        with mock.patch.object(files, "trace_structured") as trace:
            report = self.step()[1]
        self.assertEqual(json.loads(trace.call_args.kwargs["payload_fn"]()), report)

    @config.patch(enable_autograd_cache=True)
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_a_warm_cache_still_gives_a_report(self):
        x, w = mlp_inputs(layers=1)
        with fresh_cache():
            for folder in (None, str(self.folder), str(self.folder)):
                torch._dynamo.reset()
                with config.patch(activation_memory_report_dir=folder):
                    torch.compile(torch.mm)(x, w).sum().backward()
        self.assertEqual([r["kind"] for r in self.take_reports()], ["training"] * 2)

    def test_nothing_runs_when_reporting_is_off(self):
        with mock.patch.object(graph_report, "PlanSummary") as summary:
            train_step(NET, INPUTS, "aot_eager", 0.2)
        summary.assert_not_called()

    def test_shows_the_plan_after_its_repairs(self):
        def net(state, x, w):
            loss = ((x * state).sin() @ w).sum()
            state.add_(1)
            return loss

        inputs = [torch.ones(32).expand(1024, 32).clone(), *INPUTS[:2]]
        step, report = self.step(0.0, net=net, inputs=inputs)
        saved = [t for t in report["tensors"] if t["fate"] == "saved"]
        self.assertEqual([t["required"] for t in saved], ["updated input"])
        self.assertEqual(report["plan"]["saved_bytes"], 2**17)
        self.assertIn(saved[0]["name"], [node.name for node in step.saved()])

    def test_a_report_that_fails_does_not_fail_the_compile(self):
        want = train_step(NET, INPUTS, "aot_eager")
        settings = {"activation_memory_report_dir": str(self.folder)}
        with planner_warnings() as warnings:
            with mock.patch.object(graph_report, "limit_rows", side_effect=KeyError):
                assert_same_step(train_step(NET, INPUTS, "aot_eager", **settings), want)
            self.folder.touch()
            assert_same_step(train_step(NET, INPUTS, "aot_eager", **settings), want)
        self.assertIn("could not be made", warnings[0])
        self.assertIn("Cannot write to activation_memory_report_dir", warnings[1])

    def test_setting_that_is_no_folder(self):
        for value in (False, True, ""):
            with self.assertRaisesRegex(RuntimeError, "must be a folder or None"):
                train_step(
                    NET,
                    mlp_inputs(layers=1),
                    "aot_eager",
                    activation_memory_report_dir=value,
                )


if __name__ == "__main__":
    run_tests()
