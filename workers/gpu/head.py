"""Gives a prediction head the kernels that its model runs on."""

from warmfleet.workers.gpu.kernels import GpuKernels, GpuStep
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.head import TorchHeadModel
from warmfleet.workers.torch.reference import DeviceState


class HeadKernels(GpuKernels):
    """Runs a head with its model's tuning, but with no graphs, and no library's attention."""

    def __init__(self, head: TorchHeadModel, of_model: GpuKernels) -> None:
        super().__init__(head, of_model.gpu, of_model.bounds, of_model.is_exact)
        self.tuning = of_model.tuning.without_libraries()

    def begin(self, plan: StepPlan, state: DeviceState) -> GpuStep:
        step = super().begin(plan, state)
        if not plan.is_draft:  # Only its keys and values are wanted, so no program attends.
            for kind in self.kinds:
                step.counts[kind] = (0,) * len(step.counts[kind])
        return step
